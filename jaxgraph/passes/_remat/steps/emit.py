"""Turning a schedule into a graph."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Var
from jax.extend.source_info_util import NameStack, SourceInfo

from jaxgraph._analysis.memory import BARRIER
from jaxgraph._core import Graph, Node
from jaxgraph._core.edit import without_dead_nodes
from jaxgraph._core.inline import Inliner
from jaxgraph._jax.equations import rewire
from jaxgraph._jax.fence import drops_barriers, fenced, unknown_count
from jaxgraph._jax.types import Value, is_float, size_of, variables
from jaxgraph._primitives import CONVOLUTION

from .barriers import can_wait, has_barriers, held_back
from .phases import REPEATED
from .schedules import Residuals, Schedule

_BACKWARD = NameStack().transform("transpose")
_LARGE_SHARE = 0.02


def with_repeats(residuals: Residuals, schedule: Schedule, platform: str) -> Graph:
    if all(i >= 0 for i in schedule.order):
        return residuals.given
    return _Emitter(residuals, schedule, platform).graph()


class _Emitter:
    """Each group of repeats waits for what the backward pass has made since the group before.

    That holds XLA to the order that was counted: it would also put off the weights' gradients, and
    keep all that they need until then.
    """

    def __init__(self, residuals: Residuals, schedule: Schedule, platform: str) -> None:
        self._r, self._schedule = residuals, schedule
        self._has_barriers, self._is_cpu = has_barriers(platform), platform == "cpu"
        self._place = 0
        self._values = residuals.buffers.values
        self._kept = {self._values[number] for number in schedule.kept}
        self._built = Inliner(Graph, residuals.graph._fixed, residuals.nodes[0]._enclosing)
        # What stands for a value in the backward pass, and for one of that pass everywhere.
        self._repeated: dict[Var, Value] = {}
        self._waited: dict[Var, Value] = {}
        # Nodes that XLA fuses go with their readers, so that they read what has passed a barrier.
        self._put_off: dict[Var, Node] = {}
        self._held_back: set[Var] = set()
        self._fresh: list[int] = []
        self._latest: list[int] = []
        self._traced: dict[object, Any] = {}

    def graph(self) -> Graph:
        r, place = self._r, 0
        heavy = [i for i, node in enumerate(r.nodes) if r.is_late[i] and r.is_heavy(node)]
        for is_repeat, run in itertools.groupby(self._schedule.order, lambda i: i < 0):
            steps = list(run)
            if is_repeat:
                self._place = place
                self._repeat([r.nodes[~i] for i in steps])
            for self._place, i in enumerate(() if is_repeat else steps, place):
                if r.is_late[i] and self._is_fused(i):
                    self._put_off |= dict.fromkeys(r.nodes[i].outputs, r.nodes[i])
                elif r.nodes[i] not in r.nodes[i + 1 : i + 2]:  # A barrier has several.
                    self._emit(r.nodes[i], r.is_late[i])
                self._fresh += r.instructions[i].results if r.is_late[i] else ()
                if [i] == heavy[-1:] and self._has_barriers and not r.stacking:
                    self._keep_narrow_until(r.nodes[i])
            place += len(steps)
        outputs = tuple(self._read(r.graph.outputs, is_late=False))
        edited = dataclasses.replace(r.graph, nodes=tuple(self._built.nodes), outputs=outputs)
        return without_dead_nodes(edited)

    def _keep_narrow_until(self, last: Node) -> None:
        """XLA might widen a large gradient as soon as it is made, and hold it so to the end."""
        size, least = self._r.device.size, _LARGE_SHARE * self._schedule.peak
        casts = [x for x in self._put_off.values() if x.op == "convert_element_type"]
        narrow = [
            value
            for cast in casts
            for value in variables(cast.inputs)
            if size(cast.outputs[0]) - size(value) > least
        ]
        if narrow:
            self._through_barrier([], list(dict.fromkeys([*narrow, *self._anchors()])), last)

    def _is_fused(self, i: int) -> bool:
        (kernel, _, results), memory = self._r.instructions[i], self._schedule.memory
        is_stored = any(x in memory.spans or x in memory.results for x in results)
        return (
            (kernel.is_fused or kernel.is_alias)
            and not is_stored
            and self._r.nodes[i].op != BARRIER
        )

    def _catch_up(self, values: Sequence[Value]) -> None:
        """Emit the nodes that were put off and that these values come from."""
        waiting = [value for value in variables(values) if value in self._put_off]
        nodes = self._r.facts.ancestors(waiting, self._is_put_off) if waiting else []
        for node in filter(self._is_put_off, nodes):
            for value in node.outputs:
                del self._put_off[value]
            self._emit(node, is_late=True)

    def _is_put_off(self, node: Node) -> bool:
        return node.outputs[0] in self._put_off

    def _emit(self, node: Node, is_late: bool) -> None:
        if is_late and self._is_cpu and node.op in (CONVOLUTION, "rev"):
            inputs = self._with_late_weights(node)
        else:
            inputs = self._read(node.inputs, is_late)
        if inputs != node.eqn.invars:
            node = dataclasses.replace(node, eqn=rewire(node.eqn, inputs))
        self._built.nodes.append(node)

    def _with_late_weights(self, node: Node) -> list[Value]:
        """XLA would rearrange all kernels for their gradients at the start, and hold them."""
        r = self._r
        weights = [x for x in variables(node.inputs[-1:]) if not r.facts.producer(x)]
        weights = [x for x in weights if r.device.size(x) > r.small]
        anchors = self._anchors() if weights else []
        held = self._after_anchors(weights, anchors, node) if anchors else {}
        pairs = zip(node.inputs, self._read(node.inputs, is_late=True), strict=True)
        return [held.get(x, y) if isinstance(x, Var) else y for x, y in pairs]

    def _read(self, values: Sequence[Value], is_late: bool) -> list[Value]:
        self._catch_up(values)

        def now(value: Var) -> Value:
            if is_late and value in self._repeated:
                return self._repeated[value]
            return self._waited.get(value, value)

        return [now(value) if isinstance(value, Var) else value for value in values]

    def _repeat(self, group: Sequence[Node]) -> None:
        anchors, sources = self._anchors(), dict[Var, None]()
        made = {x for node in group for x in node.outputs if x not in self._kept}
        for node in group:
            operands = [x for x in variables(node.inputs) if x not in self._r.facts.constants]
            outside = [x for x in operands if x not in made and not self._is_repeat(x)]
            if not self._has_barriers:
                is_new = any(x in self._held_back or x in sources for x in operands)
                outside = self._worth_holding(node, can_wait(outside, anchors), is_new)
                self._held_back.update(made.intersection(node.outputs) if is_new or outside else ())
            sources |= dict.fromkeys(outside)
        renamed = self._after_anchors(list(sources), anchors, group[0]) if sources else {}
        for node in group:
            inputs = [
                renamed.get(x, y) if isinstance(x, Var) else y
                for x, y in zip(node.inputs, self._read(node.inputs, is_late=True), strict=True)
            ]
            stack = _BACKWARD.extend(REPEATED) + node.eqn.source_info.name_stack
            results = self._built.repeat(
                node, inputs, node.eqn.source_info.replace(name_stack=stack)
            )
            pairs = zip(node.outputs, results, strict=True)
            self._repeated |= {
                old: self._unfused(new, node) if old in self._r.compared else new
                for old, new in pairs
                if old not in self._kept
            }

    def _unfused(self, value: Var, beside: Node) -> Value:
        has_barriers = self._has_barriers and not drops_barriers()  # wherever the plan may run

        def stored(x: Any) -> Any:
            if has_barriers:
                return lax.optimization_barrier(x)
            return fenced(lambda: x, unknown_count([x]))

        return self._apply(stored, "unfused", [value], beside)[0]

    def _is_repeat(self, value: Var) -> bool:
        return value in self._repeated and value not in self._kept

    def _worth_holding(self, node: Node, operands: list[Var], is_new: bool) -> list[Var]:
        """With no barrier each costs a copy, and one for a node is enough. XLA would also keep the
        forward pass's broadcast of a small one."""
        size = self._r.device.size
        if self._r.is_heavy(node):
            return [] if is_new else sorted(operands, key=size)[:1]
        small = [x for x in operands if size_of(x) < size_of(node.outputs[0])]
        return small if is_new else small + sorted(operands, key=size)[-1:]

    def _anchors(self) -> list[Var]:
        """The latest results of the backward pass that are in memory anyway."""
        (_, spans, results), place = self._schedule.memory, self._place

        def lasting(numbers: Sequence[int]) -> list[int]:
            stored = (x for x in numbers if is_float(self._values[x]))
            return [x for x in stored if x in results or spans.get(x, (0, 0))[1] >= place]

        self._latest = lasting(self._fresh) or lasting(self._latest)
        self._fresh = []
        anchors = [self._values[number] for number in self._latest]
        if self._r.stacking:
            return anchors or self._r.stacking.cotangents
        # At the turn there is no cotangent yet. The end of the forward pass takes its place.
        forward = [x for x, (start, _) in spans.items() if start < place and x < len(self._values)]
        return anchors or [self._values[x] for x in lasting(sorted(forward))[-1:]]

    def _after_anchors(
        self, sources: list[Var], anchors: list[Var], beside: Node
    ) -> dict[Var, Value]:
        if self._has_barriers:
            return self._through_barrier(sources, [x for x in anchors if x not in sources], beside)
        if not (sources := can_wait(sources, anchors)):
            return {}
        operands = self._read([*sources, *anchors], is_late=True)
        count = len(sources)
        results = self._apply(
            lambda *xs: held_back(xs[:count], xs[count:]), count, operands, beside
        )
        return dict(zip(sources, results, strict=True))

    def _through_barrier(
        self, sources: list[Var], anchors: list[Var], beside: Node
    ) -> dict[Var, Value]:
        operands = self._read([*sources, *anchors], is_late=True)
        # Traced inside shard_map, it would make all its operands vary over the same axes.
        (sample,) = self._trace(lax.optimization_barrier, BARRIER, [Var(jax.typeof(0.0))]).eqns
        results = [Var(value.aval) for value in operands]
        eqn = rewire(sample, operands, results, _source_beside(beside)).replace(ctx=beside.eqn.ctx)
        self._built.nodes.append(Node(eqn, (), None, self._built.enclosing))
        passed: dict[Var, Value] = dict(zip([*sources, *anchors], results, strict=True))
        # XLA removes an operand from a barrier unless its result is used.
        for value, result in passed.items():
            if value in self._kept or value in anchors:
                (self._repeated if value in self._kept else self._waited)[value] = result
        return passed

    def _apply(
        self, function: Callable[..., Any], key: object, operands: Sequence[Value], beside: Node
    ) -> list[Value]:
        with beside.eqn.ctx.manager:
            traced = self._trace(function, key, operands)
        return self._built.inline(traced, operands, _source_beside(beside))

    def _trace(self, function: Callable[..., Any], key: object, operands: Sequence[Value]) -> Any:
        types = tuple(value.aval for value in operands)
        if (key, types) not in self._traced:
            self._traced[key, types] = jax.make_jaxpr(function)(*types)
        return self._traced[key, types]


def _source_beside(node: Node) -> SourceInfo:
    return node.eqn.source_info.replace(name_stack=_BACKWARD)
