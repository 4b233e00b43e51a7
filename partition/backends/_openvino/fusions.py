"""Spotting the runs of nodes for which the engine has one kernel."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal, Var

from jaxgraph._core import Graph, Node

from .rules import RULES, Rule, fused

Value = Var | Literal


class Step(NamedTuple):
    """How to compute the outputs of `node`."""

    node: Node
    rule: Rule
    inputs: tuple[Value, ...]
    params: Mapping[str, Any]


class Fusions:
    def __init__(self, graph: Graph, frozen: Mapping[Var, Any]) -> None:
        self._graph = graph
        self._producer = {value: node for node in graph.nodes for value in node.outputs}
        self._constant = set(frozen)
        for node in graph.nodes:
            if self._constant.issuperset(_variables(node.inputs)):
                self._constant.update(node.outputs)

    def live_steps(self) -> list[Step]:
        """The steps that the outputs need, in order."""
        needed = set(_variables(self._graph.outputs))
        steps = []
        for node in reversed(self._graph.nodes):
            if not needed.isdisjoint(node.outputs):
                fusable = node.outputs[0] not in self._constant
                step = (self._softmax(node) or self._gelu(node)) if fusable else None
                steps.append(step or Step(node, RULES[node.op], node.inputs, node.params))
                needed.update(_variables(steps[-1].inputs))
        return steps[::-1]

    def _softmax(self, node: Node) -> Step | None:
        """exp(x - max(x)) / sum(exp(x - max(x))), along one axis."""
        if node.op != "div" or not (exp := self._made_by(node.inputs[0], "exp")):
            return None
        shifted = self._made_by(exp.inputs[0], "sub")
        if shifted and _shape(x := shifted.inputs[0]) == _shape(node.outputs[0]):
            axes = self._reduced_axes(node.inputs[1], "reduce_sum", node.inputs[0])
            if len(axes) == 1 and axes == self._reduced_axes(shifted.inputs[1], "reduce_max", x):
                return Step(node, fused.SOFTMAX, (x,), {"axis": axes[0]})
        return None

    def _gelu(self, node: Node) -> Step | None:
        """x * erfc(-x / sqrt(2)) / 2, or the same with 1 + erf, in any order."""
        if node.op not in ("mul", "div"):
            return None
        scale, factors = self._product(node.outputs[0])
        if scale != 0.5 or len(factors) != 2:
            return None
        for x, gate in (factors, factors[::-1]):
            sign, error_function = -1, self._made_by(gate, "erfc")
            if (addend := self._beside(self._made_by(gate, "add"), 1.0)) is not None:
                sign, error_function = 1, self._made_by(addend, "erf")
            if error_function:
                slope, inner = self._product(error_function.inputs[0])
                if inner == [x] and math.isclose(slope, sign * math.sqrt(0.5), rel_tol=2e-7):
                    return Step(node, fused.GELU, (x,), {})
        return None

    def _made_by(self, value: Value, *ops: str) -> Node | None:
        node = None if isinstance(value, Literal) else self._producer.get(value)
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
        return float(value.val) if isinstance(value, Literal) and not _shape(value) else None

    def _product(self, value: Value, depth: int = 3) -> tuple[float, list[Value]]:
        """The value as a number times other values."""
        if (number := self._number(value)) is not None:
            return number, []
        node = self._made_by(value, "mul", "div", "neg") if depth else None
        if node is None or (node.op == "div" and not self._number(node.inputs[1])):
            return 1.0, [value]
        scale, factors = self._product(node.inputs[0], depth - 1)
        if node.op == "neg":
            return -scale, factors
        other, more = self._product(node.inputs[1], depth - 1)
        return (scale * other if node.op == "mul" else scale / other), factors + more

    def _reduced_axes(self, value: Value, reduction: str, of: Value) -> tuple[int, ...]:
        """The axes, if `value` is that reduction of `of` and lines up with it. Else none."""
        places = list(range(len(_shape(value))))
        while not (node := self._made_by(value, reduction)):
            if step := self._made_by(value, "stop_gradient", "broadcast_in_dim"):
                value = step.inputs[0]
                kept = step.params.get("broadcast_dimensions", range(len(places)))
                places = [places[axis] for axis in kept]
            elif (rest := self._beside(self._made_by(value, "max"), -np.inf)) is not None:
                value = rest
            else:
                return ()
        axes = tuple(node.params["axes"])
        others = [axis for axis in range(len(_shape(of))) if axis not in axes]
        return axes if node.inputs[0] is of and places == others else ()


def _variables(values: tuple[Value, ...]) -> Iterator[Var]:
    return (value for value in values if not isinstance(value, Literal))


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.aval.shape)
