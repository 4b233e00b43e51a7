"""A functional graph compiler for JAX."""

from ._core import Graph, Node, Note, Region, trace
from ._errors import GraphError, MismatchError
from ._transform import transform
from ._verify import verify

__all__ = [
    "Graph",
    "GraphError",
    "MismatchError",
    "Node",
    "Note",
    "Region",
    "trace",
    "transform",
    "verify",
]
