"""Timing rivals until a difference is clear, or clearly noise."""

import statistics
from collections.abc import Callable, Mapping, Sequence

from jaxgraph._timing import median_seconds

_MIN_BOUTS, _MAX_BOUTS = 3, 11
_BOUT_SECONDS, _MAX_ROUNDS = 0.03, 25
# A win must be this large, both as a ratio and in seconds, and hold in this share of the bouts.
_MARGIN, _MARGIN_SECONDS, _SHARE = 1.03, 5e-6, 0.8
# One whose best time is this far behind another's worst has lost.
_DECISIVE = 1.1


def race(contenders: Mapping[str, Callable[[], object]]) -> tuple[str, dict[str, float]]:
    """The winner, and each one's median seconds. A later contender must beat the earlier ones."""
    warm = median_seconds(contenders, rounds=1, warmup=0)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    rounds = min(max(int(_BOUT_SECONDS / max(warm.values())), 1), _MAX_ROUNDS)
    running = list(contenders)
    for bout in range(_MAX_BOUTS):
        first = bout % len(running)
        turns = {name: contenders[name] for name in running[first:] + running[:first]}
        for name, seconds in median_seconds(turns, rounds=rounds, warmup=0).items():
            times[name].append(seconds)
        if bout + 1 >= _MIN_BOUTS:
            limit = _DECISIVE * min(max(times[name]) for name in running) + _MARGIN_SECONDS
            running = [name for name in running if min(times[name]) <= limit]
        if len(running) == 1:
            break
    winner = running[0]
    for name in running[1:]:
        if _beats(times[name], times[winner]):
            winner = name
    return winner, {name: statistics.median(samples) for name, samples in times.items()}


def _beats(challenger: Sequence[float], holder: Sequence[float]) -> bool:
    pairs = list(zip(challenger, holder, strict=True))
    is_steady = sum(new < old for new, old in pairs) >= _SHARE * len(pairs)
    lead = statistics.median(old - _MARGIN * new - _MARGIN_SECONDS for new, old in pairs)
    return is_steady and lead > 0
