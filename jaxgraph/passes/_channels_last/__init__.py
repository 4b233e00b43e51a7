"""Runs channels-first convolutions, and the work between them, with the channels last."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax.extend.core import Var

from jaxgraph._compose import ENCLOSING, Reach
from jaxgraph._core import Graph, Node, Region
from jaxgraph._jax.types import variables
from jaxgraph._primitives import CONVOLUTION
from jaxgraph.partition import Backend, split
from jaxgraph.passes._frozen import frozen_values, frozen_views

from .moves import is_channels_first
from .propagation import Propagation, run_moved

_NAME = "channels_last"


@Reach(
    _NAME,
    f"backend {_NAME!r}",
    precedes=["bfloat16"],
    enters=ENCLOSING,
    seeks="a channels-first convolution",
    is_in=lambda _, eqns: any(is_channels_first(Node(eqn)) for eqn in eqns),
    idle=f"Backend {_NAME!r} found no channels-first convolution.",
)
def _channels_last(graph: Graph, *, dedup_subgraph: bool) -> Graph:
    plan = Propagation(graph.walk(), {})
    if not (plan.moves or plan.edges):
        return graph
    convolutions = [node for node in plan.moves if node.op == CONVOLUTION]
    chosen = {*plan.moves, *_bridges(graph, plan), *frozen_views(graph, convolutions)}
    backend = Backend(
        _NAME,
        lambda node: node in chosen or plan.edges.get(node, False),
        lower=partial(_lower, plan),
        differentiable=True,
        quiet=True,
    )
    return split(backend, dedup_subgraph)(graph)


def _bridges(graph: Graph, plan: Propagation) -> set[Node]:
    """Nodes that lead from one moved node to another, such as the statistics of a norm.

    Their arrays need no other order, but a region that left them out would end there.
    """
    after: set[Var] = set()
    candidates = []
    for node in graph.walk():
        reached = [value in after for value in variables(node.inputs)]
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
            before.update(variables(node.inputs))
            bridges.add(node)
    return bridges


def _lower(plan: Propagation, region: Region) -> Callable[..., Any]:
    def moved(*inputs: Any) -> list[Any]:
        given = {v: (x, None) for v, x in zip(region.inputs, inputs, strict=True)}
        return run_moved(plan, region.nodes, frozen_values(region), given, region.outputs)

    return moved


BACKEND = Backend(_NAME, passes=[_channels_last])
