"""Corner pooling beside `x + 1`, `lax.cummax` and, where it is installed, `torch.cummax`.

    python -m benchmarks.corner_pool [usual] [sizes] [short] [growth]

Everything runs on JAX's default device, so the same command serves a CPU and a GPU.
"""

import argparse
import importlib.util
import itertools
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax import Array, lax

from jaxgraph import ops
from jaxgraph._timing import median_seconds

from .chart import record

Run = Callable[[], object]
Pool = Callable[[Array], Array]

DIRECTIONS = ("top", "bottom", "left", "right")
LAYOUTS = ("NHWC", "NCHW")
USUAL = {"N": 4, "C": 128, "H": 128, "W": 128}


def inputs(layout: str, sizes: dict[str, int]) -> tuple[Array, Array]:
    """A map as it leaves a ReLU, and a cotangent."""
    noise = np.random.default_rng(0).standard_normal([sizes[a] for a in layout], np.float32)
    return jax.device_put(np.maximum(noise, 0)), jax.device_put(noise)


def flow(direction: str, layout: str) -> tuple[int, bool]:
    """The pooled axis, and whether the scan runs backwards along it."""
    axis = layout.index("H" if direction in ("top", "bottom") else "W")
    return axis, direction in ("top", "left")


def cummax(direction: str, layout: str) -> Pool:
    axis, reverse = flow(direction, layout)
    return partial(lax.cummax, axis=axis, reverse=reverse)


def forward(pool: Pool, x: Array) -> Run:
    return partial(jax.jit(pool), x)


def with_gradient(pool: Pool, x: Array, cotangent: Array) -> tuple[Array, Array]:
    y, back = jax.vjp(pool, x)
    return y, back(cotangent)[0]


def both_ways(pool: Pool, x: Array, cotangent: Array) -> Run:
    return partial(jax.jit(partial(with_gradient, pool)), x, cotangent)


def torch_both_ways(direction: str, layout: str, x: Array, cotangent: Array) -> Run | None:
    """What mmcv runs, on the same kind of device as JAX; None if torch cannot."""
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    device = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
    if device is None or (device == "cuda" and not torch.cuda.is_available()):
        return None
    leaf = torch.tensor(np.asarray(x), device=device, requires_grad=True)
    weights = torch.tensor(np.asarray(cotangent), device=device)
    axis, reverse = flow(direction, layout)

    def run() -> None:
        y = leaf.flip(axis).cummax(axis)[0].flip(axis) if reverse else leaf.cummax(axis)[0]
        torch.autograd.grad(y, leaf, weights)
        if device == "cuda":
            torch.cuda.synchronize()

    return run


def settled_medians(runs: dict[str, Run], rounds: int) -> dict[str, float]:
    """Pause before each run, or it pays for the one before to free its large temporaries."""
    return median_seconds(runs, rounds=rounds, warmup=1, pause=0.03)


def saved_share(pool: Pool, x: Array) -> float:
    """Bytes kept for the backward pass, as a share of the input's."""
    kept = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(pool, x)[1], x))
    return sum(a.size * a.dtype.itemsize for a in kept) / x.nbytes


