"""Runs channels-first convolutions, and the work between them, with the channels last."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from jax.extend.core import Literal, Var

from jaxgraph._core import Graph, Node, Note, Region

from ... import Backend, split
from .._nodes import CONVOLUTION, equations, frozen_values, frozen_views, shape_of
from .moves import is_channels_first
from .orders import original
from .plan import Plan, Run

_NAME = "channels_last"


def _channels_last(graph: Graph, *, dedup_subgraph: bool) -> Graph:
    plan = Plan(graph.walk(), {})
    notes = [
        Note(
            f"left out by backend {_NAME!r}: its channels-first convolution is out of reach. "
            + (
                f"List {_NAME!r} before {node.region.backend!r}."
                if node.region
                else "Apply the backend to the function inside it."
            ),
            node,
        )
        for node in graph.walk()
        if node not in plan.moves and _hides_convolution(node)
    ]
    if not (plan.moves or plan.edges or notes):
        return graph.with_notes(Note(f"Backend {_NAME!r} found no channels-first convolution."))
    convolutions = [node for node in plan.moves if node.op == CONVOLUTION]
    chosen = {*plan.moves, *_bridges(graph, plan), *frozen_views(graph, convolutions)}
    backend = Backend(
        _NAME,
        lambda node: node in chosen or plan.edges.get(node, False),
        lower=partial(_lower, plan),
        differentiable=True,
        quiet=True,
    )
    return split(backend, dedup_subgraph)(graph).with_notes(*notes)


def _hides_convolution(node: Node) -> bool:
    if node.bodies or node.op == CONVOLUTION or (node.region and node.region.backend == _NAME):
        return False
    eqns = [inner.eqn for inner in node.region.nodes] if node.region else [node.eqn]
    return any(is_channels_first(Node(inner)) for eqn in eqns for inner in equations(eqn))


def _bridges(graph: Graph, plan: Plan) -> set[Node]:
    """Nodes that lead from one moved node to another, such as the statistics of a norm.

    Their arrays need no other order, but a region that left them out would end there.
    """
    after: set[Var] = set()
    candidates = []
    for node in graph.walk():
        reached = [value in after for value in _variables(node.inputs)]
        # A product of two activations is left for the attention backend.
        is_barred = node in plan.edges or (node.op == "dot_general" and sum(reached) == 2)
        is_plain = not (node.bodies or node.region or node.eqn.effects or is_barred)
        if node in plan.moves or (any(reached) and is_plain):
            after.update(node.outputs)
            candidates.append(node)
    before: set[Var] = set()
    bridges = set()
    for node in reversed(candidates):
        if node in plan.moves or not before.isdisjoint(node.outputs):
            before.update(_variables(node.inputs))
            bridges.add(node)
    return bridges


def _variables(values: Iterable[Var | Literal]) -> list[Var]:
    return [value for value in values if not isinstance(value, Literal)]


def _lower(plan: Plan, region: Region) -> Callable[..., Any]:
    def moved(*inputs: Any) -> list[Any]:
        frozen = frozen_values(region)
        run = Run(plan, frozen)
        for value, array in zip(region.inputs, inputs, strict=True):
            run.write(value, array, original(len(shape_of(value))))
        for node in region.nodes:
            if frozen.keys().isdisjoint(node.outputs):
                run.step(node)
        return [run.read(value) for value in region.outputs]

    return moved


BACKEND = Backend(_NAME, passes=[_channels_last])
