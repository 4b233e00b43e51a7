"""Edits that let each attention own the nodes that it would cut into blocks."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from jax.extend.core import Literal

from jaxgraph._core import Graph, Node, Region
from jaxgraph._core.interpreter import rebind
from jaxgraph._errors import GraphError

from .search import Attention, Search, variables

Wanted = Iterable[tuple[Search, Sequence[Attention]]]


def without_dead_readers(graph: Graph, wanted: Wanted) -> Graph:
    """Libraries often compute something from the weights, and then do not return it."""
    replacements: dict[Region, Callable[..., Any]] = {}
    for search, attentions in wanted:
        read = {value for x in attentions for node in x.nodes for value in node.outputs}
        dead = []
        for node in search.level.nodes:
            if node not in search.live and not read.isdisjoint(variables(node)):
                dead.append(node)
                read.update(node.outputs)
        if dead:
            replacements[graph.region(dead)] = lambda *_: []
    return graph.replace(replacements)


def with_own_masks(graph: Graph, wanted: Wanted) -> Graph:
    """Each reader of a shared mask or bias gets a copy of the nodes that make it."""
    replacements: dict[Region, Callable[..., Any]] = {}
    for _, attentions in wanted:
        if shared := {node for attention in attentions for node in attention.shared}:
            region = graph.region(shared, dedup_subgraph=False)  # an output for each reader
            replacements[region] = partial(_copies, region)
    try:
        return graph.replace(replacements)
    except GraphError:  # One mask comes from a layer that reads another. They stay inputs.
        return graph


def _copies(region: Region, *inputs: Any) -> list[Any]:
    def copy_of(result: Any) -> Any:
        needed: set[Any] = {result}
        nodes: list[Node] = []
        for node in reversed(region.nodes):
            if not needed.isdisjoint(node.outputs):
                nodes.append(node)
                needed.update(variables(node))
        values = dict(zip(region.inputs, inputs, strict=True))
        for node in reversed(nodes):
            operands = [v.val if isinstance(v, Literal) else values[v] for v in node.inputs]
            values.update(zip(node.outputs, rebind(node, operands), strict=True))
        return values[result]

    return list(map(copy_of, region.outputs))
