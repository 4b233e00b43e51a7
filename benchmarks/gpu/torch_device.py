"""Waiting for torch's card, and reading its memory."""

from collections.abc import Callable

import torch

from .rows import Setting, Unavailable


def device_for(setting: Setting) -> str:
    if setting.platform != "gpu":
        return "cpu"
    if not torch.cuda.is_available():
        raise Unavailable(f"torch {torch.__version__} cannot use the card")
    return "cuda"


def wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def temporary_bytes(device: str, run: Callable[[], object]) -> int | None:
    """How far one more `run` rises above what stays allocated between runs."""
    if device != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
