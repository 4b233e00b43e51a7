"""cuDNN's flash attention, which the attention pass calls where a chain is the standard one."""

from .callee import FlashAttention
from .kernel import FlashKernel, is_installed, no_log_sum_exp
from .masks import MaskedKernel, with_terms

__all__ = [
    "FlashAttention",
    "FlashKernel",
    "MaskedKernel",
    "is_installed",
    "no_log_sum_exp",
    "with_terms",
]
