"""Fair timing of rival functions."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import jax


def median_seconds(
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 15,
    warmup: int = 2,
    pause: float = 0.0,
) -> dict[str, float]:
    """Time each contender, taking turns so that drift in the machine hits all alike.

    The turns are shuffled, since a run is slower after one that empties the caches. A `pause`
    of some seconds before each lets the last one finish freeing its memory.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    turns, order = list(contenders.items()), random.Random(0)
    for _ in range(warmup + rounds):
        order.shuffle(turns)
        for name, run in turns:
            if pause:
                time.sleep(pause)
            start = time.perf_counter()
            jax.block_until_ready(run())
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[warmup:]) for name, times in samples.items()}
