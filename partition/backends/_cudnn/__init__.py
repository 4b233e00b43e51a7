"""cuDNN's flash attention, which the attention pass calls where a region is the standard one."""

from .callee import flash_attention
from .kernel import FlashKernel, is_installed

__all__ = ["FlashKernel", "flash_attention", "is_installed"]
