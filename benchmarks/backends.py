"""The channels_last, bfloat16 and auto backends beside jax.jit: speed, error and peak RSS."""

import argparse
import functools
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgraph as jg
from jaxgraph._timing import median_seconds

from . import resident
from .backend_models import CASES, Case, noise
from .chart import record

PLAIN = "jax.jit"
CHANNELS_FIRST = ("equinox", "haiku", "keras", "resnet50_nchw")
# Inference with the weights closed over or passed in, and a step's loss and gradient.
TASKS = ("frozen", "arguments", "training")
PARTS = ("all", "channels_last", "bfloat16", "auto", "memory")
HEADLINES = {
    ("channels_last", "equinox", "frozen"),
    ("channels_last", "resnet50_nchw", "frozen"),
    ("bfloat16", "minilm", "frozen"),
    ("bfloat16", "minilm", "training"),
}


def prepare(case: Case, task: str, backend: str) -> Callable[[], Any]:
    model, params, inputs = case

    def optimized(fn: Callable[..., Any]) -> Callable[..., Any]:
        return fn if backend == PLAIN else jg.optimize_for(fn, backend.split("+"))

    if task == "frozen":
        return functools.partial(jax.jit(optimized(functools.partial(model, params))), *inputs)
    forward = optimized(model)
    if task == "arguments":
        return functools.partial(jax.jit(lambda *args: forward(*args)), params, *inputs)

    def step(params: Any, target: jax.Array, *inputs: Any) -> Any:
        return jax.value_and_grad(lambda p: jnp.mean((forward(p, *inputs) - target) ** 2))(params)

    target = noise(*jax.eval_shape(model, params, *inputs).shape)
    return functools.partial(jax.jit(step), params, target, *inputs)


def error(expected: Any, actual: Any) -> float:
    """The largest gap over the largest value; for a gradient, the ratio of their norms."""
    if isinstance(expected, jax.Array):
        return float(np.abs(np.subtract(actual, expected)).max() / np.abs(expected).max())
    a, b = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(g)]) for _, g in (expected, actual)
    )
    return float(np.linalg.norm(b - a) / np.linalg.norm(a))


def backends_for(part: str, model: str, task: str) -> list[str]:
    layout = ["channels_last"] if model in CHANNELS_FIRST else []
    singles = layout or (["attention"] if model != "resnet50" else [])
    auto = [*singles, *(["openvino"] if task != "training" else []), "auto"]
    chosen = {"channels_last": layout, "bfloat16": ["bfloat16"], "auto": auto}
    return chosen.get(part, ["bfloat16", *auto])


def speed(case: Case, task: str, backends: list[str], seconds: float) -> dict[str, float]:
    runs = {backend: prepare(case, task, backend) for backend in (PLAIN, *backends)}
    expected, errors, startup = runs[PLAIN](), {}, {}
    for backend in backends:
        start = time.perf_counter()
        errors[backend] = error(expected, runs[backend]())
        startup[backend] = time.perf_counter() - start
    once = sum(median_seconds(runs, rounds=1, warmup=0).values())
    times = median_seconds(runs, rounds=max(int(seconds / once), 5), warmup=0)
    print(f"  {task:10}{PLAIN:15}{times[PLAIN] * 1e3:8.1f} ms")
    best = min(time for name, time in times.items() if name not in ("auto", "bfloat16"))
    for backend in backends:
        print(
            f"  {'':10}{backend:15}{times[backend] * 1e3:8.1f} ms"
            f"{times[PLAIN] / times[backend]:6.2f}x  error {errors[backend]:.1e}"
            f"  first call {startup[backend]:.1f} s"
            + (f"  {best / times[backend]:.2f}x the best single" if backend == "auto" else ""),
            flush=True,
        )
    return {backend: times[PLAIN] / times[backend] for backend in backends}


def print_peaks(model: str, task: str, backend: str) -> None:
    """This process's peak RSS in MiB up to its first result, and then in one call. Linux only."""
    run = prepare(CASES[model](), task, backend)
    jax.block_until_ready(run())
    startup = resident.peak_bytes()
    _, peak = resident.around(run)
    print(f"{peak >> 20:6} MiB in a call, {startup >> 20:6} MiB while starting")


def memory(model: str, task: str, backends: list[str]) -> None:
    for backend in (PLAIN, *backends):
        command = [sys.executable, "-m", "benchmarks.backends", "--child", model, task, backend]
        peaks = subprocess.run(command, capture_output=True, check=True, text=True).stdout
        print(f"  {task:10}{backend:15}{peaks}", end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS, default="all")
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--backends", nargs="+", help="in place of the part's own; join with +")
    parser.add_argument("--seconds", type=float, default=3.0, help="to spend timing each task")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return print_peaks(*arguments.child)
    print(f"JAX {jax.__version__}")
    for model in arguments.models:
        if arguments.part == "channels_last" and model not in CHANNELS_FIRST:
            continue
        print(model)
        case = None if arguments.part == "memory" else CASES[model]()
        for task in arguments.tasks:
            backends = arguments.backends or backends_for(arguments.part, model, task)
            if not case:
                memory(model, task, backends)
                continue
            for backend, speedup in speed(case, task, backends, arguments.seconds).items():
                if (backend, model, task) in HEADLINES:
                    record(f"{backend}: {model}, {task}", speedup)


if __name__ == "__main__":
    main()
