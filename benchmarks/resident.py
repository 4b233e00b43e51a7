"""This process's resident memory. Linux only."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


def peak_bytes() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def around(call: Callable[[], Any]) -> tuple[int, int]:
    """The resident bytes before one call, and their peak during it."""
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse what compiling has freed
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_bytes()
    jax.block_until_ready(call())
    return before, peak_bytes()
