"""Runs softmax attention in blocks, so that its weights never exist in full."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxgraph._core import Graph, Node, Note, Region
from jaxgraph._errors import GraphError

from ... import Backend, Decline, by_groups, split
from .axes import Role, having, volume
from .blocks import Loops, in_blocks, plan_loops
from .prepare import with_own_masks, without_dead_readers
from .search import Attention, Search

_NAME = "attention"


def _attention(
    graph: Graph, *, dedup_subgraph: bool, block_size: int | None = None, take_short: bool = True
) -> Graph:
    if block_size is not None and (type(block_size) is not int or block_size < 1):
        raise GraphError(
            f"Backend {_NAME!r} cannot use block_size={block_size!r}. "
            "Give the number of queries in a block, 1 or more, or leave it out."
        )
    planner = _Planner(block_size, take_short)
    for edit in (without_dead_readers, with_own_masks):
        graph = edit(graph, planner.to_cut(graph))
    backend = Backend(
        _NAME, by_groups(planner.propose), lower=planner.lower, differentiable=True, quiet=True
    )
    result = split(backend, dedup_subgraph)(graph)
    if not planner.notes and result.notes == graph.notes:
        return graph.with_notes(Note(f"Backend {_NAME!r} found no softmax attention left to take."))
    return result.with_notes(*planner.notes)


class _Planner:
    def __init__(self, block_size: int | None, take_short: bool) -> None:
        self.notes: list[Note] = []
        self._block_size, self._take_short = block_size, take_short
        device = jax.config.jax_default_device  # type: ignore[attr-defined]
        self._platform = str(getattr(device, "platform", device) or jax.default_backend())
        self._searches: dict[Graph, Search] = {}
        self._proposed: dict[frozenset[Node], Attention] = {}

    def to_cut(self, level: Graph) -> Iterator[tuple[Search, list[Attention]]]:
        search = self._search(level)
        yield search, [attention for attention in search.found if self._loops(attention)]
        for node in filter(search.live.__contains__, level.nodes):
            for body in node.bodies:
                yield from self.to_cut(body)

    def propose(self, level: Graph) -> Iterator[list[Node]]:
        search = self._search(level)
        for node, reason in search.declined.items():
            self._leave_out(node, reason)
        for attention in search.found:
            if self._take_short or self._loops(attention):
                self._proposed[frozenset(attention.nodes)] = attention
                yield attention.nodes
            else:
                self._leave_out(attention.result.node, "it is too short to gain from blocks")

    def lower(self, region: Region) -> Callable[..., Any] | Decline:
        attention = self._proposed[frozenset(region.nodes)]
        loops = self._loops(attention)
        keys = volume(having(Role.KEY, attention.axes))
        rows = volume(attention.axes) // keys
        if loops:
            size = rows // volume(axis for axis, _ in loops) * loops[-1][1]
            how = f"runs {size:,} of its {rows:,} rows of {keys:,} scores at a time"
        else:
            how = f"runs as written, as {rows:,} rows of {keys:,} scores are too few for blocks"
        self.notes.append(Note(f"Region {region.name} {how}."))
        return in_blocks(attention, loops, region) if loops else region

    def _search(self, level: Graph) -> Search:
        if level not in self._searches:
            self._searches[level] = Search(level)
        return self._searches[level]

    def _loops(self, attention: Attention) -> Loops:
        return plan_loops(attention, self._block_size, self._platform)

    def _leave_out(self, node: Node | None, reason: str) -> None:
        self.notes.append(Note(f"left out by backend {_NAME!r}: {reason}.", node))


BACKEND = Backend(_NAME, passes=[_attention])
