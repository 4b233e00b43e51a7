"""The attention backend beside jax.jit on one layer from each library: speed and peak RSS."""

import argparse
import functools
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxgraph as jg
from jaxgraph import partition
from jaxgraph._timing import median_seconds

from . import resident
from .backend_models import noise
from .backends import error

HEADS, DEPTH = 4, 64
WIDTH = HEADS * DEPTH
TASKS = ("forward", "gradient")
Layer = tuple[Callable[[Any, jax.Array], jax.Array], Any]


def by_hand(x: jax.Array) -> Layer:
    """Unmasked and already heads-first, which is XLA's best case."""

    def layer(weights: jax.Array, x: jax.Array) -> jax.Array:
        q, k, v = jnp.einsum("btc,nhcd->nbhtd", x, weights)
        return jax.nn.softmax(q @ k.mT / DEPTH**0.5) @ v

    return layer, noise(3, HEADS, WIDTH, DEPTH) / WIDTH**0.5


def jax_nn(x: jax.Array) -> Layer:
    """Causal, with two query heads for each key head."""

    def layer(weights: jax.Array, x: jax.Array) -> jax.Array:
        q, k, v = jnp.split(jnp.einsum("btc,hcd->bthd", x, weights), [HEADS, HEADS * 3 // 2], 2)
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    return layer, noise(2 * HEADS, WIDTH, DEPTH) / WIDTH**0.5


def flax(x: jax.Array) -> Layer:
    """Causal."""
    from flax import linen

    module = linen.MultiHeadDotProductAttention(HEADS)

    def layer(params: Any, x: jax.Array) -> jax.Array:
        return module.apply(params, x, mask=linen.make_causal_mask(x[..., 0]))

    return layer, module.init(jax.random.key(0), x[:1, :2])


def flax_dropout(x: jax.Array) -> Layer:
    """Causal, with other weights dropped in each head."""
    from flax import linen

    module = linen.MultiHeadDotProductAttention(
        HEADS, dropout_rate=0.1, broadcast_dropout=False, deterministic=False
    )

    def layer(params: Any, x: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(0), x[0, 0, 0] > 0)  # not known when compiling
        return module.apply(params, x, mask=linen.make_causal_mask(x[..., 0]), rngs=key)

    return layer, module.init(jax.random.key(0), x[:1, :2])


def equinox(x: jax.Array) -> Layer:
    """Unmasked."""
    import equinox as eqx

    module = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=jax.random.key(0))
    params, static = eqx.partition(module, eqx.is_array)
    return jax.vmap(lambda params, x: eqx.combine(params, static)(x, x, x), (None, 0)), params


def haiku(x: jax.Array) -> Layer:
    """With a padding mask that depends on the input."""
    import haiku as hk

    @hk.without_apply_rng
    @hk.transform
    def module(x: jax.Array) -> jax.Array:
        attend = hk.MultiHeadAttention(HEADS, DEPTH, w_init=hk.initializers.VarianceScaling())
        return attend(x, x, x, mask=x[:, None, None, :, 0] < 1)

    return module.apply, module.init(jax.random.key(0), x[:1, :2])


def keras(x: jax.Array) -> Layer:
    """Causal."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    module = keras.layers.MultiHeadAttention(HEADS, DEPTH)
    module.build(x.shape, x.shape)

    def layer(params: Any, x: jax.Array) -> jax.Array:
        return module.stateless_call(params, [], x, x, use_causal_mask=True)[0]

    return layer, [variable.value for variable in module.trainable_variables]


LAYERS = {
    make.__name__: make for make in (by_hand, jax_nn, flax, flax_dropout, equinox, haiku, keras)
}


def prepare(name: str, task: str, batch: int, tokens: int, backend: str) -> Callable[[], Any]:
    x = noise(batch, tokens, WIDTH)
    layer, params = LAYERS[name](x)
    if backend != "jit":
        layer = jg.optimize_for(layer, backend.split("+"))
    if task == "forward":
        return functools.partial(jax.jit(layer), params, x)
    step = jax.value_and_grad(lambda *args: jnp.mean(layer(*args) ** 2), (0, 1))
    return functools.partial(jax.jit(step), params, x)


def print_peak(run: Callable[[], Any]) -> None:
    """How far one call raises this process's resident memory, and to what, in MiB. Linux only."""
    compiled = run.func.lower(*run.args).compile()
    before, peak = resident.around(functools.partial(compiled, *run.args))
    print((peak - before) >> 20, peak >> 20)


def memory(*case: Any) -> list[int]:
    command = [sys.executable, "-m", "benchmarks.attention", "--child", *map(str, case)]
    return list(map(int, subprocess.check_output(command, text=True).split()))


def print_planning(depth: int = 1000) -> None:
    """The processor time to trace a stack of layers, and then to plan it."""
    layers = {
        "unmasked": (lambda x: jax.nn.softmax(x @ x.mT / DEPTH**0.5) @ x, (DEPTH,)),
        "causal": (lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True), (HEADS, DEPTH)),
    }
    plan = partition.split("attention")
    for (name, (layer, shape)), tokens in itertools.product(layers.items(), (64, 4096)):

        def stack(x: jax.Array, layer: Callable[[jax.Array], jax.Array] = layer) -> jax.Array:
            for _ in range(depth):
                x += layer(x)
            return x

        start = time.process_time()
        graph = jg.trace(stack, jax.ShapeDtypeStruct((1, tokens, *shape), jnp.float32))
        traced = time.process_time()
        regions = len(plan(graph).regions)
        seconds = f"trace {traced - start:.1f} s, plan {time.process_time() - traced:.1f} s"
        print(f"{name:9}{tokens:5} tokens, {regions} regions: {seconds}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("speed", "memory", "planning"), default="speed")
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--sizes", nargs="+", default=["1x4096"], help="each as BATCHxTOKENS")
    parser.add_argument("--backend", default="attention", help="join several with +")
    parser.add_argument("--seconds", type=float, default=2.0, help="to spend timing each task")
    parser.add_argument("--child", nargs=5, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        name, task, batch, tokens, backend = arguments.child
        return print_peak(prepare(name, task, int(batch), int(tokens), backend))
    print(f"JAX {jax.__version__}")
    if arguments.part == "planning":
        return print_planning()
    backends = ("jit", arguments.backend)
    for size, name, task in itertools.product(arguments.sizes, arguments.layers, arguments.tasks):
        case = (name, task, *map(int, size.split("x")))
        if arguments.part == "memory":
            (plain, plain_peak), (fast, fast_peak) = (memory(*case, b) for b in backends)
            result = f"{plain:5} -> {fast:4} MiB in a call, 1/{plain / max(fast, 1):.1f}"
            result += f"  (the process: {plain_peak} -> {fast_peak} MiB)"
        else:
            runs = {backend: prepare(*case, backend) for backend in backends}
            gap = error(*(run() for run in runs.values()))
            once = sum(median_seconds(runs, rounds=1, warmup=0).values())
            rounds = max(int(arguments.seconds / once), 3)
            plain, fast = median_seconds(runs, rounds=rounds, warmup=0).values()
            result = (
                f"{plain * 1e3:7.1f} ->{fast * 1e3:7.1f} ms{plain / fast:6.2f}x  error {gap:.0e}"
            )
        print(f"{size:8}{name:9}{task:9}{result}", flush=True)


if __name__ == "__main__":
    main()
