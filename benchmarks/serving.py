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
from typing import Any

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


def on_engine(name: str, precision: str) -> tuple[Any, ...]:
    """The optimized function, the model, its weights and the arguments of one call."""
    model, params, data, (args, *_) = CASES[name]()
    calibration = data if precision == "int8" else None
    frozen = functools.partial(model, params)
    fast = jg.optimize_for(frozen, "openvino", precision=precision, calibration=calibration)
    return fast, model, params, args


def lengths(precision: str, count: str) -> None:
    warnings.filterwarnings("ignore", "This function has been planned")
    fast = jax.jit(on_engine("minilm", precision)[0])
    for number, length in enumerate(np.random.default_rng(0).permutation(int(count)) + 8, 1):
        ones = np.ones((1, length), np.int32)
        fast(ones, ones).block_until_ready()
        if number in (1, 2, 10, int(count)) or number % 50 == 0:
            threads, resident = footprint()
            label = f"MiniLM {precision} after {number:3} lengths"
            print(f"  {label}: {threads} threads, {resident} MiB", flush=True)


def any_size(precision: str) -> None:
    """What it costs that one model serves all sizes."""
    fast, model, params, args = on_engine("minilm", precision)
    fast, plain = jax.jit(fast), functools.partial(jax.jit(model), params, *args)
    for label in ("one size", "any size"):
        seconds = median_seconds({"plain": plain, "fast": functools.partial(fast, *args)})
        print(f"  MiniLM {precision}, {label}: {seconds['plain'] / seconds['fast']:.2f}x")
        fast(*minilm.tokenize(minilm.SENTENCES[:2], 40))


def first_call(name: str, precision: str, folder: str) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    fast, _, _, args = on_engine(name, precision)
    start = time.perf_counter()
    jax.jit(fast)(*args).block_until_ready()
    print(time.perf_counter() - start)


def in_new_process(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "benchmarks.serving", "--child", *arguments]


def restart(name: str, precision: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = in_new_process("first_call", name, precision, folder)
        first, second = (float(subprocess.check_output(command)) for _ in range(2))
    print(
        f"  {name} {precision}: first call {first:.2f} s, then {second:.2f} s: {second / first:.2f}"
    )


def main() -> None:
    parts, precisions = ["restart", "any-size", "lengths"], ["f32", "bf16", "int8"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--lengths", type=int, choices=range(1, 505), default=300, metavar="N")
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=["f32", "int8"])
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        name, *rest = arguments.child
        return lengths(*rest) if name == "lengths" else first_call(*rest)
    print(f"JAX {jax.__version__}", flush=True)
    for precision in arguments.precisions:
        if "lengths" in arguments.parts:
            subprocess.check_call(in_new_process("lengths", precision, str(arguments.lengths)))
        for name in CASES if "restart" in arguments.parts else ():
            restart(name, precision)
        if "any-size" in arguments.parts:
            any_size(precision)


if __name__ == "__main__":
    main()
