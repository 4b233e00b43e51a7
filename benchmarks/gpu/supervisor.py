"""Runs each part in processes of its own, one at a time, and stops them at a deadline.

JAX and torch each keep the memory that they have taken, and one CUDA error spoils every later call
of its process. So this one never touches the card, and a row that fails ends only its worker.
"""

import contextlib
import dataclasses
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).parents[2]


@dataclasses.dataclass(frozen=True)
class Part:
    name: str
    module: str  # defines `rows(setting)`
    share: float
    peer: str | None = None  # the library that runs these rows, if it is not JAX


@dataclasses.dataclass(frozen=True)
class Journal:
    """The rows of a part that have reached each stage, on disk so as to outlive their worker."""

    file: Path

    def add(self, stage: str, row: str) -> None:
        with self.file.open("a", encoding="utf-8") as file:
            print(stage, row, file=file)

    def rows(self, stage: str) -> list[str]:
        lines = self.file.read_text(encoding="utf-8").splitlines() if self.file.exists() else []
        entries = (line.split(" ", 1) for line in lines)
        return list(dict.fromkeys(row for reached, row in entries if reached == stage))

    def between(self, stage: str, later: str) -> list[str]:
        return [row for row in self.rows(stage) if row not in self.rows(later)]


def print_row(label: str, text: str) -> None:
    print(f"{label:66} {text}", flush=True)


def supervise(parts: Sequence[Part], flags: Sequence[str], deadline: float) -> list[str]:
    """Returns the rows that failed or ran out of time. `deadline` is by `time.monotonic`."""
    absent = {part.peer for part in parts if part.peer and not importlib.util.find_spec(part.peer)}
    for peer in sorted(absent):
        print(f"{peer} is not installed, so its rows are skipped.", flush=True)
    parts, failed = [part for part in parts if part.peer not in absent], []
    with tempfile.TemporaryDirectory(prefix="jaxgraph-gpu-") as folder:
        for index, part in enumerate(parts):
            print(flush=True)
            now, share = time.monotonic(), part.share / sum(p.share for p in parts[index:])
            failed += _run_part(part, flags, Path(folder), now + share * (deadline - now))
    return failed


def _run_part(part: Part, flags: Sequence[str], folder: Path, deadline: float) -> list[str]:
    journal = Journal(folder / f"{part.module}.journal")
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu.worker",
        part.module,
        str(journal.file),
        *flags,
    ]
    # A later worker finds there what an earlier one has compiled.
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
    if part.peer:
        environment["JAX_PLATFORMS"] = "cpu"  # JAX only makes the peer's inputs.

    status = _run(
        [*command, "--head-start", str(deadline - time.monotonic())], environment, deadline
    )
    while status:
        for row in journal.between("started", "ended"):
            print_row(row, f"FAILED: its process ended with status {status}")
            journal.add("ended", row)
        before = journal.rows("started")
        if not journal.between("listed", "started"):
            break
        status = _run(command, environment, deadline)
        if journal.rows("started") == before:
            break

    reason = "out of time" if status is None else f"its process ended with status {status}"
    if status != 0 and not journal.rows("listed"):
        journal.add("listed", part.module)
    for row in journal.between("listed", "ended"):
        print_row(row, f"FAILED: {reason}")
    return journal.between("listed", "passed")


def _run(command: list[str], environment: dict[str, str], deadline: float) -> int | None:
    """The exit status, or None at the deadline."""
    if time.monotonic() >= deadline:
        return None
    worker = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
    try:
        return worker.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return None
    finally:
        # The whole group, since torch compiles in processes of its own.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()
