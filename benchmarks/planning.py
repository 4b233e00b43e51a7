"""The time that each pass takes on a graph of 1,000 layers, which is already traced."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxgraph as jg
from jaxgraph import partition, passes
from jaxgraph._timing import median_seconds

Layer = Callable[[jax.Array, jax.Array], jax.Array]


def dense(w: jax.Array, h: jax.Array) -> jax.Array:
    return jnp.tanh(h @ w)


def convolution(w: jax.Array, h: jax.Array) -> jax.Array:
    return jax.nn.relu(lax.conv(h, w, (1, 1), "SAME"))


def attention(w: jax.Array, h: jax.Array) -> jax.Array:
    return jax.nn.softmax(h @ w @ h.mT / 8) @ h


def traced(layer: Layer, weight: tuple[int, ...], hidden: tuple[int, ...], depth: int) -> jg.Graph:
    def model(weights: list[jax.Array], h: jax.Array) -> jax.Array:
        for number, w in enumerate(weights):
            with jg.annotate(ctx_group="first" if 2 * number < depth else "second"):
                h = layer(w, h)
        return h.sum()

    w, h = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (weight, hidden))
    return jg.trace(model, [w] * depth, h)


def main() -> None:
    rule = jg.Rule("tanh", jnp.tanh, lambda x: 2 * lax.logistic(2 * x) - 1)
    devices = dict.fromkeys(["first", "second"], jax.devices()[0])
    mlp = dense, (64, 64), (512, 64)
    cases: dict[str, tuple[Any, ...]] = {
        "rewrite": (jg.rewrite(rule), *mlp),
        "rematerialize": (passes.rematerialize(), *mlp),
        "mixed_precision": (passes.mixed_precision(), *mlp),
        "place": (passes.place(devices), *mlp),
        "bfloat16": (partition.split("bfloat16"), *mlp),
        "channels_last": (
            partition.split("channels_last"),
            convolution,
            (8, 8, 3, 3),
            (2, 8, 9, 9),
        ),
        "attention": (partition.split("attention"), attention, (64, 64), (4, 4096, 64)),
        "blockwise": (passes.blockwise(), attention, (64, 64), (4, 4096, 64)),
        "openvino": (partition.split("openvino"), *mlp),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--layers", type=int, default=1000)
    arguments = parser.parse_args()
    print(f"JAX {jax.__version__}, {arguments.layers:,} layers")
    for name in arguments.passes:
        function, *model = cases[name]
        # A graph keeps what has been worked out about it, so each round gets a new one.
        graphs = [traced(*model, arguments.layers) for _ in range(3)]
        plan = functools.partial(lambda run, fresh: run(fresh.pop()).nodes, function, graphs)
        seconds = median_seconds({name: plan}, rounds=3, warmup=0)[name]
        print(f"  {name:16}{seconds:6.2f} s", flush=True)


if __name__ == "__main__":
    main()
