"""Spotting the runs of nodes for which the engine has one kernel."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal, Var

from jaxgraph._analysis import index
from jaxgraph._analysis.softmax import match_softmax
from jaxgraph._core import Graph, Node
from jaxgraph._jax.types import Value, shape_of, variables
from jaxgraph._primitives import IDENTITIES

from .kv_cache import axis_read_apart
from .rules import RULES, EngineRule, functions, linear

# The kernels are exact to a share of their largest result, not of each. These operations would
# magnify the error of the smallest, and those after them pass it on.
_MAGNIFYING = {"log": 0, "rsqrt": 0, "pow": 0, "div": 1}
_SCALING = (*IDENTITIES, "mul", "div", "neg", "abs", "sqrt", "max", "min", "reduce_min")


class Operation(NamedTuple):
    """How to compute the outputs of `node`."""

    node: Node
    rule: EngineRule
    inputs: tuple[Value, ...]
    params: Mapping[str, Any]


class Fusions:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._index = graph, index(graph)

    def live_steps(self) -> list[Operation]:
        """The steps that the outputs need, in order."""
        needed = set(variables(self._graph.outputs))
        magnified: set[Var] = set()
        steps = []
        for node in reversed(self._graph.nodes):
            if needed.isdisjoint(node.outputs):
                continue
            is_magnified = not magnified.isdisjoint(node.outputs)
            step = Operation(node, RULES[node.op], node.inputs, node.params)
            if not self._index.is_constant(node):
                exact = self._no_bound(node) or self._with_update(node)
                step = exact or (not is_magnified and self._kernel(node)) or step
            steps.append(step)
            needed.update(variables(step.inputs))
            passes_on = is_magnified and (node.op in _SCALING or step.rule.kinds is None)
            if passes_on or (node.op == "integer_pow" and node.params["y"] < 0):
                magnified.update(variables(step.inputs))
            elif step.rule is RULES[node.op] and node.op in _MAGNIFYING:
                magnified.update(variables([node.inputs[_MAGNIFYING[node.op]]]))
        return steps[::-1]

    def _kernel(self, node: Node) -> Operation | None:
        if node.op not in ("mul", "div"):
            return None
        scale, factors = self._product(node.outputs[0])
        for x, gate in (factors, factors[::-1]) if len(factors) == 2 else ():
            if shape_of(x) == shape_of(node.outputs[0]) and (
                rule := self._activation(scale, x, gate)
            ):
                return Operation(node, rule, (x,), {})
        softmax = match_softmax(self._index, node)
        if softmax and len(softmax.axes) == 1:
            return Operation(node, functions.SOFTMAX, (softmax.logits,), {"axis": softmax.axes[0]})
        return None

    def _activation(self, scale: float, x: Value, gate: Value) -> EngineRule | None:
        """The kernel for scale * x * gate."""
        if scale == 1 and (logistic := self._made_by(gate, "logistic")):
            return functions.SWISH if logistic.inputs[0] is x else None
        if _is_close(scale, 1 / 6):
            floored = self._beside(self._made_by(gate, "min"), 6.0)
            shifted = self._beside(self._made_by(floored, "max"), 0.0)
            is_hard_swish = self._beside(self._made_by(shifted, "add"), 3.0) is x
            return functions.HARD_SWISH if is_hard_swish else None
        if scale != 0.5:
            return None
        wave = self._beside(self._made_by(gate, "add"), 1.0)
        if (erf := self._made_by(wave, "erf")) and self._is_times(erf.inputs[0], 0.5**0.5, x):
            return functions.GELU
        if (erfc := self._made_by(gate, "erfc")) and self._is_times(erfc.inputs[0], -(0.5**0.5), x):
            return functions.GELU
        tanh = self._made_by(wave, "tanh")
        return functions.GELU_TANH if tanh and self._is_gelu_cubic(tanh.inputs[0], x) else None

    def _is_gelu_cubic(self, value: Value, x: Value) -> bool:
        """sqrt(2 / pi) * (x + 0.044715 * x**3)."""
        scale, factors = self._product(value)
        total = self._made_by(factors[0], "add") if len(factors) == 1 else None
        if not total or not _is_close(scale, math.sqrt(2 / math.pi)):
            return False
        terms = (total.inputs, total.inputs[::-1])
        return any(a is x and self._is_times(b, 0.044715, x, x, x) for a, b in terms)

    def _is_times(self, value: Value, number: float, *others: Value) -> bool:
        scale, factors = self._product(value)
        return factors == list(others) and _is_close(scale, number)

    def _no_bound(self, node: Node) -> Operation | None:
        """max(x, -inf) and min(x, inf), whose constant would send every call to XLA."""
        if node.op in ("max", "min"):
            x = self._beside(node, -np.inf if node.op == "max" else np.inf)
            if x is not None and shape_of(x) == shape_of(node.outputs[0]):
                return Operation(node, RULES["copy"], (x,), {})
        return None

    def _with_update(self, node: Node) -> Operation | None:
        """A matmul with an input that has just been written to, which would copy that input."""
        for side, value in enumerate(node.inputs) if node.op == "dot_general" else ():
            write = self._made_by(value, "dynamic_update_slice")
            if write and (axis := axis_read_apart(self._graph, write)) is not None:
                cache, update, *starts = write.inputs
                inputs = (node.inputs[1 - side], cache, update, starts[axis])
                params = {**node.params, "cache_side": side, "cache_axis": axis}
                return Operation(node, linear.DOT_WITH_UPDATE, inputs, params)
        return None

    def _made_by(self, value: Value | None, *ops: str) -> Node | None:
        node = self._index.producer(value)
        return node if node and node.op in ops else None

    def _beside(self, node: Node | None, number: float) -> Value | None:
        """The other operand of a node that has this number as one of two."""
        for a, b in (node.inputs, node.inputs[::-1]) if node else ():
            if self._number(a) == number:
                return b
        return None

    def _number(self, value: Value) -> float | None:
        while node := self._made_by(value, "broadcast_in_dim", "pvary"):
            value = node.inputs[0]
        return float(value.val) if isinstance(value, Literal) and not shape_of(value) else None

    def _product(self, value: Value, depth: int = 3) -> tuple[float, list[Value]]:
        """The value as a number times other values."""
        if (number := self._number(value)) is not None:
            return number, []
        if (power := self._made_by(value, "integer_pow")) and power.params["y"] == 3:
            return 1.0, [power.inputs[0]] * 3
        node = self._made_by(value, "mul", "div", "neg") if depth else None
        if node is None or (node.op == "div" and not self._number(node.inputs[1])):
            return 1.0, [value]
        scale, factors = self._product(node.inputs[0], depth - 1)
        if node.op == "neg":
            return -scale, factors
        other, more = self._product(node.inputs[1], depth - 1)
        return (scale * other if node.op == "mul" else scale / other), factors + more


def _is_close(number: float, exact: float) -> bool:
    """Whether it is that number in float32."""
    return math.isclose(number, exact, rel_tol=2e-7)
