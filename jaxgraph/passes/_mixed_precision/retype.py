"""Running a graph with each activation in the type that its role allows."""

import enum
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal, Var

from jaxgraph._analysis import index
from jaxgraph._analysis.precision import is_exempt
from jaxgraph._core import Graph, Node
from jaxgraph._jax.equations import at_source_of, replay, rewire
from jaxgraph._jax.interpreter import Hook, Values, rebind
from jaxgraph._jax.subjaxprs import carried_inputs, primal_of, scan_counts, with_bodies
from jaxgraph._jax.types import Value, conform, dtype_of, is_ref, shape_of, size_of
from jaxgraph._primitives import CONTRACTIONS, ELEMENTWISE, LOOKUPS, MOVES, multiplies
from jaxgraph.passes._blocks.mapped import mapped
from jaxgraph.passes._remat.steps.phases import holds_backward_pass, needs_cotangents

from .accumulations import MANY_TERMS, SUMS, operand_slots
from .zones import Zones, has_statistics, is_float32

_HALF = jnp.dtype(jnp.bfloat16)
_DIFFERENCES = {"add_any", "sub", "one_minus_square"}
_COPIES = MOVES | LOOKUPS
# A gradient compares their result with their operands, so rounding must not come in between.
_SELECTIONS = {"max", "min", "clamp", "reduce_window_max", "reduce_window_min"}
_TOLERANT = {*SUMS, *_COPIES, *_SELECTIONS, "dynamic_update_slice", "select_n"}
_TOLERANT |= {
    "abs",
    "div",
    "erf",
    "erfc",
    "integer_pow",
    "logistic",
    "mul",
    "one_minus_square",
    "sign",
    "square",
    "tanh",
}


class Grade(enum.IntEnum):
    """What a value that was float32 is now. Of a node's operands, the highest decides."""

    GIVEN = enum.auto()
    """No matmul has led to it: a parameter, an input or a constant."""
    WIDE = enum.auto()
    """An activation that is still float32."""
    HALF = enum.auto()
    """An activation in bfloat16."""
    STATISTIC = enum.auto()
    """Whatever uses it does so in float32."""
    LOSS = enum.auto()
    """No matmul of the forward pass comes after it."""


class _GradedBody(NamedTuple):
    jaxpr: ClosedJaxpr
    grades: list[Grade]


