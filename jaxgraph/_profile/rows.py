"""The rows of a profile, and the tree of modules that sums them up."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxgraph._analysis.module_paths import ModulePath
from jaxgraph._analysis.tree import PHASES, NestedNode
from jaxgraph._analysis.weights import Steps


class ProfileRow(NamedTuple):
    """What one module or line costs in one phase, without the modules inside it."""

    name: str
    phase: str
    """One of "forward", "backward" and "update"; empty for time that belongs to no node."""
    flops: int
    bytes: int
    """Read from memory and written to it."""
    saved_bytes: int
    """Kept for the backward pass."""
    seconds: float | None
    source: str
    """`file:line` of its costliest operation."""


class Costs(NamedTuple):
    """For each node, in one call of the function."""

    flops: Mapping[NestedNode, int]
    bytes: Mapping[NestedNode, int]
    saved_bytes: Mapping[NestedNode, int]
    seconds: Mapping[NestedNode, float] | None


def rows_of(paths: Mapping[NestedNode, ModulePath], costs: Costs) -> list[tuple[Steps, ProfileRow]]:
    """By phase, and then in the order of the program."""
    groups: dict[tuple[Steps, str], list[NestedNode]] = defaultdict(list)
    for nested in sorted(paths, key=lambda x: (PHASES.index(x.phase), x.number)):
        groups[paths[nested].steps, nested.phase].append(nested)
    rows = []
    for (steps, phase), nodes in groups.items():
        flops, moved, saved = (sum(column.get(x, 0) for x in nodes) for column in costs[:3])
        seconds = (
            None if (times := costs.seconds) is None else sum(times.get(x, 0.0) for x in nodes)
        )
        if flops or moved or saved or seconds:
            source = max(nodes, key=lambda x: (costs.flops[x], costs.bytes[x])).node.source
            rows.append(
                (steps, ProfileRow("/".join(steps), phase, flops, moved, saved, seconds, source))
            )
    return rows


@dataclass(eq=False)
class Branch:
    """A module with all that is inside it."""

    name: str
    rows: list[ProfileRow] = field(default_factory=list)
    children: list[Branch] = field(default_factory=list)

    def total(self, column: str, phase: str | None = None) -> float:
        return sum(getattr(row, column) or 0 for row in self.rows if phase in (None, row.phase))


def outline(name: str, rows: Iterable[tuple[Steps, ProfileRow]]) -> Branch:
    """A module that holds only one other shares its line."""
    groups: dict[str, list[tuple[Steps, ProfileRow]]] = defaultdict(list)
    branch = Branch(name)
    for steps, row in rows:
        branch.rows.append(row)
        groups[steps[0] if steps else ""].append((steps[1:], row))
    if groups.keys() - {""}:
        branch.children = [outline(step or "(its own operations)", x) for step, x in groups.items()]
    if len(branch.children) == 1 and name:
        (only,) = branch.children
        return Branch(f"{name}/{only.name}", only.rows, only.children)
    return branch


def largest(root: Branch, column: str, limit: int) -> set[Branch]:
    """About `limit` branches that have the most in this column, each with those above it."""
    chosen: set[Branch] = set()
    waiting: list[tuple[float, int, Branch]] = [(0, 0, root)]
    turns = itertools.count(1)
    while waiting and len(chosen) <= limit:
        chosen.add(branch := heapq.heappop(waiting)[2])
        for child in branch.children:
            heapq.heappush(waiting, (-child.total(column), next(turns), child))
    return chosen
