"""What a server sees of "openvino": threads and memory over many lengths, and a restart."""

import argparse
import functools
import gc
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import numpy as np

import jaxgraph as jg
from examples.pretrained import minilm
from jaxgraph._timing import median_seconds

from .int8 import CASES


def footprint() -> tuple[int, int]:
    """Threads, and resident MiB. Linux only."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return len(os.listdir("/proc/self/task")), pages * os.sysconf("SC_PAGE_SIZE") >> 20


def lengths(count: int) -> None:
    warnings.filterwarnings("ignore", "This function has been planned")
    fast = jax.jit(
        jg.optimize_for(functools.partial(minilm.minilm, minilm.load_params()), "openvino")
    )
    for number, length in enumerate(np.random.default_rng(0).permutation(count) + 8, 1):
        ones = np.ones((1, length), np.int32)
        fast(ones, ones).block_until_ready()
        if number in (1, 2, 10, count) or number % 50 == 0:
            threads, resident = footprint()
            print(
                f"  MiniLM after {number:3} lengths: {threads} threads, {resident} MiB", flush=True
            )


def any_size(precision: str) -> None:
    """What it costs that one model serves all sizes."""
    model, params, data, (args, *_) = CASES["minilm"]()
    calibration = data if precision == "int8" else None
    frozen = functools.partial(model, params)
    fast = jax.jit(
        jg.optimize_for(frozen, "openvino", precision=precision, calibration=calibration)
    )
    plain = functools.partial(jax.jit(model), params, *args)
    for label in ("one size", "any size"):
        seconds = median_seconds({"plain": plain, "fast": functools.partial(fast, *args)})
        print(f"  MiniLM {precision}, {label}: {seconds['plain'] / seconds['fast']:.2f}x")
        fast(*minilm.tokenize(minilm.SENTENCES[:2], 40))


def first_call(name: str, precision: str, folder: str) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    model, params, data, (args, *_) = CASES[name]()
    calibration = data if precision == "int8" else None
    fast = jg.optimize_for(
        functools.partial(model, params), "openvino", precision=precision, calibration=calibration
    )
    start = time.perf_counter()
    jax.jit(fast)(*args).block_until_ready()
    print(time.perf_counter() - start)


def restart(name: str, precision: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.serving", "--child", name, precision, folder]
        first, second = (float(subprocess.check_output(command)) for _ in range(2))
    print(
        f"  {name} {precision}: first call {first:.2f} s, then {second:.2f} s: {second / first:.2f}"
    )


def main() -> None:
    parts = ["restart", "any-size", "lengths"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--lengths", type=int, choices=range(1, 505), default=300, metavar="N")
    parser.add_argument("--precisions", nargs="+", choices=["f32", "int8"], default=["f32", "int8"])
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return first_call(*arguments.child)
    print(f"JAX {jax.__version__}")
    if "lengths" in arguments.parts:
        lengths(arguments.lengths)
    for precision in arguments.precisions:
        for name in CASES if "restart" in arguments.parts else ():
            restart(name, precision)
        if "any-size" in arguments.parts:
            any_size(precision)


if __name__ == "__main__":
    main()
