"""Compiles, checks, times and prints the rows of one part that have not yet been started."""

import argparse
import concurrent.futures
import contextlib
import gc
import hashlib
import importlib
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxgraph._timing import median_seconds

from .. import absent_gpu
from .rows import MIB, Program, Row, Setting, Unavailable, WrongValues, check
from .supervisor import Journal, print_row


def lower(program: Program) -> Callable[[], Any]:
    """Traces now, and returns what compiles."""
    return jax.jit(program.fn, donate_argnums=program.donated).lower(*program.shapes).compile


def compile_together(rows: list[Row], seconds: float) -> dict[str, Any]:
    """Compiling takes most of the time, so it runs in threads. It ends before any timing."""
    deadline = time.monotonic() + seconds
    pool, futures = concurrent.futures.ThreadPoolExecutor(os.cpu_count()), {}
    for row in rows:
        with contextlib.suppress(Exception):  # It is raised again in the row's own turn.
            if row.program:
                futures[row.label] = pool.submit(lower(row.program()))
    if concurrent.futures.wait(futures.values(), deadline - time.monotonic()).not_done:
        os._exit(1)  # Threads cannot be stopped. The next worker takes the rows one at a time.
    return {label: future.result() for label, future in futures.items() if not future.exception()}


def first_of(folder: Path, key: str, candidate: Any) -> Any:
    """What was first offered under this key, by any worker."""
    file = folder / hashlib.sha256(key.encode()).hexdigest()
    if not file.exists():
        file.with_suffix(".new").write_bytes(pickle.dumps(candidate))
        file.with_suffix(".new").rename(file)
    return pickle.loads(file.read_bytes())


def check_kernels(row: Row, compiled: Any) -> None:
    if row.needs_cudnn and not all(absent_gpu.kernels(compiled)):
        raise WrongValues("it does not call cuDNN's attention both ways; see its report")


def measure(row: Row, compiled: Any, folder: Path, rounds: int) -> str:
    if row.program and compiled is None:
        compiled = lower(row.program())()
    check_kernels(row, compiled)
    trial = row.start(compiled)
    source, expected = "NumPy", trial.expected
    if expected is None:
        check(trial.values, trial.values, 0)  # NaN and infinity are no reference.
        source, expected = first_of(folder, f"{row.group} {row.kind}", (row.name, trial.values))
    error = check(trial.values, expected, row.tolerance)

    timed = median_seconds({row.name: trial.run}, rounds=rounds, warmup=trial.warmup)
    seconds = timed[row.name] / trial.repeats
    rival, its_seconds = first_of(folder, f"speed of {row.group}", (row.name, seconds))
    size = absent_gpu.temporary_bytes(compiled) if compiled else trial.temporary_bytes()
    cells = (
        f"{seconds * 1e3:9.3f} ms",
        "" if size is None else f"{size / MIB:,.0f} MiB",
        f"{its_seconds / seconds:.2f}x {rival}",
        "the reference" if source == row.name else f"error {error:.1g} against {source}",
    )
    return "{} {:>11}  {:20} {}".format(*cells)


def compile_for_h100(row: Row) -> str:
    program = row.program()
    shapes = absent_gpu.on(absent_gpu.mesh(), program.shapes)
    compiled = absent_gpu.compiled(program.fn, *shapes, donate_argnums=program.donated)
    check_kernels(row, compiled)
    size, fusions = absent_gpu.temporary_bytes(compiled), compiled.as_text().count(" fusion(")
    return f"{size / MIB:8,.0f} MiB {fusions:5} fusions"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module")
    parser.add_argument("journal", type=lambda path: Journal(Path(path)))
    parser.add_argument("--platform", required=True)
    parser.add_argument("--size", required=True)
    parser.add_argument("--compile-only", action="store_true")
    parser.add_argument("--head-start", type=float, help="compile all rows first; the part's time")
    options = parser.parse_args()
    journal, setting = options.journal, Setting(options.platform, options.size == "full")
    try:
        rows = list(importlib.import_module(options.module).rows(setting))
    except Unavailable as reason:
        print(f"{reason}, so its rows are skipped.", flush=True)
        return
    for row in rows:
        journal.add("listed", row.label)
    rows = [row for row in rows if row.label not in journal.rows("started")]
    is_early = options.head_start and not options.compile_only
    compiled = compile_together(rows, 0.7 * options.head_start) if is_early else {}

    for row in rows:
        journal.add("started", row.label)
        is_spoilt = False
        try:
            if options.compile_only:
                text = compile_for_h100(row)
            else:
                rounds = 9 if setting.is_full else 1
                text = measure(row, compiled.pop(row.label, None), journal.file.parent, rounds)
            journal.add("passed", row.label)
        except WrongValues as error:
            text = f"FAILED: {error}"
        except Exception as error:
            traceback.print_exc()
            text, is_spoilt = f"FAILED: {error!r:.200}", True
        print_row(row.label, text)
        journal.add("ended", row.label)
        if is_spoilt:
            sys.exit(1)
        gc.collect()  # The next row needs this one's memory.


if __name__ == "__main__":
    main()
