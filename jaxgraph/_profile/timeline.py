"""From what JAX's profiler recorded to the seconds of each kernel."""

import re
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .hlo import HloModule

RUN = "jaxgraph_profiled_run"
"""The annotation around each run."""
_END = "end: "


class Interval(NamedTuple):
    """In nanoseconds."""

    start: float
    end: float
    kernel: str


class Timeline(NamedTuple):
    """Of one run, in seconds. The parts add up to the whole."""

    kernels: Mapping[str, float]
    holders: set[str]
    """The loops, branches and calls among those, which have only the time between their kernels."""
    idle: float
    events: int

    @property
    def seconds(self) -> float:
        return sum(self.kernels.values()) + self.idle


def median_run(data: Any, module: HloModule) -> Timeline:
    """`data` is a `jax.profiler.ProfileData` with one or more runs."""
    events = list(_events(data, "/host:"))
    runs = sorted((x for x in events if x.name == RUN), key=lambda x: x.duration_ns)
    run = runs[(len(runs) - 1) // 2]

    def during(events: Iterable[Any]) -> list[Any]:
        return [x for x in events if run.start_ns <= x.start_ns <= run.end_ns]

    intervals = list(_on_device(during(_events(data, "/device:")), module))
    intervals = intervals or _on_host(during(events), module)
    timed = {interval.kernel for interval in intervals}
    holders = {name for name in timed if name and not timed.isdisjoint(module.inside(name))}
    kernels = share_out(intervals, holders)
    return Timeline(
        kernels, holders, max(run.duration_ns / 1e9 - sum(kernels.values()), 0), len(intervals)
    )


def _events(data: Any, plane_prefix: str) -> Iterator[Any]:
    for plane in data.planes:
        for line in plane.lines if plane.name.startswith(plane_prefix) else ():
            # A device also has lines that sum up the others.
            if plane_prefix == "/host:" or line.name.startswith(("Stream", "XLA Ops")):
                yield from line.events


def _on_host(events: list[Any], module: HloModule) -> list[Interval]:
    """A kernel that the CPU splits among threads returns at once, and its end is another event."""
    intervals: list[Interval] = []
    unfinished: dict[str, deque[int]] = defaultdict(deque)
    for name, start, end in sorted(
        ((x.name, x.start_ns, x.end_ns) for x in events), key=lambda x: x[1]
    ):
        if name in module.instructions:
            unfinished[name].append(len(intervals))
            intervals.append(Interval(start, end, name))
        elif name.startswith(_END) and (waiting := unfinished[name.removeprefix(_END)]):
            first = intervals[place := waiting.popleft()]
            intervals[place] = first._replace(end=max(first.end, start))
    return intervals


def _on_device(events: list[Any], module: HloModule) -> Iterator[Interval]:
    """A kernel that is no instruction's has an empty name."""
    for event in events:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            stated = dict(event.stats).get("hlo_op", "")
        names = (stated, *re.findall(r"^%?([\w.-]+)", event.name))
        kernel = next((name for name in names if name in module.instructions), "")
        yield Interval(event.start_ns, event.end_ns, kernel)


def share_out(intervals: Iterable[Interval], holders: set[str]) -> dict[str, float]:
    """Kernels that run at once share that time equally. `holders` are loops, branches and calls,
    of which the innermost gets the time in which no kernel runs.

    >>> spans = [Interval(0, 8e9, "loop"), Interval(0, 4e9, "a"), Interval(2e9, 6e9, "b")]
    >>> share_out(spans, {"loop"})
    {'a': 3.0, 'b': 3.0, 'loop': 2.0}
    """
    changes = [
        (t, step, x.kernel)
        for x in intervals
        for t, step in ((x.start, 1), (x.end, -1))
        if x.end > x.start
    ]
    seconds: dict[str, float] = defaultdict(float)
    running: Counter[str] = Counter()
    before = 0.0
    for time, step, kernel in sorted(changes):
        busy = [name for name in running.elements() if name not in holders] or list(running)[-1:]
        for name in busy if time > before else ():
            seconds[name] += (time - before) / len(busy) / 1e9
        before = time
        running[kernel] += step
        if not running[kernel]:
            del running[kernel]
    return dict(seconds)
