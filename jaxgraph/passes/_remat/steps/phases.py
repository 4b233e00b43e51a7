"""Telling the nodes that make residuals from those that use them."""

from jaxgraph._core import Graph, Node
from jaxgraph._jax.names import is_backward
from jaxgraph._jax.subjaxprs import nested_equations

REPEATED = "rematted_computation"
"""The scope of forward nodes that run again in a backward pass. `jax.checkpoint` uses it too."""


def is_repeated(node: Node) -> bool:
    return any(entry.name == REPEATED for entry in node.eqn.source_info.name_stack.stack)


def needs_cotangents(node: Node) -> bool:
    """Whether it is part of a backward pass proper."""
    if is_repeated(node):
        return False
    own = (x for x in node.region.nodes if x not in node.region._borrowed) if node.region else ()
    return node._is_backward or any(map(needs_cotangents, own))


def holds_backward_pass(node: Node) -> bool:
    return needs_cotangents(node) or any(map(is_backward, nested_equations(node.eqn)))


def is_differentiated(graph: Graph) -> bool:
    return any(map(holds_backward_pass, graph.nodes))
