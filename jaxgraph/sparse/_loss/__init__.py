"""Differentiating a loss with respect to the rows that it looks up."""

from .traced import TracedLoss

__all__ = ["TracedLoss"]