class Retyper:
    def __init__(self, zones: Zones) -> None:
        self._zones = zones
        self._grades: dict[Var, Grade] = {}
        self._halves: dict[Var, Any] = {}
        self.rounded: set[Node] = set()

    def hook(self, graph: Graph) -> Hook:
        return partial(self._node, graph)

    def _grade(self, value: Value) -> Grade:
        if isinstance(value, Var):
            return self._grades.get(value, Grade.GIVEN)
        # A mask's fill, such as the least float32, would round to infinity.
        size = np.abs(value.val).max(initial=0) if is_float32(value) else 0
        return Grade.STATISTIC if float(jnp.finfo(_HALF).max) < size < np.inf else Grade.GIVEN

    def _node(self, graph: Graph, node: Node, operands: list[Any]) -> Sequence[Any]:
        if node in self._zones.bodies and not any(map(is_ref, node.inputs)):
            return self._with_bodies(graph, node, operands)
        grade = self._grade_of_results(node)
        if grade is Grade.HALF and not self._zones.is_step and _is_fanned_out(graph, node):
            grade = Grade.WIDE
        self._grades |= dict.fromkeys(filter(is_float32, node.outputs), grade)
        # A derivative rule is for float32, and a difference would magnify its operands' rounding.
        may_cancel = node.op in _DIFFERENCES and Grade.WIDE in map(self._grade, node.inputs)
        if grade is Grade.HALF and (primal_of(node.eqn) or may_cancel):
            results = rebind(node, self._widened(node, operands))
            return [self._half(node, v, x) for v, x in zip(node.outputs, results, strict=True)]
        if grade is not Grade.HALF and node not in self._zones.rounded:
            return rebind(node, self._widened(node, operands))
        if node.op in ELEMENTWISE and not self._zones.is_step:
            operands = _broadcast(graph, node, operands)
        halves = [self._half(node, v, x) for v, x in zip(node.inputs, operands, strict=True)]
        if node not in self._zones.rounded:
            return halves if node.op == "convert_element_type" else rebind(node, halves)
        self.rounded.add(node)
        (result,) = rebind(node, halves, preferred_element_type=_HALF)
        with at_source_of(node.eqn):
            return [result if grade is Grade.HALF else _as_it_was(result, node.outputs[0])]

    def _grade_of_results(self, node: Node) -> Grade:
        zones, is_late = self._zones, needs_cotangents(node)
        if node in zones.rounded:
            return Grade.LOSS if self._ends_model(node, node.outputs[0]) else Grade.HALF
        floats = [value for value in node.inputs if is_float32(value)]
        grades = list(map(self._grade, floats))
        top = max(grades, default=Grade.GIVEN)
        if node in zones.optimizer or not all(map(is_float32, node.outputs)):
            return Grade.GIVEN if node in zones.optimizer else min(top, Grade.WIDE)
        if is_exempt(node) or node in zones.needs.nodes:
            return Grade.STATISTIC
        if node.op in CONTRACTIONS and not is_late and self._ends_model(node, node.outputs[0]):
            return Grade.LOSS
        if top is Grade.LOSS:
            return Grade.WIDE if is_late else top
        if top is Grade.GIVEN or has_statistics(node) or node in zones.before_logarithms:
            return top if top is Grade.GIVEN else Grade.STATISTIC
        if top is Grade.STATISTIC:
            return top if set(grades) <= {Grade.GIVEN, top} else Grade.WIDE
        if node.op in _COPIES and len(floats) == 1:
            return top
        if node in zones.accumulations:
            return Grade.WIDE
        is_tolerant = node.op in _TOLERANT or (primal_of(node.eqn) and not multiplies(node.eqn))
        is_allowed = node in zones.before_matmuls.nodes and node not in zones.before_statistics
        if node.op in _SELECTIONS or primal_of(node.eqn):
            is_allowed &= all(self._grade(x) is Grade.HALF or _is_exact_in_half(x) for x in floats)
        # A gradient is soon used up, so only the forward pass gains by rounding an activation.
        is_gain = Grade.HALF in grades or not (
            is_late or (node.op in SUMS and min(grades) > Grade.GIVEN)
        )
        return Grade.HALF if is_tolerant and is_allowed and is_gain else Grade.WIDE

    def _ends_model(self, node: Node, value: Var) -> bool:
        """Whether it is an output of the model, or the gradient of a parameter."""
        zones = self._zones
        later = zones.before_matmuls if needs_cotangents(node) else zones.before_forward_matmuls
        return value not in later.values

    def _half(self, node: Node, value: Value, x: Any) -> Any:
        if not is_float32(value) or jax.typeof(x).dtype == _HALF:
            return x
        if isinstance(value, Var) and value in self._halves:
            return self._halves[value]
        with at_source_of(node.eqn):
            half = lax.convert_element_type(x, _HALF)
        # The backward pass keeps the copy. With none yet, each use casts by itself, so that their
        # gradients are summed in float32.
        if isinstance(value, Var) and self._zones.is_step:
            self._halves[value] = half
        return half

    def _widened(self, node: Node, operands: Sequence[Any]) -> list[Any]:
        with at_source_of(node.eqn):
            return list(map(_as_it_was, operands, node.inputs))

    def _with_bodies(self, graph: Graph, node: Node, operands: list[Any]) -> Sequence[Any]:
        """What a loop carries, and what a branch gives, keep their types."""
        bodies = self._zones.bodies[node]
        slots = operand_slots(node, bodies)
        grades = list(map(self._grade, node.inputs))
        carried = [
            slot
            for slot, value in zip(slots[-1], bodies[-1].inputs, strict=True)
            if value in carried_inputs(node.eqn, bodies[-1].jaxpr.jaxpr)
        ]
        is_whole_step = holds_backward_pass(node) and not needs_cotangents(node)
        is_in_model = needs_cotangents(node) or node in self._zones.before_forward_matmuls.nodes
        state = Grade.WIDE if is_in_model else Grade.LOSS
        for slot in carried:
            operands[slot] = _as_it_was(operands[slot], node.inputs[slot])
            is_state = is_float32(node.inputs[slot]) and not is_whole_step
            grades[slot] = state if is_state else min(grades[slot], Grade.WIDE)
        # Differentiated afterwards, a scan sums the cotangent of an invariant over all its steps.
        for slot in range(scan_counts(node.eqn)[0] if node.op == "scan" else 0):
            if grades[slot] is Grade.HALF and not self._zones.is_step:
                operands[slot] = _as_it_was(operands[slot], node.inputs[slot])
                grades[slot] = Grade.WIDE
        fixed = len(node.outputs) if node.op == "cond" else len(carried)
        saved = [self._is_saved_activation(graph, node, value) for value in node.outputs]
        shards = mapped(node) if node.op == "shard_map" else None

        def retyped(body: Graph, places: list[int]) -> _GradedBody:
            self._grades |= {x: grades[slot] for x, slot in zip(body.inputs, places, strict=True)}
            types = [
                x.aval.update(dtype=_HALF, weak_type=False)
                if grades[slot] is Grade.HALF
                else x.aval  # type: ignore[attr-defined]
                for x, slot in zip(body.inputs, places, strict=True)
            ]
            trace = partial(self._body, node, body, types, fixed, saved)
            return shards.inside(trace) if shards else trace()

        with node.eqn.ctx.manager:
            new = list(map(retyped, bodies, slots))
        typed = rewire(node.eqn, [Var(jax.typeof(x)) for x in operands])
        results = replay(with_bodies(typed, [body.jaxpr for body in new]), operands)
        ends = [body.grades for body in new if len(body.grades) == len(results)]
        for place, value in enumerate(node.outputs):
            grade = max(its[place] for its in ends[-1 if node.op == "while" else 0 :])
            is_end = grade is Grade.WIDE and self._ends_model(node, value)
            if is_float32(value):
                self._grades[value] = Grade.LOSS if is_end else grade
        return results

    def _body(
        self, node: Node, body: Graph, types: Sequence[Any], fixed: int, saved: Sequence[bool]
    ) -> _GradedBody:
        grades = []

        def run(*inputs: Any) -> list[Any]:
            values = Values.of(body.jaxpr, inputs).run(body.nodes, self.hook(body))
            results = []
            for place, (value, x) in enumerate(
                zip(body.outputs, values.read(body.outputs), strict=True)
            ):
                grade = self._grade(value)
                is_saved = place >= fixed and grade is Grade.WIDE and saved[place]
                if is_saved and self._may_be_saved_in_half(body, value):
                    grade, x = Grade.HALF, self._half(node, value, x)
                elif place < fixed or grade is not Grade.HALF:
                    grade = Grade.WIDE if grade is Grade.HALF else grade
                    x = conform(_as_it_was(x, value), value.aval)
                grades.append(grade)
                results.append(x)
            return results

        return _GradedBody(jax.make_jaxpr(run)(*types), grades)

    def _may_be_saved_in_half(self, body: Graph, value: Value) -> bool:
        """Not in a loop that is all float32, such as a loss's, nor for a node that is exempt."""
        zones, facts = self._zones, index(body)
        near = [*facts.live_users(value), facts.producer(value)] if isinstance(value, Var) else []
        has_halves = not zones.rounded.isdisjoint(zones.walk(body))
        return has_halves and not any(map(zones.is_exact, filter(None, near)))

    def _is_saved_activation(self, graph: Graph, node: Node, value: Var) -> bool:
        users = index(graph).live_users(value)
        is_saved = bool(users) and all(map(needs_cotangents, users)) and not needs_cotangents(node)
        return is_saved and len(shape_of(value)) > 1 and value not in self._zones.needs.values


