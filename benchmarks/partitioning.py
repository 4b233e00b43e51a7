"""The cost of partitioning and outlining: beside torch.fx, beside tracing, and at run time."""

import argparse
import functools
import importlib.util
import random
import tracemalloc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxgraph as jg
from jaxgraph import partition
from jaxgraph._timing import median_seconds

SELECT = partition.by_op("sin", "add")
SPLIT = partition.split(partition.Backend("b", SELECT))
SPLIT_CONNECTED = partition.split(partition.Backend("b", SELECT, connected=True))
X = jnp.ones(8)


def chain(size: int, library: Any = jnp) -> Callable[[Any], Any]:
    """A chain with skip edges, in which a tenth of the nodes (cos) are unsupported."""
    rng = random.Random(0)
    steps = [(rng.random(), rng.randint(1, 5)) for _ in range(size)]

    def fn(x: Any) -> Any:
        recent = [x] * 5
        for draw, skip in steps:
            if draw < 0.55:
                x = library.cos(x) if draw < 0.1 else library.sin(x)
            else:
                x = x + recent[-skip]
            recent = [*recent[1:], x]
        return x

    return fn


def outline(jaxpr: Any, split: Callable[[jg.Graph], jg.Graph] = SPLIT) -> int:
    """From one jaxpr to the next: inline, partition, outline and assemble."""
    return len(split(jg.Graph.from_jaxpr(jaxpr)).jaxpr.eqns)


def beside_torch(size: int = 2000) -> None:
    jaxpr = jax.make_jaxpr(chain(size))(X)
    contenders: dict[str, Callable[[], object]] = {"jaxgraph": functools.partial(outline, jaxpr)}
    if importlib.util.find_spec("torch"):
        contenders["torch.fx"] = _torch_partitioner(size)
    else:
        print("torch is not installed, so torch.fx is skipped")
    outline(jaxpr)
    seconds = median_seconds(contenders, rounds=3, warmup=0)
    for name, time in seconds.items():
        print(f"{size:,} nodes, {name}: {time:.3f} s ({time / seconds['jaxgraph']:.0f}x)")


def _torch_partitioner(size: int) -> Callable[[], object]:
    import torch
    from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
    from torch.fx.passes.operator_support import create_op_support

    support = create_op_support(lambda _, n: n.op == "call_function" and n.target is not torch.cos)
    modules = [torch.fx.symbolic_trace(chain(size, torch)) for _ in range(3)]  # edited in place
    return lambda: CapabilityBasedPartitioner(modules.pop(), support, True).partition_and_fuse()


def scaling() -> None:
    for size in (20_000, 200_000):
        jaxpr = jax.make_jaxpr(chain(size))(X)
        contenders = {
            "trace": lambda size=size: len(jax.make_jaxpr(chain(size))(X).eqns),
            "outline": functools.partial(outline, jaxpr),
            "connected": functools.partial(outline, jaxpr, SPLIT_CONNECTED),
        }
        seconds = median_seconds(contenders, rounds=3, warmup=0)
        times = (f"{k} {v:.2f} s ({v / seconds['trace']:.2f} traces)" for k, v in seconds.items())
        print(f"{size:,} nodes: {', '.join(times)}", flush=True)


def memory() -> None:
    for size in (20_000, 200_000):
        jaxpr = jax.make_jaxpr(chain(size))(X)
        tracemalloc.start()
        outline(jaxpr)
        print(f"{size:,} nodes: peak {tracemalloc.get_traced_memory()[1] / 2**20:.0f} MiB")
        tracemalloc.stop()


def later_calls() -> None:
    w = jax.random.normal(jax.random.key(0), (256, 256)) / 16

    def mlp(x: jax.Array) -> jax.Array:
        for _ in range(12):
            x = x + jnp.sin(jnp.tanh(x @ w) + 1)
        return x

    for name, fn, x in [("500-node chain", chain(500), jnp.ones(4096)), ("12-layer MLP", mlp, w)]:
        outlined = jg.transform(fn, SPLIT)
        calls = {"jit": jax.jit(fn), "outlined": jax.jit(outlined)}
        seconds = median_seconds({k: functools.partial(f, x) for k, f in calls.items()}, rounds=101)
        ratio, regions = seconds["outlined"] / seconds["jit"], len(outlined.graph(x).regions)
        print(f"{name}, {regions} regions: {ratio:.2f} of jit's {seconds['jit'] * 1e3:.2f} ms")


PARTS = {"torch": beside_torch, "scaling": scaling, "memory": memory, "calls": later_calls}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    print(f"JAX {jax.__version__}")
    for name in parser.parse_args().parts:
        PARTS[name]()


if __name__ == "__main__":
    main()
