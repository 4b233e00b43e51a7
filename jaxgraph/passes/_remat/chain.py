"""Choosing where to cut a sequence of nodes so that its backward pass fits in memory.

A span between two cuts is recomputed, and the values that leave it are kept. A span may be cut
again inside. The last span of each is never recomputed, since its backward pass comes first.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from jax.extend.core import Var
from numpy.typing import NDArray

from jaxgraph._jax.fence import drops_barriers
from jaxgraph._jax.types import byte_size

from .saved import Saved

# Planning takes time with the cube of this.
_MAX_CUTS = 200
MAX_DEPTH = 6


class Span(NamedTuple):
    """The nodes from `start` up to `stop`, and the spans within it that are recomputed again."""

    start: int
    stop: int
    inner: list["Span"]


class Chain:
    def __init__(
        self,
        saved: Saved,
        nodes: range,
        allowed: Iterable[int] | None = None,
        residuals: Mapping[int, int] | None = None,
    ) -> None:
        """`allowed` lists the positions to cut before. `residuals` overrides `saved.residuals`."""
        made, last_use, first_save = _lifetimes(saved, nodes)
        size = {value: byte_size(value) for value in made}
        own = [(residuals or {}).get(position, saved.residuals[position]) for position in nodes]
        # What a node that runs once saves is kept whatever the cuts are.
        pinned = 0
        for position in saved.run_once.intersection(nodes):
            results = (v for v in saved.subjaxpr.nodes[position].outputs if v in first_save)
            for value in made.keys() & {*saved.values[position], *results}:
                pinned += size[value] * (first_save.pop(value, None) is not None)
            pinned += own[position - nodes.start]
            own[position - nodes.start] = 0
        weight, alive = np.zeros((2, nodes.stop + 1))
        weight[nodes.start : nodes.stop] = own
        for value, position in made.items():
            weight[position] += size[value] * (value in first_save)
            alive[position + 1] += size[value]
            alive[last_use[value] + 1] -= size[value]
        alive = np.cumsum(alive)
        # Cotangents mirror the values that are alive, and an operation has temporaries besides.
        self.working = int(alive.max() + 2 * max(size.values(), default=0))
        self.working += pinned + max(saved.passing[nodes.start : nodes.stop], default=0)
        inner = [p for p in (nodes if allowed is None else allowed) if nodes.start < p < nodes.stop]
        self._cuts = [nodes.start, *narrowest_cuts(inner, np.cumsum(weight), alive), nodes.stop]

        block = np.searchsorted(self._cuts, np.arange(nodes.stop), side="right") - 1
        saves, uses = np.zeros((2, len(self._cuts), len(self._cuts)))
        np.add.at(saves, (block[nodes.start :], block[nodes.start :]), own)
        for value, position in made.items():
            uses[block[position], block[last_use[value]]] += size[value]
            if value in first_save:
                saves[block[position], block[first_save[value]]] += size[value]
        # [a, b]: the bytes made between cuts a and b that are used after b, and saved before it.
        self._leaving = _between(np.cumsum(uses[:, ::-1], axis=1)[:, ::-1])
        # A branch keeps the cotangents that it was given until it ends.
        self._held = self._leaving if drops_barriers() else np.zeros_like(self._leaving)
        self._needs = [_between(np.cumsum(saves, axis=1) - saves)]

    def need(self, depth: int) -> int:
        """The least memory, in bytes, if no node is recomputed more than `depth` times."""
        return int(self._need(depth)[0, -1]) + self.working

    def comfortable_need(self) -> int:
        """Near the least with one recomputation. The very least can cost much more work."""
        return min(int(1.03 * self.need(1)), self.need(0))

    def plan(self, budget: float) -> list[Span]:
        """The spans to recompute: as shallow as fits, and then with the longest last span."""
        return self._plan(0, len(self._cuts) - 1, budget - self.working)

    def _need(self, depth: int) -> NDArray[np.float64]:
        while len(self._needs) <= depth:
            shallower = self._recomputed(len(self._needs) - 1)
            need = self._needs[-1].copy()
            for a in reversed(range(len(need) - 2)):
                later = slice(a + 1, None)
                rest = self._leaving[a, later, None] + need[later]
                need[a] = np.minimum(need[a], np.maximum(shallower[a, later, None], rest).min(0))
            self._needs.append(need)
        return self._needs[depth]

    def _recomputed(self, depth: int) -> NDArray[np.float64]:
        """What a span needs while it is recomputed."""
        return self._need(depth) + self._held

    def _plan(self, first: int, last: int, budget: float) -> list[Span]:
        depth = next(d for d in range(MAX_DEPTH + 1) if self._need(d)[first, last] <= budget)
        if depth == 0:
            return []
        fits, as_last = self._recomputed(depth - 1), self._need(depth - 1)
        # The fewest bytes kept on reaching each cut, and the cut before it on that way.
        kept, before = np.full(last + 1, np.inf), np.zeros(last + 1, int)
        kept[first] = 0
        for cut in range(first, last):
            ways = np.where(
                kept[:cut] + fits[:cut, cut] <= budget,
                kept[:cut] + self._leaving[:cut, cut],
                np.inf,
            )
            if cut > first:
                kept[cut], before[cut] = ways.min(), ways.argmin()
            if kept[cut] + as_last[cut, last] <= budget:
                break
        spans = self._plan(cut, last, budget - kept[cut])
        while cut != first:
            start = int(before[cut])
            inner = self._plan(start, cut, budget - kept[start] - self._held[start, cut])
            spans.insert(0, Span(self._cuts[start], self._cuts[cut], inner))
            cut = start
        return spans


def _lifetimes(saved: Saved, nodes: range) -> tuple[dict[Var, int], dict[Var, int], dict[Var, int]]:
    """Where each array is made, last used and first saved."""
    made: dict[Var, int] = {}
    last_use: dict[Var, int] = {}
    first_save: dict[Var, int] = {}
    for position in nodes:
        node = saved.subjaxpr.nodes[position]
        for value, array in zip(node.outputs, saved.stored(node.outputs), strict=True):
            if array is value:
                made[value] = last_use[value] = position
        last_use.update(dict.fromkeys(saved.stored(node.inputs), position))
        for value in saved.values[position]:
            first_save.setdefault(value, position)
    return made, last_use, first_save


def narrowest_cuts(
    cuts: list[int], progress: NDArray[np.float64], alive: NDArray[np.float64]
) -> list[int]:
    """Thin the cuts to the one with the fewest bytes alive in each equal share of the saving."""
    if len(cuts) <= _MAX_CUTS:
        return cuts
    best: dict[int, int] = {}
    for cut in cuts:
        share = int(progress[cut - 1] * _MAX_CUTS / (progress[-1] + 1))
        if share not in best or alive[cut] < alive[best[share]]:
            best[share] = cut
    return list(best.values())


def _between(by_block: NDArray[np.float64]) -> NDArray[np.float64]:
    """[a, b] sums `by_block[i, b]` for a <= i < b. It is infinite unless a < b."""
    sums = np.cumsum(np.triu(by_block, 1)[::-1], axis=0)[::-1]
    return np.where(np.triu(np.ones_like(sums, bool), 1), sums, np.inf)
