"""Which values are the same on every call."""

from jax.extend.core import Literal, Var

from jaxgraph._core import Graph
from jaxgraph._jax.equations import is_ordered


def constant_values(graph: Graph) -> set[Var]:
    """The closed-over arrays and all that is computed from them alone, in bodies too."""
    known = set(graph._fixed)
    for node in graph.nodes:
        if all(isinstance(v, Literal) or v in known for v in node.inputs):
            known.update(() if is_ordered(node.eqn) else node.outputs)
        for body in node.bodies:
            known |= constant_values(body)
    return known
