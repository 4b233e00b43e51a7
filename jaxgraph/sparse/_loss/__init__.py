"""Differentiating a loss with respect to the rows that it looks up."""

from .lookup import Reads
from .traced import RowLoss, TracedLoss

__all__ = ["Reads", "RowLoss", "TracedLoss"]
