"""From what JAX's profiler recorded to the seconds of each kernel."""

import functools
import re
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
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
    is_queued: bool = False
    """The kernel has handed parts of its work to other threads, which may be busy with another."""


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
    intervals = intervals or list(_on_host(during(events), module))
    timed = {interval.kernel for interval in intervals}
    holders = {name for name in timed if name and not timed.isdisjoint(module.inside(name))}
    kernels = share_out(intervals, holders, functools.cache(module.work))
    idle = max(run.duration_ns / 1e9 - sum(kernels.values()), 0)
    return Timeline(kernels, holders, idle, sum(not x.is_queued for x in intervals))


def _events(data: Any, plane_prefix: str) -> Iterator[Any]:
    for plane in data.planes:
        for line in plane.lines if plane.name.startswith(plane_prefix) else ():
            # A device also has lines that sum up the others.
            if plane_prefix == "/host:" or line.name.startswith(("Stream", "XLA Ops")):
                yield from line.events


def _on_host(events: list[Any], module: HloModule) -> Iterator[Interval]:
    """A kernel that the CPU splits among threads may return early, and its end is another event."""
    returned: dict[str, deque[float]] = defaultdict(deque)
    for start, end, name in sorted((x.start_ns, x.end_ns, x.name) for x in events):
        if name in module.instructions:
            returned[name].append(end)
            yield Interval(start, end, name)
        elif name.startswith(_END) and returned[kernel := name.removeprefix(_END)]:
            yield Interval(returned[kernel].popleft(), start, kernel, is_queued=True)


def _on_device(events: list[Any], module: HloModule) -> Iterator[Interval]:
    """A kernel that is no instruction's has an empty name."""
    for event in events:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            stated = dict(event.stats).get("hlo_op", "")
        names = (stated, *re.findall(r"^%?([\w.-]+)", event.name))
        kernel = next((name for name in names if name in module.instructions), "")
        yield Interval(event.start_ns, event.end_ns, kernel)


def share_out(
    intervals: Iterable[Interval], holders: set[str], work: Callable[[str], int]
) -> dict[str, float]:
    """Each moment goes to the kernels that hold a thread, equally; or else to those that are
    queued, by their work; or else to the innermost of the `holders`, the loops around them.

    >>> spans = [Interval(0, 8e9, "loop"), Interval(0, 4e9, "a"), Interval(2e9, 6e9, "b", True)]
    >>> share_out(spans, {"loop"}, len)
    {'a': 4.0, 'b': 2.0, 'loop': 2.0}
    """
    lasting = (x for x in intervals if x.end > x.start)
    changes = [(t, step, x[2:]) for x in lasting for t, step in ((x.start, 1), (x.end, -1))]
    seconds: dict[str, float] = defaultdict(float)
    active: Counter[Any] = Counter()
    before = 0.0
    for time, step, key in sorted(changes):
        if active and time > before:
            kernels = [(name, queued) for name, queued in active if name not in holders]
            weights = (
                {name: active[name, False] for name, queued in kernels if not queued}
                or {name: work(name) + 1 for name, _ in kernels}
                or {next(reversed(active))[0]: 1}
            )
            for name, weight in weights.items():
                seconds[name] += (time - before) / 1e9 * weight / sum(weights.values())
        before = time
        active[key] += step
        if not active[key]:
            del active[key]
    return dict(seconds)
