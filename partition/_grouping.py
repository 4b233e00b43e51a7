"""Grouping selected nodes so that the groups form no cycle.

Nodes are positions in a topological order, and `waits_for[n]` lists the predecessors of `n`.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from jaxgraph._core.contraction import Contraction, Refused

# Keeps connected grouping linear. Two groups stay apart if this many edges cannot clear them.
_MAX_SEARCH_STEPS = 500


class Grouping(NamedTuple):
    groups: list[list[int]]
    # Paths from one group to another through nodes outside both, which keep the two apart.
    barriers: list[list[int]]


def fewest_groups(
    waits_for: Sequence[Sequence[int]], selected: Sequence[bool], constant: Sequence[bool]
) -> Grouping:
    """Group nodes by their level: the most times that a path to them leaves the selection.

    Such a path needs a new group each time that it comes back, so no grouping has fewer. Levels
    never fall along an edge and rise on leaving a group, so there is no cycle.
    """
    levels, causes = _levels(waits_for, selected)
    barriers = _barriers(levels, causes, selected)
    _delay_constants(waits_for, selected, constant, levels)
    groups = defaultdict(list)
    for node, level in enumerate(levels):
        if selected[node]:
            groups[level].append(node)
    return Grouping([groups[level] for level in sorted(groups)], barriers)


def connected_groups(waits_for: Sequence[Sequence[int]], selected: Sequence[bool]) -> Grouping:
    """Merge along every edge between selected nodes that closes no cycle."""
    levels, _ = _levels(waits_for, selected)
    edges = [
        (other, node)
        for node, earlier in enumerate(waits_for)
        for other in earlier
        if selected[node] and selected[other]
    ]
    # Edges within a level are always safe. Only the rest need a search.
    safe = [(a, b) for a, b in edges if levels[a] == levels[b]]
    merged = Contraction(waits_for, _components(selected, safe))
    refused: dict[tuple[int, int], list[int]] = {}
    for a, b in edges:
        pair = merged.find(a), merged.find(b)
        if pair[0] != pair[1] and pair not in refused:
            try:
                merged.merge(pair, _MAX_SEARCH_STEPS)
            except Refused as refusal:
                refused[pair] = refusal.path
    groups = defaultdict(list)
    for node, chosen in enumerate(selected):
        if chosen:
            groups[merged.find(node)].append(node)
    return Grouping(list(groups.values()), [path for path in refused.values() if path])


def _levels(
    waits_for: Sequence[Sequence[int]], selected: Sequence[bool]
) -> tuple[list[int], list[int]]:
    """Each node's level, and the predecessor that forces it."""
    levels, causes = [0] * len(selected), [0] * len(selected)
    for node, earlier in enumerate(waits_for):
        for other in earlier:
            level = levels[other] + (selected[other] and not selected[node])
            if level > levels[node]:
                levels[node], causes[node] = level, other
    return levels, causes


def _barriers(levels: list[int], causes: list[int], selected: Sequence[bool]) -> list[list[int]]:
    barriers: list[list[int]] = []
    for node, level in enumerate(levels):
        if selected[node] and level > len(barriers):
            path = [node]
            while levels[path[-1]] == level:
                path.append(causes[path[-1]])
            barriers.append(path[::-1])
    return barriers


def _delay_constants(
    waits_for: Sequence[Sequence[int]],
    selected: Sequence[bool],
    constant: Sequence[bool],
    levels: list[int],
) -> None:
    """Move work on weights and literals into the first group that uses it.

    It would otherwise all land in the first group, and cross a boundary on every call.
    """
    needed_by: dict[int, int] = {}
    for node in reversed(range(len(levels))):
        if selected[node] and constant[node] and node in needed_by:
            levels[node] = needed_by[node]
        for other in waits_for[node]:
            if constant[other]:
                latest = levels[node] if selected[node] else levels[other]
                needed_by[other] = min(latest, needed_by.get(other, latest))


def _components(selected: Sequence[bool], edges: list[tuple[int, int]]) -> list[list[int]]:
    neighbours = defaultdict(list)
    for a, b in edges:
        neighbours[a].append(b)
        neighbours[b].append(a)
    unseen = list(selected)
    components = []
    for start in range(len(unseen)):
        if unseen[start]:
            unseen[start] = False
            components.append(component := [start])
            for node in component:
                for other in neighbours[node]:
                    if unseen[other]:
                        unseen[other] = False
                        component.append(other)
    return components
