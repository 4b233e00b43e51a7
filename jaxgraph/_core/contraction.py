"""Merging nodes of a directed graph one group at a time, refusing any merge that makes a cycle.

A topological order is kept up to date (the method of Pearce and Kelly), so that a search visits
only what lies between the first and the last member of the group.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence

from .order import schedule

# An edge in the direction of the search: from a member of a group to a node outside it.
Edges = list[list[tuple[int, int]]]


class Refused(Exception):
    """`path` leaves the group and comes back. It is empty if the search ran out of steps."""

    def __init__(self, path: list[int]) -> None:
        self.path = path


class Contraction:
    def __init__(
        self, waits_for: Sequence[Sequence[int]], groups: Sequence[Sequence[int]] = ()
    ) -> None:
        """`groups` are merged from the start, and must form no cycle."""
        self._parent = list(range(len(waits_for)))
        for group in groups:
            first = min(group)
            for member in group:
                self._parent[member] = first
        self._rank = {step: rank for rank, step in enumerate(schedule(waits_for, groups))}
        self._forward: Edges = [[] for _ in waits_for]
        self._backward: Edges = [[] for _ in waits_for]
        for node, earlier in enumerate(waits_for):
            for other in earlier:
                if self._parent[other] != self._parent[node]:
                    self._forward[self._parent[other]].append((other, node))
                    self._backward[self._parent[node]].append((node, other))

    def find(self, node: int) -> int:
        """The node that stands for the group of `node`."""
        parent = self._parent
        while parent[node] != node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    def merge(self, nodes: Iterable[int], max_steps: float = math.inf) -> None:
        """Join the groups of these nodes, or raise `Refused` and change nothing."""
        group, rank = sorted({self.find(node) for node in nodes}), self._rank
        window = range(min(rank[root] for root in group), max(rank[root] for root in group))
        after = self._reach(group, self._forward, window, max_steps)
        before = self._reach(group, self._backward, window, max_steps)
        root = max(group, key=lambda root: len(self._forward[root]) + len(self._backward[root]))
        ranks = sorted(rank[node] for node in (*before, *group, *after))
        rank.update(zip([*before, root], ranks, strict=False))
        rank.update(zip(reversed(after), reversed(ranks), strict=False))
        for other in group:
            if other != root:
                self._parent[other] = root
                self._forward[root] += self._forward[other]
                self._backward[root] += self._backward[other]

    def _reach(self, group: list[int], edges: Edges, window: range, max_steps: float) -> list[int]:
        """The other groups in the window that these edges lead to, in topological order."""
        inside = set(group)
        entered_by: dict[int, tuple[int, int]] = {}
        waiting = deque(group)
        steps = 0
        while waiting:
            current = waiting.popleft()
            for edge in edges[current]:
                if (steps := steps + 1) > max_steps:
                    raise Refused([])
                target = self.find(edge[1])
                if target in inside:
                    if current not in inside:
                        raise Refused(self._path(edge, entered_by))
                elif target not in entered_by and self._rank[target] in window:
                    entered_by[target] = edge
                    waiting.append(target)
        return sorted(entered_by, key=self._rank.__getitem__)

    def _path(self, last: tuple[int, int], entered_by: dict[int, tuple[int, int]]) -> list[int]:
        edges = [last]
        while edge := entered_by.get(self.find(edges[-1][0])):
            edges.append(edge)
        return list(dict.fromkeys(node for edge in reversed(edges) for node in edge))
