"""Older pickles of a RowSparse name this module."""

from .array import RowSparse, _unpickle

__all__ = ["RowSparse", "_unpickle"]
