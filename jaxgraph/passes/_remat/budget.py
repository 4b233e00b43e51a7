"""Holding a plan to a budget by the compiler's own count, or by a cautious estimate."""

import math
import numbers
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from jax import export

from jaxgraph._analysis.memory import DeviceModel, peak
from jaxgraph._analysis.work import graph_flops
from jaxgraph._core import Graph, Note
from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.types import shape_of

from .obstacles import notes_on_step
from .steps.phases import is_repeated
from .target import NoCompiler, compiled_bytes

MARGIN = 1.07
"""With no compiler to ask, the estimate counts this many times: XLA leaves gaps in its heap."""
_COMPILATIONS = 5
# A plan that uses less of the budget than this is made again, with less recomputation.
_ENOUGH = 0.8
_DOUBTFUL = 1.6
_FEW_BYTES = 2**20 / 10


class Footprint(NamedTuple):
    bytes: int
    doubt: str = ""
    """Why it is an estimate, if it is."""


def check_budget(budget: object, owner: str, option: str) -> None:
    is_number = isinstance(budget, numbers.Real) and not isinstance(budget, bool)
    if budget is not None and not (is_number and budget >= 0):  # type: ignore[operator]
        raise GraphError(
            f"{owner} at {short(current_line())} has {option}={budget!r}. "
            "Give a number of bytes, such as 512 * 2**20, or None."
        )


def check_fixed_shapes(graph: Graph) -> None:
    if any(export.is_symbolic_dim(size) for value in graph.inputs for size in shape_of(value)):
        raise GraphError(
            f"The function called at {short(current_line())} cannot be held to a budget, as it has "
            "symbolic sizes. Give it fixed shapes, or mark what to recompute with force_mirroring "
            "and give no budget."
        )


def within_budget(
    plan: Callable[[float], Graph], budget: float, device: DeviceModel, option: str
) -> tuple[Graph, Footprint]:
    """`plan(goal)` is the cheapest graph whose estimate is at most `goal`, or else the leanest."""
    counted: dict[tuple[int, int, int], tuple[Graph, Footprint]] = {}

    @cache
    def attempt(goal: float) -> tuple[Graph, Footprint]:
        graph = plan(goal)
        key = device.estimate(graph), len(list(graph.walk())), graph_flops(graph)
        if key not in counted:
            counted[key] = graph, footprint(graph, device)
        return counted[key]

    # The estimate may be too high, and then nothing need be given up.
    overruns: float = device.estimate(plan(math.inf))
    if overruns <= _DOUBTFUL * budget and attempt(math.inf)[1].bytes <= budget:
        return attempt(math.inf)
    goal, fits = budget / MARGIN, 0.0
    for _ in range(_COMPILATIONS):
        graph, (size, doubt) = attempt(goal)
        estimate: float = device.estimate(graph)
        if size <= budget:
            if doubt or size >= _ENOUGH * budget or not _has_repeats(graph):
                break
            fits = max(goal, estimate)
        elif estimate > goal * MARGIN:  # It is as lean as it gets.
            break
        else:
            overruns = estimate = min(goal, estimate)
        goal = 0.98 * estimate * budget / max(size, 1)
        if not fits < goal < overruns:
            goal = (fits + overruns) / 2
    if not any(found.bytes <= budget for _, found in counted.values()):
        attempt(0)
    if fitting := [pair for pair in counted.values() if pair[1].bytes <= budget]:
        return min(fitting, key=lambda pair: (graph_flops(pair[0]), -pair[1].bytes))
    raise GraphError(_refusal(*attempt(0), budget, device, option))


def footprint(graph: Graph, device: DeviceModel) -> Footprint:
    try:
        return Footprint(compiled_bytes(graph, device.platform))
    except NoCompiler as reason:
        return Footprint(math.ceil(MARGIN * device.estimate(graph)), str(reason))


def notes_on_budget(
    graph: Graph, found: Footprint, budget: float, device: DeviceModel
) -> list[Note]:
    within = f"The budget of {mebibytes(budget)} is met"
    if not found.doubt:
        return [Note(f"{within}: the compiler counts {mebibytes(found.bytes)} on each device.")]
    split = f" and the activations split evenly among {device.shards} devices" * (device.shards > 1)
    return [
        Note(
            f"{within} by an estimate: {mebibytes(found.bytes)} on each device, with a margin of "
            f"{MARGIN - 1:.0%}{split}. It is not checked, as {found.doubt}."
        )
    ]


def note_on_repeats(before: Graph, after: Graph) -> Note:
    extra, heavy = (graph_flops(after, only) - graph_flops(before, only) for only in (False, True))
    share = heavy / max(graph_flops(before, matmuls_only=True), 1)
    if not heavy:
        what = "cheap nodes alone, and no matmul, convolution or attention"
    else:
        what = f"matmuls or convolutions that add {share:.1%} to their FLOPs"
    nothing = f"Nothing is recomputed{' but what the regions do themselves' * bool(after.regions)}."
    return Note(f"Recomputation repeats {what}." if extra > 0 else nothing)


def mebibytes(size: float) -> str:
    if size < _FEW_BYTES:
        return f"{size:,.0f} bytes"
    return f"{size / 2**20:,.{0 if size >= 10 * 2**20 else 1}f} MiB"


def _has_repeats(graph: Graph) -> bool:
    return any(map(is_repeated, graph.walk()))


def _refusal(
    graph: Graph, least: Footprint, budget: float, device: DeviceModel, option: str
) -> str:
    lines = Counter[str]()
    for node, size in peak(graph, device).values:
        lines[short(node.source)] += size
    total = max(lines.total(), 1)
    holders = ", ".join(f"{line} ({size / total:.0%})" for line, size in lines.most_common(4))
    how = f"an estimate, as {least.doubt}" if least.doubt else "the compiler's count"
    rounded = f"{mebibytes(least.bytes)}, " * (least.bytes >= _FEW_BYTES)
    return (
        f"The function called at {short(current_line())} cannot fit its temporaries in "
        f"{option}={budget:,.0f} bytes. The least that it can reach is about {least.bytes:,} bytes "
        f"({rounded}by {how}). By estimate, these lines hold the most then: "
        f"{holders or 'none'}. Raise the budget, or use a smaller batch."
        + "".join(f"\n{note}" for note in notes_on_step(graph)[:3])
    )
