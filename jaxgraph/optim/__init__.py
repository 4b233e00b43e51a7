"""Optax transforms."""

from ._lazy import lazy
from ._remove_not_finite import remove_not_finite

__all__ = ["lazy", "remove_not_finite"]
