"""A functional graph compiler for JAX."""

from . import ops, optim, partition, passes, sparse
from ._attrs import annotate
from ._core import Graph, Node, Note, Region, trace
from ._draw import draw
from ._errors import GraphError, MismatchError
from ._find_nan import find_nan
from ._optimize import optimize
from ._patterns import Rule, rewrite
from ._profile import profile
from ._transform import transform
from ._verify import verify
from .partition._split import optimize_for

__all__ = [
    "Graph",
    "GraphError",
    "MismatchError",
    "Node",
    "Note",
    "Region",
    "Rule",
    "annotate",
    "draw",
    "find_nan",
    "ops",
    "optim",
    "optimize",
    "optimize_for",
    "partition",
    "passes",
    "profile",
    "rewrite",
    "sparse",
    "trace",
    "transform",
    "verify",
]
