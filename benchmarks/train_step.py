"""`jg.optimize` beside plain JAX and beside steps that are tuned by hand: speed and memory."""

import argparse
import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxgraph as jg
from jaxgraph._jax.tracing import default_platform
from jaxgraph._timing import median_seconds

from . import absent_gpu, decoder
from .chart import record

PLAIN, OURS = "plain", "jg.optimize"
PAIRS, FEATURES = 8192, 128
HEADLINES = {"flax": "causal", "equinox": "unmasked"}


def race(
    title: str,
    rivals: Mapping[str, Callable[..., Any]],
    args: Sequence[Any],
    rounds: int,
    is_step: bool = False,
) -> float:
    """Checks each rival against the first, prints a row for each, and returns our speed-up."""
    runs, sizes, first = {}, {}, None
    for name, fn in rivals.items():
        program = jax.jit(fn, donate_argnums=[0] * is_step).lower(*args).compile()
        runs[name] = _stepper(program, *args) if is_step else functools.partial(program, *args)
        sizes[name] = absent_gpu.temporary_bytes(program)
        found = jax.device_get(runs[name]())
        first = found if first is None else first
        _check(first, found)
    seconds = median_seconds(runs, rounds=rounds, warmup=1)
    for name in rivals:
        speed, memory = seconds[PLAIN] / seconds[name], sizes[name] / max(sizes[PLAIN], 1)
        timing = f"{seconds[name] * 1e3:9.1f} ms {speed:5.2f}x"
        print(f"{title:28}{name:12}{timing} {sizes[name] >> 20:8,} MiB {memory:6.3f}", flush=True)
    return seconds[PLAIN] / seconds[OURS]


def _stepper(program: Any, state: Any, batch: Any) -> Callable[[], Any]:
    """Each call takes a step, and returns the loss and the mean gradients that Adam keeps."""
    held = [jax.tree.map(jnp.copy, state)]

    def step() -> Any:
        held[0], loss = program(held[0], batch)
        return loss, optax.tree.get(getattr(held[0], "opt_state", None) or held[0][1], "mu")

    return step


def _check(expected: Any, found: Any) -> None:
    """A gradient that is zero but for rounding, as a key's bias has, is held to the largest."""
    largest = max(float(abs(x).max()) for x in jax.tree.leaves(expected[-1]) if x.size)
    jg.verify(lambda: expected, lambda: found, rtol=1e-3, atol=1e-5 * largest)


def both(fn: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {PLAIN: fn, OURS: jg.optimize(fn)}


def decoders(rounds: int) -> None:
    model, key = decoder.SMALL, jax.random.key(0)
    rivals = both(decoder.plain(model)) | {"tuned": decoder.tuned(model, default_platform())}
    gain = race("SMALL", rivals, decoder.init(model, key), rounds, is_step=True)
    record("optimize: decoder, train step", gain)
    step, start = decoder.scanned_flax(model)
    race("SMALL, Flax under scan", both(step), jax.jit(start)(key), rounds, is_step=True)


def contrastive(a: Array, b: Array) -> Array:
    logits, pairs = a @ b.T / FEATURES**0.5, jnp.arange(len(a))
    each_way = (
        optax.softmax_cross_entropy_with_integer_labels(x, pairs) for x in (logits, logits.T)
    )
    return sum(x.mean() for x in each_way)


def kernel_and_neighbours(a: Array, b: Array) -> Array:
    distances = ((a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T) / FEATURES
    return jnp.exp(-distances).mean() + distances.min(1).mean()


def pairs(rounds: int) -> None:
    args = jax.random.normal(jax.random.key(0), (2, PAIRS, FEATURES))
    for loss in (contrastive, kernel_and_neighbours):
        race(loss.__name__, both(jax.value_and_grad(loss, (0, 1))), list(args), rounds)


def _tasks(model: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    gradient = jax.value_and_grad(lambda *args: jnp.mean(model(*args) ** 2))
    return {"forward": lambda *args: [model(*args)], "gradient": gradient}


def layers(rounds: int) -> None:
    from . import attention  # Only these parts need the libraries and the pretrained models.

    x = jax.random.normal(jax.random.key(0), (1, 4096, attention.WIDTH))
    for name, make in attention.LAYERS.items():
        layer, params = make(x)
        for task, fn in _tasks(layer).items():
            gain = race(f"{name}, {task}", both(fn), (params, x), rounds)
            if name in HEADLINES:
                record(f"attention: {HEADLINES[name]}, {task}", gain)


def models(rounds: int) -> None:
    from .backend_models import CASES

    for name, make in CASES.items():
        model, params, inputs = make()
        for task, fn in _tasks(model).items():
            if jg.optimize(fn).graph(params, *inputs).regions:
                race(f"{name}, {task}", both(fn), (params, *inputs), rounds)
            else:
                print(f"{f'{name}, {task}':28}is left as it is", flush=True)


def h100(_: int) -> None:
    """Compiled, and not run."""
    for name, cards in (("GPT2", 1), ("BILLION", 1), ("GPT2", 8)):
        model, mesh = getattr(decoder, name), absent_gpu.mesh(cards)
        model = dataclasses.replace(model, batch=model.batch * cards)
        state, tokens = decoder.shapes(model)
        args = absent_gpu.on(mesh, state), absent_gpu.on(mesh, tokens, "data")
        ours = jg.optimize(decoder.plain(model), platform="gpu")
        rivals = {"tuned": decoder.tuned(model, "gpu"), PLAIN: decoder.plain(model), OURS: ours}
        for rival, step in rivals.items():
            start = time.perf_counter()
            program = absent_gpu.compiled(step, *args, donate_argnums=0)
            figures = (
                f"{time.perf_counter() - start:6.1f} s to compile",
                f"{absent_gpu.temporary_bytes(program) >> 20:7,} MiB",
                f"{absent_gpu.all_gathers(program)} all-gathers",
                f"kernels {absent_gpu.kernels(program)}",
            )
            print(f"{f'{name} on {cards}':28}{rival:12}{', '.join(figures)}", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (decoders, pairs, layers, models, h100)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(f"JAX {jax.__version__}: time, speed over plain, temporary memory, its share of plain's")
    for name in arguments.parts:
        if name == "h100" and not absent_gpu.has_compiler():
            print("For the H100, run: .ci/gpu python -m benchmarks.train_step --parts h100")
        else:
            parts[name](arguments.rounds)


if __name__ == "__main__":
    main()
