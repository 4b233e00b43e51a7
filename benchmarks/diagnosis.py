"""How right and how quick `jg.profile` and `jg.find_nan` are on whole models."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgraph as jg
from benchmarks import decoder, resident
from examples import fine_tune
from examples.pretrained import gpt2, resnet
from jaxgraph._timing import median_seconds

BATCH, LENGTH = 2, 256
MODELS = ["distilgpt2", "optimized", "flax", "resnet"]
FAULTS = ["none", "argument", "forward", "backward", "update"]


def resnet50_by_hand() -> tuple[int, int]:
    """The multiply-adds for one image of 224 x 224, and those of the first convolution."""
    total = stem = 112**2 * 7 * 7 * 3 * 64
    side, channels = 56, 64
    for stage, depth in enumerate((3, 4, 6, 3)):
        width = 64 << stage
        for block in range(depth):
            total += side**2 * channels * width
            side //= 2 if stage and not block else 1
            total += side**2 * (9 * width**2 + 4 * width**2 + (not block) * channels * 4 * width)
            channels = 4 * width
    return total + 2048 * 1000, stem


def decoder_by_hand(model: decoder.Model) -> int:
    """The multiply-adds of a forward pass."""
    layer = 4 * model.width**2 + 2 * model.width * model.hidden + 2 * model.length * model.width
    return model.batch * model.length * (model.layers * layer + model.width * model.vocabulary)


def resnet_loss(params: Any, images: jax.Array) -> jax.Array:
    return -jax.nn.log_softmax(resnet.resnet50(params, images))[:, 0].mean()


def count_flops() -> None:
    params = jax.eval_shape(lambda x: x, resnet.load_params())
    images = jax.ShapeDtypeStruct((8, 224, 224, 3), jnp.float32)
    forward, stem = (2 * 8 * count for count in resnet50_by_hand())
    state, tokens = decoder.shapes(decoder.GPT2)
    words = 2 * decoder_by_hand(decoder.GPT2)
    cases: dict[str, tuple[Callable[..., Any], Any, int]] = {
        "ResNet-50": (resnet.resnet50, (params, images), forward),
        # The images need no gradient.
        "ResNet-50 gradient": (jax.grad(resnet_loss), (params, images), 3 * forward - stem),
        "GPT-2": (partial(decoder.loss, decoder.GPT2), (state[0], tokens), words),
        "GPT-2 step": (decoder.plain(decoder.GPT2), (state, tokens), 3 * words),
    }
    print(f"{'GFLOPs':20}{'by hand':>10}{'profile':>10}{'ratio':>8}")
    for name, (fn, args, by_hand) in cases.items():
        counted = sum(row.flops for row in jg.profile(fn, *args).rows)
        print(f"{name:20}{by_hand / 1e9:10,.1f}{counted / 1e9:10,.1f}{counted / by_hand:8.3f}")


def time_static_profile() -> None:
    shapes = decoder.shapes(decoder.BILLION)
    start = time.perf_counter()
    str(jg.profile(jax.jit(decoder.plain(decoder.BILLION), donate_argnums=0), *shapes))
    print(f"The first static profile of BILLION takes {time.perf_counter() - start:.1f} s")


def distilgpt2() -> tuple[Any, Any]:
    params = gpt2.load_params()
    tokens = np.random.default_rng(0).integers(50257, size=(BATCH, LENGTH + 1), dtype=np.int32)
    return (params, fine_tune.TX.init(params)), tokens


def step_seconds(step: Callable[..., Any], state: Any, batch: Any, rounds: int = 5) -> float:
    """Of a step that donates its state."""
    held = [jax.tree.map(jnp.copy, state)]

    def run() -> Any:
        held[0], loss = step(held[0], batch)
        return held[0], loss

    return median_seconds({"step": run}, rounds=rounds, warmup=1)["step"]


def compare_times(names: list[str]) -> None:
    def flax() -> tuple[Any, ...]:
        step, start = decoder.scanned_flax(decoder.Model(4, 256, 4, 1024, 8000, 4, 256))
        return jax.jit(step, donate_argnums=0), *start(jax.random.key(0))

    step = jax.jit(fine_tune.step, donate_argnums=0)
    small = decoder.SMALL
    cases: dict[str, Callable[[], tuple[Any, ...]]] = {
        "distilgpt2": lambda: (step, *distilgpt2()),
        "optimized": lambda: (
            jg.optimize(jax.jit(decoder.plain(small), donate_argnums=0)),
            *decoder.init(small, jax.random.key(0)),
        ),
        "flax": flax,
        "resnet": lambda: (
            jax.jit(lambda p, x: (p, resnet.resnet50(p, x)), donate_argnums=0),
            resnet.load_params(),
            jnp.ones((4, 224, 224, 3)),
        ),
    }
    print(f"{'':12}{'step, s':>9}{'rows, s':>9}{'ratio':>7}{'placed':>8}")
    for name in names:
        fn, state, batch = cases[name]()
        turns = []
        for _ in range(3):
            rows = jg.profile(fn, state, batch).rows
            sums = (sum(x.seconds or 0 for x in rows if x.phase or all_) for all_ in (1, 0))
            turns.append([*sums, step_seconds(fn, state, batch, rounds=3)])
        whole, placed, plain = np.median(turns, 0)
        print(
            f"{name:12}{plain:9.3f}{whole:9.3f}{whole / plain:7.2f}{placed / whole:8.1%}",
            flush=True,
        )


def planted(fault: str) -> tuple[Callable[..., Any], Any, Any]:
    """The step of `examples.fine_tune` with a fault, and its arguments."""
    (params, opt_state), tokens = distilgpt2()
    last = params["layers"][-1]
    if fault == "argument":
        last["down"]["bias"] = last["down"]["bias"].at[5].set(jnp.nan)
    elif fault == "forward":
        # GELU overflows. Its result is finite, and its derivative is not.
        last["up"]["bias"] = last["up"]["bias"].at[5].set(3e38)
    elif fault == "update":
        moments = opt_state[1][0].nu
        moments["words"] = moments["words"].at[7, 7].set(-1.0)
    elif fault == "backward":
        # The norm of the first position's embedding is zero, where it has no derivative.
        params["positions"] = params["positions"].at[0].set(0)

        def loss(params: Any, tokens: Any) -> jax.Array:
            penalty = jnp.linalg.norm(params["positions"], axis=1).mean()
            return penalty - jax.nn.log_softmax(gpt2.gpt2(params, tokens[:, :-1]))[..., 0].mean()

        return jax.jit(decoder.step_of(loss), donate_argnums=0), (params, opt_state), tokens
    return jax.jit(fine_tune.step, donate_argnums=0), (params, opt_state), tokens


def cost(call: Callable[[], Any], state: Any) -> tuple[float, int]:
    """Its seconds, and the bytes of the state and of all that it adds to the process."""
    held, start = sum(x.nbytes for x in jax.tree.leaves(state)), time.perf_counter()
    before, peak = resident.around(call)
    return time.perf_counter() - start, held + peak - before


def hunt(fault: str) -> None:
    step, state, tokens = planted(fault)
    search = partial(jg.find_nan, step, state, tokens)
    start = time.perf_counter()
    found = search()  # compiles
    first = time.perf_counter() - start
    seconds, memory = cost(search, state)
    plain = step_seconds(step, state, tokens, rounds=3)
    reserved = step.lower(state, tokens).compile().memory_analysis()
    needed = reserved.argument_size_in_bytes + reserved.temp_size_in_bytes
    print(
        f"{fault:10}{plain:8.2f}{seconds:8.2f}{seconds / plain:7.1f}{needed >> 20:10,}"
        f"{memory >> 20:10,}{memory / needed:7.2f}{first:10.0f}  "
        f"{found and (found.argument or found.node)}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("counts", "times", "nans"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    arguments = parser.parse_args()
    print(f"JAX {jax.__version__}")
    if arguments.part in (None, "counts"):
        time_static_profile()
        count_flops()
    if arguments.part in (None, "times"):
        compare_times(arguments.models)
    if arguments.part in (None, "nans"):
        print("fault      step, s  search  ratio step, MiB    search  ratio  first, s  found")
        for fault in arguments.faults:
            hunt(fault)


if __name__ == "__main__":
    main()
