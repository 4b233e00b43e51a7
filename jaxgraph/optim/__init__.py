"""Optax transforms."""

from ._finite import remove_not_finite
from ._lazy import lazy
from ._multipliers import add_decayed_weights, scale_by_lr_mult

__all__ = ["add_decayed_weights", "lazy", "remove_not_finite", "scale_by_lr_mult"]
