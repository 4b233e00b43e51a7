"""Lean sets of values to keep, from which the search adds what fits."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from jaxgraph._analysis.min_cut import cheapest_to_keep
from jaxgraph._compose import maker_of
from jaxgraph._core import Node

from ..chain import narrowest_cuts
from .schedules import Residuals

# Each set of checkpoints is for this much more memory than the one before.
_GROWTH = 1.3
# A segment that has run again holds more than its least: cotangents, and what cheap nodes make.
_SCALES = (2, 4, 8, 16, 32)


def without_heavy_repeats(residuals: Residuals, but_attention: bool = False) -> set[int]:
    """The least to keep if only cheap nodes run again. That is a minimum cut."""
    r, values = residuals, residuals.buffers.values
    repeatable = {node for node, can in zip(r.nodes, r.can_repeat, strict=True) if can}
    unkept = {r.nodes[r.makers[x]] for x in r.unkept}

    def is_cheap(node: Node) -> bool:
        is_allowed = not r.is_heavy(node) or (but_attention and maker_of(node) == "attention")
        return node in unkept or (node in repeatable and is_allowed)

    passing = {values[x] for x in r.early if r.sizes[x] > r.small or x not in r.fixed}
    found = cheapest_to_keep(r.facts, (values[x] for x in sorted(r.needed)), passing, is_cheap)
    return _in_memory(r, [r.buffers.numbers[value] for value in found])


def checkpoints(residuals: Residuals, saved: set[int], at_stages: bool) -> Iterator[set[int]]:
    """Chen et al. (2016): cut the forward pass where it is narrow, and keep what crosses the cuts.

    `saved` is what a segment holds once it has run again.
    """
    r, end = residuals, len(residuals.instructions)
    spans = _forward_spans(r)
    crossing, weight = np.zeros((2, end + 1))
    for value, (start, stop) in spans.items():
        crossing[start + 1] += r.sizes[value]
        crossing[stop + 1] -= r.sizes[value]
    for value in saved.intersection(r.makers):
        weight[r.makers[value]] += r.sizes[value]
    crossing, progress = np.cumsum(crossing), np.cumsum(weight)
    allowed = [i for i in range(1, end) if not r.is_late[i - 1] and r.can_repeat[i - 1]]
    if at_stages:
        labels = [node.attrs.get("mirror_stage", False) for node in r.nodes]
        allowed = [i for i in allowed if labels[i - 1] is not False and labels[i] != labels[i - 1]]
    cuts = np.array([0, *narrowest_cuts(allowed, progress, crossing), end])
    before = np.concatenate([[0], progress])[cuts]
    ways = [*_by_room(before, crossing[cuts])]
    ways += [next(_by_room(scale * before, crossing[cuts])) for scale in _SCALES]
    for places in dict.fromkeys(tuple(cuts[chosen]) for chosen in ways):
        yield _in_memory(r, [x for x, span in spans.items() if _spans_any(span, places)])


def _by_room(before: NDArray[np.float64], crossing: NDArray[np.float64]) -> Iterator[list[int]]:
    """The cuts for ever more memory, until none is needed."""
    room, chosen = max(float(np.diff(before).max()), 1.0), None
    while chosen != [0]:
        if (chosen := _fewest_bytes(before, crossing, room)) is not None:
            yield chosen
        room *= _GROWTH


def _spans_any(span: tuple[int, int], cuts: Sequence[int]) -> bool:
    return any(span[0] < cut <= span[1] for cut in cuts)


def _fewest_bytes(
    before: NDArray[np.float64], crossing: NDArray[np.float64], room: float
) -> list[int] | None:
    """Cuts such that each segment, with all that is kept ahead of it, fits the room."""
    kept, previous = np.full(len(before), np.inf), np.zeros(len(before), int)
    kept[0] = 0
    for cut in range(1, len(before)):
        ways = np.where(kept[:cut] + before[cut] - before[:cut] <= room, kept[:cut], np.inf)
        kept[cut], previous[cut] = ways.min() + crossing[cut], ways.argmin()
    if not np.isfinite(kept[-1]):
        return None
    chosen = [int(previous[-1])]
    while chosen[-1]:
        chosen.append(int(previous[chosen[-1]]))
    return chosen


def _forward_spans(r: Residuals) -> dict[int, tuple[int, int]]:
    """From where each value is made to its last reader that might have to run again."""
    wanted, stops = set(r.needed), dict[int, int]()
    for i in reversed(range(len(r.instructions))):
        if r.can_repeat[i] and not wanted.isdisjoint(r.instructions[i].results):
            wanted.update(r.reads[i])
            stops |= {value: i for value in r.reads[i] if value not in stops}
    # A cast of a weight, or the like, is no checkpoint: it comes from the arguments at little cost.
    at_hand = {value for value in r.fixed if r.sizes[value] <= r.small}
    for i, step in enumerate(r.instructions):
        if r.can_repeat[i] and step.kernel.is_fused and len(r.reads[i]) <= 1:
            at_hand.update(step.results if at_hand.issuperset(r.reads[i]) else ())
    return {x: (r.makers.get(x, -1), stop) for x, stop in stops.items() if x not in at_hand}


def _in_memory(r: Residuals, values: list[int]) -> set[int]:
    """With each value that may not be kept replaced by those that it comes from."""
    found = set()
    for value in (pending := list(values)):
        if value not in found:
            found.add(value)
            pending += r.reads[r.makers[value]] if value in r.unkept else ()
    return found - r.unkept
