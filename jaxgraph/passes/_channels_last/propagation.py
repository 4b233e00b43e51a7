"""Following channels-last arrays from each convolution through a graph, and running the result."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Literal, Var

from jaxgraph._core import Graph, Node
from jaxgraph._jax.equations import unusual_shapes
from jaxgraph._jax.interpreter import Values, rebind
from jaxgraph._jax.subjaxprs import equations, primal_of
from jaxgraph._jax.tracing import of_some
from jaxgraph._jax.types import Value, shape_of
from jaxgraph.partition import Decline

from .moves import Move, is_channels_first, relabelled, rule_for
from .orders import Order, is_moved, original, rearrange


class Propagation:
    """A `Move` for each node that runs in another order, and a reason for each that cannot.

    It spans regions, so where one region feeds another their two transposes cancel.
    """

    def __init__(self, nodes: Iterable[Node], given: Mapping[Var, Order]) -> None:
        self.moves: dict[Node, Move] = {}
        self.edges: dict[Node, Decline] = {}
        self._orders = dict(given)
        for node in nodes:
            orders = [self.order_of(value) for value in node.inputs]
            arrives_moved = any(map(is_moved, orders, map(shape_of, node.inputs)))
            if arrives_moved or is_channels_first(node):
                self._place(node, orders)
            elif primal_of(node.eqn) and (move := _custom_derivative(node, orders)):
                self._accept(node, move)

    def order_of(self, value: Var | Literal) -> Order:
        known = None if isinstance(value, Literal) else self._orders.get(value)
        return known or original(len(shape_of(value)))

    def _place(self, node: Node, orders: list[Order]) -> None:
        rule = _custom_derivative if primal_of(node.eqn) else rule_for(node.op)
        if (unusual := unusual_shapes(node.eqn)) is not None:
            self.edges[node] = Decline(unusual)
        elif rule and (move := rule(node, orders)):
            self._accept(node, move)
        else:
            self.edges[node] = Decline(
                "it takes its operand in the original order, transposed back"
            )

    def _accept(self, node: Node, move: Move) -> None:
        self.moves[node] = move
        self._orders.update(zip(node.outputs, move.results, strict=True))


class _Stored:
    """One array, in each order that it has been asked for."""

    def __init__(self, array: Any, order: Order | None = None, is_frozen: bool = False) -> None:
        self._unmoved = original(len(np.shape(array)))
        self._forms, self._is_frozen = {order or self._unmoved: array}, is_frozen

    def in_order(self, order: Order | None = None) -> Any:
        order = order or self._unmoved
        if order not in self._forms:
            have, array = next(iter(self._forms.items()))
            with jax.ensure_compile_time_eval() if self._is_frozen else contextlib.nullcontext():
                self._forms[order] = rearrange(array, have, order)
        return self._forms[order]


def run_moved(
    plan: Propagation,
    nodes: Sequence[Node],
    frozen: Mapping[Var, Any],
    given: Mapping[Var, tuple[Any, Order | None]],
    outputs: Sequence[Value],
    results: Iterable[Order | None] = itertools.repeat(None),
) -> list[Any]:
    """The outputs in the orders `results`, from arrays in the orders that they are `given` in."""

    def in_order(x: Any, order: Order | None = None) -> Any:
        return (x if isinstance(x, _Stored) else _Stored(x)).in_order(order)

    def step(node: Node, operands: list[Any]) -> list[_Stored] | None:
        if not frozen.keys().isdisjoint(node.outputs):
            return None
        if move := plan.moves.get(node):
            arrays = move.apply(*map(in_order, operands, move.operands))
            return list(map(_Stored, arrays, move.results))
        if node.op == "transpose":  # Put off, since the next node may undo it.
            order = relabelled(node, plan.order_of(node.outputs[0]))
            return [_Stored(in_order(operands[0]), order)]
        return list(map(_Stored, rebind(node, list(map(in_order, operands)))))

    stored = {value: _Stored(*pair) for value, pair in given.items()}
    stored |= {value: _Stored(array, is_frozen=True) for value, array in frozen.items()}
    return list(map(in_order, Values(stored).run(nodes, step).read(outputs), results))


def _call(
    graph: Graph, arrays: Sequence[Any], orders: Sequence[Order], results: Sequence[Order]
) -> list[Any]:
    """Run a graph on arrays in these orders, and return its results in the orders `results`."""
    plan = Propagation(graph.nodes, dict(zip(graph.inputs, orders, strict=True)))
    given = dict(zip(graph.inputs, zip(arrays, orders, strict=True), strict=True))
    return run_moved(plan, graph.nodes, graph._closed_over, given, graph.outputs, results)


def _custom_derivative(node: Node, orders: list[Order]) -> Move | None:
    """The function and its own derivative rule, each traced and moved on its own.

    The rule was traced for the original shapes, and need not be as simple as the function.
    """
    primal = primal_of(node.eqn)
    if primal is None or any(eqn.effects for eqn in equations(node.eqn)):
        return None
    body = Graph.from_jaxpr(primal)
    plan = Propagation(body.nodes, dict(zip(body.inputs, orders, strict=True)))
    results = [plan.order_of(value) for value in body.outputs]
    if not (plan.moves or any(map(is_moved, results, map(shape_of, body.outputs)))):
        return None

    @jax.custom_jvp
    def moved(*arrays: Any) -> list[Any]:
        return _call(body, arrays, orders, results)

    def rule(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        active = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        outputs = _call(
            _jvp_graph(node, active),
            [*primals, *(tangents[i] for i in active)],
            [*orders, *(orders[i] for i in active)],
            results + [results[i] for i in _differentiable(node)],
        )
        values = outputs[: len(results)]
        slopes = dict(zip(_differentiable(node), outputs[len(results) :], strict=True))
        return values, [
            slopes[i] if i in slopes else np.zeros(value.shape, jax.dtypes.float0)
            for i, value in enumerate(values)
        ]

    moved.defjvp(rule, symbolic_zeros=True)
    return Move(orders, results, moved)


def _differentiable(node: Node) -> list[int]:
    types: list[Any] = [value.aval for value in node.outputs]
    return [i for i, t in enumerate(types) if jax.numpy.issubdtype(t.dtype, jax.numpy.inexact)]


def _jvp_graph(node: Node, active: list[int]) -> Graph:
    """From the operands and the tangents of the active ones, to the results and their tangents."""

    def jvp(primals: list[Any], tangents: list[Any]) -> list[Any]:
        of_active = of_some(lambda *operands: rebind(node, operands), primals, active)
        values, slopes = jax.jvp(of_active, [primals[i] for i in active], tangents)
        return [*values, *(slopes[i] for i in _differentiable(node))]

    types = [value.aval for value in node.inputs]
    return Graph.from_jaxpr(jax.make_jaxpr(jvp)(types, [types[i] for i in active]))
