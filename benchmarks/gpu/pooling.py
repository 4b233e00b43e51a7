"""Corner pooling beside `lax.cummax`."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxgraph import ops

from ..corner_pool import USUAL, Pool, cummax, flow, inputs, with_gradient
from .rows import Program, Row, Setting, Trial, Values

FULL, TINY = USUAL | {"N": 16}, {"N": 2, "C": 2, "H": 18, "W": 18}
# The pooled axis is outermost but for the batch, innermost, and in between.
CASES = (("NHWC", "top", "float32"), ("NCHW", "right", "float32"), ("NHWC", "left", "bfloat16"))
RIVAL = "lax.cummax"
REPEATS = 20  # A call takes little longer than the wait for its end.


def by_numpy(x: np.ndarray, cotangent: np.ndarray, axis: int, reverse: bool) -> Values:
    """The output, and the gradient with each tie given to the first."""
    lines, weights = (np.moveaxis(a, axis, 0)[:: -1 if reverse else 1] for a in (x, cotangent))
    pooled = np.maximum.accumulate(lines)
    gradient, run = np.zeros_like(weights), np.zeros_like(weights[0])
    for i in reversed(range(len(lines))):
        run += weights[i]
        wins = pooled[i] > (pooled[i - 1] if i else -np.inf)
        gradient[i][wins], run[wins] = run[wins], 0
    both = {"output": pooled, "gradient": gradient}
    return {name: np.moveaxis(a[:: -1 if reverse else 1], 0, axis) for name, a in both.items()}


@cache
def maps(layout: str, dtype: str, is_full: bool) -> list[Array]:
    return [a.astype(dtype) for a in inputs(layout, FULL if is_full else TINY)]


def start(case: tuple[str, str, str], is_full: bool, name: str, compiled: Any) -> Trial:
    """The last image is checked. `lax.cummax` has its own rule for ties, so only by its output."""
    layout, direction, dtype = case
    args = maps(layout, dtype, is_full)
    last = [np.asarray(a[-1:], np.float32) for a in (*args, *compiled(*args))]
    names = ["output"] if name == RIVAL else ["output", "gradient"]
    values = dict(zip(names, last[2:], strict=False))

    def run() -> object:
        for _ in range(REPEATS):
            result = compiled(*args)
        return result

    return Trial(values, run, REPEATS, expected=by_numpy(*last[:2], *flow(direction, layout)))


def forward(pool: Pool, x: Array, _: Array) -> tuple[Array]:
    return (pool(x),)


def rows(setting: Setting) -> Iterator[Row]:
    sizes = FULL if setting.is_full else TINY
    for case in CASES if setting.is_full else CASES[:1]:
        layout, direction, dtype = case
        x = jax.ShapeDtypeStruct([sizes[axis] for axis in layout], dtype)
        ours = partial(ops.corner_pool, direction=direction, layout=layout)
        pools = {
            RIVAL: cummax(direction, layout),
            "corner_pool": ours,
            "associative": partial(ours, method="associative"),
        }
        for task, fn in {"forward": forward, "with gradient": with_gradient}.items():
            for name, pool in pools.items():
                yield Row(
                    f"Pool {direction}, {layout} {dtype}, {task}",
                    name,
                    partial(start, case, setting.is_full, name),
                    partial(Program, partial(fn, pool), (x, x)),
                    tolerance=1e-5 if dtype == "float32" else 2**-8,
                )
