"""Facts about a graph, computed once and shared by the passes."""

from .index import Index, constant_values, index

__all__ = ["Index", "constant_values", "index"]