def row(*cells: object) -> None:
    print("|", " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells), "|")


def header(title: str, *cells: str) -> None:
    print(f"\n{title}\n")
    row(*cells)
    row(*["---"] * len(cells))


def usual(options: argparse.Namespace) -> None:
    header(
        "4 x 128 x 128 x 128 float32.",
        *("Layout", "Direction", "Forward ms", "Both ways ms", "Forward / (x + 1)"),
        *("Both ways: lax.cummax / ours", "Both ways: torch / ours", "Saved / input"),
    )
    gains = []
    for layout in options.layouts:
        x, cotangent = inputs(layout, USUAL)
        for direction in options.directions:
            pool = options.pool(direction, layout)
            runs = {
                "add": forward(lambda x: x + 1, x),
                "forward": forward(pool, x),
                "both": both_ways(pool, x, cotangent),
                "lax": both_ways(cummax(direction, layout), x, cotangent),
            }
            if torch_run := torch_both_ways(direction, layout, x, cotangent):
                runs["torch"] = torch_run
            t = settled_medians(runs, options.rounds)
            row(
                *(layout, direction, t["forward"] * 1e3, t["both"] * 1e3, t["forward"] / t["add"]),
                t["lax"] / t["both"],
                t["torch"] / t["both"] if torch_run else "no torch",
                saved_share(pool, x),
            )
            gains.append(t["lax"] / t["both"])
    record("corner_pool: with gradient, worst case", min(gains))


def speedups(options: argparse.Namespace, layout: str, size: dict[str, int]) -> None:
    """Prints `lax.cummax`'s time over ours in each direction: forward, and both ways."""
    x, cotangent = inputs(layout, size)
    cells = []
    for direction in options.directions:
        pools = {"ours": options.pool(direction, layout), "lax": cummax(direction, layout)}
        ratios = []
        for timed in (partial(forward, x=x), partial(both_ways, x=x, cotangent=cotangent)):
            runs = {name: timed(pool) for name, pool in pools.items()}
            if x.size > 2**22:
                t = settled_medians(runs, options.rounds)
            else:
                repeats = int(np.clip(2**21 // x.size, 3, 50))
                t = median_seconds(runs, rounds=repeats * options.rounds, warmup=repeats)
            ratios.append(f"{t['lax'] / t['ours']:.2f}")
        cells.append(", ".join(ratios))
    row(layout, " x ".join(map(str, x.shape)), *cells)


def sizes(options: argparse.Namespace) -> None:
    title = "lax.cummax / ours at other sizes, as forward, both ways."
    header(title, "Layout", "Shape", *options.directions)
    large, small = {"N": 1, "C": 128, "H": 256, "W": 256}, USUAL | {"H": 16, "W": 16}
    for size, layout in itertools.product((large, small), options.layouts):
        speedups(options, layout, size)
    speedups(options, "HW", small)


def short(options: argparse.Namespace) -> None:
    title = "lax.cummax / ours on short axes, as forward, both ways."
    header(title, "Layout", "Shape", *options.directions)
    for length, layout in itertools.product(options.lengths, options.layouts):
        speedups(options, layout, USUAL | {"H": length, "W": length})


def growth(options: argparse.Namespace) -> None:
    header(
        "Time for ten times the elements over time at the usual size.",
        *("Layout", "Direction", "Axis that grows", "x + 1", "Forward", "Both ways"),
    )
    for layout in options.layouts:
        for direction, grown in (("top", "N"), ("top", "H"), ("right", "W")):
            pool = options.pool(direction, layout)
            base = inputs(layout, USUAL)
            tenfold = [jax.numpy.concatenate([a] * 10, layout.index(grown)) for a in base]
            runs = {}
            for size, (x, cotangent) in (("1", base), ("10", tenfold)):
                runs["add" + size] = forward(lambda x: x + 1, x)
                runs["forward" + size] = forward(pool, x)
                runs["both" + size] = both_ways(pool, x, cotangent)
            t = settled_medians(runs, max(3, options.rounds // 3))
            ratios = (t[name + "10"] / t[name + "1"] for name in ("add", "forward", "both"))
            row(layout, direction, grown, *ratios)


def main() -> None:
    tables = {table.__name__: table for table in (usual, sizes, short, growth)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; all by default")
    parser.add_argument("--layouts", nargs="+", default=LAYOUTS, choices=LAYOUTS)
    parser.add_argument("--directions", nargs="+", default=DIRECTIONS, choices=DIRECTIONS)
    parser.add_argument("--lengths", nargs="+", type=int, default=(3, 7, 12, 20), help="for short")
    parser.add_argument(
        "--method", default="auto", choices=("auto", "sequential", "tiled", "associative")
    )
    parser.add_argument("--ties", default="first", choices=("first", "last"))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.tables) - set(tables):
        parser.error(f"choose tables from {', '.join(tables)}; got {', '.join(sorted(unknown))}")
    options.pool = lambda direction, layout: partial(
        ops.corner_pool,
        direction=direction,
        layout=layout,
        ties=options.ties,
        method=options.method,
    )
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in options.tables or tables:
        tables[name](options)


if __name__ == "__main__":
    main()