def _is_fanned_out(graph: Graph, node: Node) -> bool:
    """Whether its derivative will hold a long sum, which JAX makes in the type of the values."""
    if any(len(index(graph).live_users(value)) > MANY_TERMS for value in node.outputs):
        return True
    if node.op == "gather":
        return not node.params["unique_indices"]
    return node.op in ("broadcast_in_dim", "tile") and _is_spread(node.inputs[0], node.outputs[0])


def _broadcast(graph: Graph, node: Node, operands: Sequence[Any]) -> list[Any]:
    """A bias or a scale is broadcast before it is rounded, so its gradient is summed in float32."""
    result: Any = node.outputs[0].aval
    sharding = result.sharding if any(result.sharding.spec) else None

    def spread(value: Value, x: Any) -> Any:
        is_variable = isinstance(value, Var) and value not in index(graph).constants
        if not (is_variable and is_float32(value) and _is_spread(value, node.outputs[0])):
            return x
        axes = range(len(shape_of(value)))
        return lax.broadcast_in_dim(_as_it_was(x, value), result.shape, axes, out_sharding=sharding)

    with at_source_of(node.eqn), node.eqn.ctx.manager:
        return list(map(spread, node.inputs, operands))


def _is_spread(operand: Value, result: Value) -> bool:
    sizes = size_of(operand), size_of(result)
    if all(isinstance(size, int) for size in sizes):
        return bool(sizes[1] > MANY_TERMS * sizes[0])
    return shape_of(operand) != shape_of(result)


def _as_it_was(x: Any, value: Value) -> Any:
    if not is_float32(value) or jax.typeof(x).dtype != _HALF:
        return x
    return lax.convert_element_type(x, dtype_of(value))


def _is_exact_in_half(value: Value) -> bool:
    return isinstance(value, Literal) and bool(
        np.all(np.asarray(value.val).astype(_HALF) == value.val)
    )
