"""Memory and time of gradients with passes.rematerialize, beside plain JAX and jax.checkpoint."""

import argparse
import functools
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxgraph as jg
from jaxgraph import passes
from jaxgraph._timing import median_seconds

from . import resident

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
# A loss that applies `wrap` to each of its blocks, the parameters and the input.
Case = tuple[Callable[[Wrap, Any, Any], Any], Any, Any]
WAYS = ("plain", "by hand", "jaxgraph")
MIB = 2**20


def weights(*shape: int) -> jax.Array:
    return (
        jax.random.normal(jax.random.key(0), shape)
        * (shape[-1] / jnp.prod(jnp.array(shape))) ** 0.5
    )


def mlp(layers: int, batch: int = 4096, width: int = 256) -> Case:
    def loss(wrap: Wrap, params: Any, h: Any) -> Any:
        for w in params:
            h = wrap(lambda h, w: jnp.tanh(h @ w))(h, w)
        return (h**2).mean()

    return loss, [weights(width, width) for _ in range(layers)], weights(batch, width) * 64


def scanned(steps: int) -> Case:
    def loss(wrap: Wrap, w: Any, h: Any) -> Any:
        step = wrap(lambda h, _: (jnp.tanh(h @ w), None))
        return (lax.scan(step, h, length=steps)[0] ** 2).mean()

    return loss, weights(256, 256), weights(512, 256) * 22


def resnet50(batch: int = 16, size: int = 128) -> Case:
    def conv(x: Any, w: Any, stride: int = 1) -> Any:
        y = lax.conv_general_dilated(
            x, w, (stride,) * 2, "SAME", None, None, ("NHWC", "HWIO", "NHWC")
        )
        return jax.nn.standardize(y, (0, 1, 2))

    def block(stride: int, x: Any, p: Any) -> Any:
        y = conv(jax.nn.relu(conv(jax.nn.relu(conv(x, p[0])), p[1], stride)), p[2])
        return jax.nn.relu(y + (conv(x, p[3], stride) if len(p) > 3 else x))

    blocks, strides, channels = [], [], 64
    for stage, depth in enumerate((3, 4, 6, 3)):
        for position in range(depth):
            n = 64 * 2**stage
            shapes = [(1, 1, channels, n), (3, 3, n, n), (1, 1, n, 4 * n), (1, 1, channels, 4 * n)]
            blocks.append([weights(*shape) for shape in shapes[: 3 if position else 4]])
            strides.append(2 if stage and not position else 1)
            channels = 4 * n

    def loss(wrap: Wrap, params: Any, x: Any) -> Any:
        x = jax.nn.relu(conv(x, params["stem"], 2))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        for stride, p in zip(strides, params["blocks"], strict=True):
            x = wrap(functools.partial(block, stride))(x, p)
        return -jax.nn.log_softmax(x.mean((1, 2)) @ params["head"])[:, 0].mean()

    params = {"stem": weights(7, 7, 3, 64), "blocks": blocks, "head": weights(2048, 1000)}
    return loss, params, weights(batch, size, size, 3)


def transformer(layers: int = 12, batch: int = 8, tokens: int = 256, width: int = 256) -> Case:
    def block(x: Any, p: Any) -> Any:
        q, k, v = jnp.split((jax.nn.standardize(x) @ p[0]).reshape(batch, tokens, 12, -1), 3, 2)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ p[1]
        return x + jax.nn.gelu(jax.nn.standardize(x) @ p[2]) @ p[3]

    def loss(wrap: Wrap, params: Any, x: Any) -> Any:
        for p in params:
            x = wrap(block)(x, p)
        return (x**2).mean()

    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    return (
        loss,
        [[weights(*s) for s in shapes] for _ in range(layers)],
        weights(batch, tokens, width),
    )


CASES: dict[str, Callable[[], Case]] = {
    "mlp64": functools.partial(mlp, 64),
    "mlp256": functools.partial(mlp, 256),
    "scan1000": functools.partial(scanned, 1000),
    "resnet50": resnet50,
    "transformer": transformer,
}


def compiled_gradient(case: Case, way: str) -> Any:
    model, *args = case
    loss = functools.partial(model, jax.checkpoint if way == "by hand" else lambda f: f)
    if way == "jaxgraph":
        loss = jg.transform(loss, passes.rematerialize())
    return jax.jit(jax.grad(loss)).lower(*args).compile()


def print_resident_growth(name: str, way: str) -> None:
    """How far one call raises this process's resident memory, less its results. Linux only."""
    case = jax.block_until_ready(CASES[name]())
    before, peak = resident.around(functools.partial(compiled_gradient(case, way), *case[1:]))
    print(peak - before - sum(x.nbytes for x in jax.tree.leaves(case[1])))


def memory(name: str) -> None:
    def growth(way: str) -> int:
        command = [sys.executable, "-m", "benchmarks.recomputation", "--child", name, way]
        return int(subprocess.run(command, capture_output=True, check=True).stdout)

    peaks = {way: growth(way) for way in WAYS}
    shares = (f"{w} {n / MIB:.0f} MiB ({n / peaks['plain']:.2f})" for w, n in peaks.items())
    print(f"{name}, peak RSS: {', '.join(shares)}", flush=True)


def speed(name: str) -> None:
    case = CASES[name]()
    gradients = {way: compiled_gradient(case, way) for way in WAYS}
    error = jg.verify(gradients["plain"], gradients["jaxgraph"], *case[1:], rtol=1.0)
    calls = {way: functools.partial(run, *case[1:]) for way, run in gradients.items()}
    seconds = median_seconds(calls, rounds=5, warmup=0)
    temporary = {w: run.memory_analysis().temp_size_in_bytes for w, run in gradients.items()}
    print(f"{name}: the gradients differ by {error:.0e}")
    for way in WAYS:
        print(
            f"  {way:9} {temporary[way] / MIB:6.0f} MiB ({temporary[way] / temporary['plain']:.2f})"
            f" {seconds[way] * 1e3:7.0f} ms ({seconds[way] / seconds['plain']:.2f})",
            flush=True,
        )


def planning() -> None:
    model, *args = mlp(1000, batch=64, width=32)
    loss = jg.transform(functools.partial(model, lambda f: f), passes.rematerialize())
    start = time.perf_counter()
    loss.graph(*args)
    planned = time.perf_counter() - start
    lowered = jax.jit(jax.grad(loss)).lower(*args)
    start = time.perf_counter()
    lowered.compile()
    compiled = time.perf_counter() - start
    print(f"1,000 layers: tracing and planning {planned:.2f} s, compiling {compiled:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["speed", "memory", "planning"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return print_resident_growth(*arguments.child)
    print(f"JAX {jax.__version__}; ratios are to plain jax.grad")
    for name in arguments.models:
        for part in (speed, memory):
            if part.__name__ in arguments.parts:
                part(name)
    if "planning" in arguments.parts:
        planning()


if __name__ == "__main__":
    main()
