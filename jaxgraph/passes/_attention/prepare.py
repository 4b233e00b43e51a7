"""Edits that let each attention own the nodes that it would cut into blocks."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

from jaxgraph._analysis import Index, index
from jaxgraph._core import Graph, Node, Region
from jaxgraph._errors import GraphError
from jaxgraph._jax.interpreter import Values

from .search import Attention

# Each graph or body, with the attention that is to be cut in it.
Wanted: TypeAlias = Iterable[tuple[Graph, Sequence[Attention]]]


def without_dead_readers(graph: Graph, wanted: Wanted) -> Graph:
    """Libraries often compute something from the weights, and then do not return it."""
    replacements: dict[Region, Callable[..., Any]] = {}
    for body, attentions in wanted:
        facts, dead = index(body), set[Node]()
        pending = [node for attention in attentions for node in attention.nodes]
        for node in pending if len(facts.live) < len(facts.nodes) else ():
            users = {user for value in node.outputs for user in facts.users(value)}
            found = [user for user in users - dead if user not in facts.live]
            dead.update(found)
            pending += found
        if dead:
            replacements[graph.region(dead)] = lambda *_: []
    return graph.replace(replacements)


def with_own_masks(graph: Graph, wanted: Wanted) -> Graph:
    """Each reader of a shared mask or bias gets a copy of the nodes that make it."""
    replacements: dict[Region, Callable[..., Any]] = {}
    for body, attentions in wanted:
        if shared := {node for attention in attentions for node in attention.shared}:
            region = graph.region(shared, dedup_subgraph=False)  # an output for each reader
            replacements[region] = partial(_copies, region, index(body))
    try:
        return graph.replace(replacements)
    except GraphError:  # One mask comes from a layer that reads another. They stay inputs.
        return graph


def _copies(region: Region, facts: Index, *inputs: Any) -> list[Any]:
    inside = set(region.nodes)

    def copy_of(result: Any) -> Any:
        nodes = [node for node in facts.ancestors([result], inside.__contains__) if node in inside]
        return Values(zip(region.inputs, inputs, strict=True)).run(nodes)[result]

    return list(map(copy_of, region.outputs))
