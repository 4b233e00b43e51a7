"""Folding a long row of boxes into groups that a person can read.

A group is always a run of neighbours in the order of execution, so groups never form a cycle.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeVar

from .boxes import Box, Wire

T = TypeVar("T")

_MOST_BOXES = 32  # in a group; this bounds the work of each layout
_MOST_WITHOUT_CALLS = 20
_DEEPEST = 16
_PHASES = ("forward", "loss", "backward", "update")


def nest(boxes: list[Box], shown: int, depth: int, fewest: int) -> list[Box]:
    """Group by named scope; if too many remain, by Python call; and then by the narrowest cuts.

    The first `shown` scopes of each box are already drawn around these. A scope or a call needs
    `fewest` boxes to become a group.
    """
    grouped = []
    for name, members in itertools.groupby(boxes, lambda box: box.scopes[shown : shown + 1]):
        run = list(members)
        if name and len(run) >= fewest and depth < _DEEPEST:
            scopes = common_start([box.scopes for box in run])
            children = nest(run, len(scopes), depth + 1, fewest)
            # A phase keeps its bare name, also if all of it is in one module.
            named = shown + 1 if name[0] in _PHASES and not shown else len(scopes)
            grouped.append(_group("/".join(scopes[shown:named]), children))
            grouped[-1].own_scope = "/".join(scopes[named:])
        else:
            for box in run:
                box.own_scope = "/".join(box.scopes[shown:])
            grouped += run
    return _by_call(grouped, depth, fewest)


def common_start(paths: Sequence[tuple[T, ...]]) -> tuple[T, ...]:
    start = paths[0]
    for path in paths:
        while path[: len(start)] != start:
            start = start[:-1]
    return start


def _by_call(boxes: list[Box], depth: int, fewest: int) -> list[Box]:
    if len(boxes) <= _MOST_WITHOUT_CALLS or depth >= _DEEPEST:
        return _by_cuts(boxes)
    here = len(common_start([box.calls for box in boxes]))
    grouped = []
    for _, members in itertools.groupby(boxes, lambda box: box.calls[here : here + 1]):
        for run in _repeats(list(members)):
            if len(run) >= fewest and all(len(box.calls) > here + 1 for box in run):
                title = run[0].calls[here + 1].title
                children = _by_call(run, depth + 1, fewest)
                grouped.append(_group(title, children, run[0].calls[here].source))
            else:
                grouped += run
    return _by_cuts(grouped)


def _repeats(run: list[Box]) -> Iterator[list[Box]]:
    """A Python loop calls from one place many times. A call begins where the first began."""
    start = 0
    for index in range(1, len(run)):
        if run[index].calls == run[0].calls != run[index - 1].calls:
            yield run[start:index]
            start = index
    yield run[start:]


def _by_cuts(boxes: list[Box]) -> list[Box]:
    if len(boxes) <= _MOST_BOXES:
        return boxes
    shortest = max(4, math.ceil(len(boxes) / _MOST_BOXES))
    longest, ideal = max(12, 2 * shortest), max(8, shortest * 4 // 3)
    costs = _cut_costs(boxes)
    groups, start = [], 0
    while start < len(boxes):
        ends = range(start + shortest, min(start + longest, len(boxes) - shortest) + 1)
        ranked = ((costs[end], abs(end - start - ideal), end) for end in ends)
        end = min(ranked)[2] if len(boxes) - start > longest else len(boxes)
        run = boxes[start:end]
        groups.append(_group(_contents(run), _by_cuts(run)))
        start = end
    return groups


def _cut_costs(boxes: list[Box]) -> list[tuple[int, bool]]:
    """For a cut before each box: the wires that cross it, and whether it misses a fork.

    A residual block begins where a single wire forks.
    """
    reads = [(wire, i) for i, box in enumerate(boxes) for wire in box.reads if not wire.name]
    last = dict(reads)
    first = dict(reversed(reads)) | {wire: i for i, box in enumerate(boxes) for wire in box.writes}
    changes = [0] * (len(boxes) + 1)
    for wire, index in last.items():
        changes[first[wire] + 1] += 1
        changes[index + 1] -= 1
    forks = [any(last.get(wire, 0) > i for wire in box.reads) for i, box in enumerate(boxes)]
    return [(n, not fork) for n, fork in zip(itertools.accumulate(changes), forks, strict=False)]


def _contents(run: list[Box]) -> str:
    """A title for a run that has no name."""
    titles = Counter(box.title for box in run)
    if len(titles) == len(run) and all(box.children for box in run):
        return f"{run[0].title} … {run[-1].title}"
    common = [title if n == 1 else f"{title} x{n}" for title, n in titles.most_common(3)]
    while len(common) > 1 and len(", ".join(common)) > 32:
        common.pop()
    return ", ".join(common) + (", …" if len(titles) > len(common) else "")


def _group(title: str, children: list[Box], source: str = "") -> Box:
    first, last = children[0], children[-1]
    written: dict[Wire, None] = dict.fromkeys(wire for box in children for wire in box.writes)
    crossing = (w for box in children for w in box.reads if not w.name and w not in written)
    reads = list(dict.fromkeys(crossing))
    writes = [wire for wire in written if wire.last_read > last.position]
    return Box(
        "scope",
        title,
        reads,
        writes,
        source=source or first.source,
        position=last.position,
        scopes=common_start([box.scopes for box in children]),
        calls=common_start([box.calls for box in children]),
        children=children,
        entries=[[wire] for wire in reads],
        exits=[[wire] for wire in writes],
    )
