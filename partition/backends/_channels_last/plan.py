"""Following channels-last arrays from each convolution through a graph, and running the result."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Literal, Var

from jaxgraph._core import Graph, Node

from ... import Decline
from .._nodes import CUSTOM_DERIVATIVES, equations, rebind, shape_of, unusual_shapes
from .moves import RULES, Move, is_channels_first, relabelled
from .orders import Order, is_moved, original, rearrange


class Plan:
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
            elif node.op in CUSTOM_DERIVATIVES and (move := _custom_derivative(node, orders)):
                self._accept(node, move)

    def order_of(self, value: Var | Literal) -> Order:
        known = None if isinstance(value, Literal) else self._orders.get(value)
        return known or original(len(shape_of(value)))

    def _place(self, node: Node, orders: list[Order]) -> None:
        rule = _custom_derivative if node.op in CUSTOM_DERIVATIVES else RULES.get(node.op)
        if (unusual := unusual_shapes(node)) is not None:
            self.edges[node] = unusual
        elif rule and (move := rule(node, orders)):
            self._accept(node, move)
        else:
            self.edges[node] = Decline(
                "it takes its operand in the original order, transposed back"
            )

    def _accept(self, node: Node, move: Move) -> None:
        self.moves[node] = move
        self._orders.update(zip(node.outputs, move.results, strict=True))


class Run:
    """The arrays of one run of a plan, each in the orders that it has been asked for."""

    def __init__(self, plan: Plan, frozen: Mapping[Var, Any]) -> None:
        self._plan, self._frozen = plan, frozen
        self._arrays: dict[Var, dict[Order, Any]] = {}
        for value, array in frozen.items():
            self.write(value, array, original(len(shape_of(value))))

    def write(self, value: Var, array: Any, order: Order) -> None:
        self._arrays.setdefault(value, {order: array})

    def read(self, value: Var | Literal, order: Order | None = None) -> Any:
        unmoved = original(len(shape_of(value)))
        order = order or unmoved
        if isinstance(value, Literal):
            return rearrange(value.val, unmoved, order)
        forms = self._arrays[value]
        if order not in forms:
            have, array = next(iter(forms.items()))
            if value in self._frozen:
                with jax.ensure_compile_time_eval():
                    forms[order] = rearrange(array, have, order)
            else:
                forms[order] = rearrange(array, have, order)
        return forms[order]

    def step(self, node: Node) -> None:
        if move := self._plan.moves.get(node):
            results = move.apply(*map(self.read, node.inputs, move.operands))
            orders = move.results
        elif node.op == "transpose":  # Put off, since the next node may undo it.
            results = [self.read(node.inputs[0])]
            orders = [relabelled(node, self._plan.order_of(node.outputs[0]))]
        else:
            results = rebind(node, [self.read(value) for value in node.inputs])
            orders = [original(len(shape_of(value))) for value in node.outputs]
        for value, array, order in zip(node.outputs, results, orders, strict=True):
            self.write(value, array, order)


def _call(
    graph: Graph, arrays: Sequence[Any], orders: Sequence[Order], results: Sequence[Order]
) -> list[Any]:
    """Run a graph on arrays in these orders, and return its results in the orders `results`."""
    plan = Plan(graph.nodes, dict(zip(graph.inputs, orders, strict=True)))
    run = Run(plan, dict(zip(graph.jaxpr.jaxpr.constvars, graph.jaxpr.consts, strict=True)))
    for value, array, order in zip(graph.inputs, arrays, orders, strict=True):
        run.write(value, array, order)
    for node in graph.nodes:
        run.step(node)
    return list(map(run.read, graph.outputs, results))


def _custom_derivative(node: Node, orders: list[Order]) -> Move | None:
    """The function and its own derivative rule, each traced and moved on its own.

    The rule was traced for the original shapes, and need not be as simple as the function.
    """
    if any(eqn.effects for eqn in equations(node.eqn)):
        return None
    body = Graph.from_jaxpr(node.params["call_jaxpr"])
    plan = Plan(body.nodes, dict(zip(body.inputs, orders, strict=True)))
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
        def of_active(*varied: Any) -> Sequence[Any]:
            given = dict(zip(active, varied, strict=True))
            return rebind(node, [given.get(i, primal) for i, primal in enumerate(primals)])

        values, slopes = jax.jvp(of_active, [primals[i] for i in active], tangents)
        return [*values, *(slopes[i] for i in _differentiable(node))]

    types = [value.aval for value in node.inputs]
    return Graph.from_jaxpr(jax.make_jaxpr(jvp)(types, [types[i] for i in active]))
