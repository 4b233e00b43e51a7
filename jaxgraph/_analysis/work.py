"""How much a node computes, with all that it holds."""

from jax.extend.core import JaxprEqn

from jaxgraph._core import Graph
from jaxgraph._jax.subjaxprs import subjaxprs
from jaxgraph._primitives import CONTRACTIONS, flops

from .index import index


def graph_flops(graph: Graph, matmuls_only: bool = False) -> int:
    return sum(total_flops(node.eqn, matmuls_only) for node in index(graph).live)


def total_flops(eqn: JaxprEqn, matmuls_only: bool = False) -> int:
    """A scan counts all its steps, a `while` one, and a branch its longest way."""
    name = eqn.primitive.name
    own = flops(eqn) if name in CONTRACTIONS or not matmuls_only else 0
    inner = [sum(total_flops(e, matmuls_only) for e in body.eqns) for body in subjaxprs(eqn)]
    held = max(inner) if name == "cond" else sum(inner)
    total = own + held * (eqn.params["length"] if name == "scan" else 1)
    return total if isinstance(total, int) else 0  # A symbolic size has no count.
