"""How long graphs of 10,000 nodes take to draw and save, for structures that strain a layout."""

import argparse
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxgraph as jg
from jaxgraph import partition
from jaxgraph._timing import median_seconds

NODES = 10_000


def chain(x: Any, nodes: int = NODES) -> Any:
    for _ in range(nodes // 2):
        x = lax.cos(lax.sin(x))
    return x


def wide(x: Any) -> Any:
    return [lax.sin(x) for _ in range(NODES)]


def tangled(x: Any, reach: int, operands: int = 2, scope: int = 0) -> Any:
    """Each node reads random ones among the `reach` before it; a scope has `scope` on average."""
    rng, values, name = random.Random(0), [x], "0"
    for index in range(NODES):
        picks = [values[-rng.randint(1, min(reach, len(values)))] for _ in range(operands)]
        make = lax.add if operands == 2 else partial(lax.select_n, 0)
        if scope:
            name = str(index) * rng.randint(1, 6) if rng.random() < 1 / scope else name
            make = jax.named_scope(name)(make)
        values.append(make(*picks))
    return values[-1]


def loops(x: Any) -> Any:
    for _ in range(NODES // 5):
        x, _ = lax.scan(lambda h, _: (chain(h, 4), None), x, length=2)
    return x


def gradient(x: Any) -> Any:
    return jax.grad(lambda x: chain(x, NODES * 2 // 7).sum())(x)


def traced(fn: Callable[..., Any], **options: int) -> Callable[[], jg.Graph]:
    return lambda: jg.trace(partial(fn, **options), jnp.ones(4))


def split(make: Callable[[], jg.Graph], share: float) -> Callable[[], jg.Graph]:
    rng = random.Random(0)
    return lambda: partition.split(partition.Backend("b", lambda _: rng.random() < share))(make())


GRAPHS = {
    "chain": traced(chain),
    "wide": traced(wide),
    "gradient": traced(gradient),
    "loops": traced(loops),
    "near": traced(tangled, reach=10),
    "far": traced(tangled, reach=NODES),
    "dense": traced(tangled, reach=40, operands=10),
    "scopes": traced(tangled, reach=10, scope=3),
    "regions": split(traced(tangled, reach=2), 0.7),
    "slots": split(traced(tangled, reach=30), 0.7),
}


def draw_and_save(graph: jg.Graph, file: Path) -> None:
    jg.draw(graph).save(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=list(GRAPHS))
    names = parser.parse_args().graphs
    print(f"JAX {jax.__version__}\n{'graph':10}{'svg, s':>8}{'html, s':>9}{'html, MB':>10}")
    with tempfile.TemporaryDirectory() as folder:
        files = {kind: Path(folder, f"graph.{kind}") for kind in ("svg", "html")}
        for name in names:
            graph = GRAPHS[name]()
            runs = {kind: partial(draw_and_save, graph, file) for kind, file in files.items()}
            seconds = median_seconds(runs, rounds=1, warmup=0)
            size = files["html"].stat().st_size / 1e6
            print(f"{name:10}{seconds['svg']:8.1f}{seconds['html']:9.1f}{size:10.1f}", flush=True)


if __name__ == "__main__":
    main()
