"""Which nodes may be run on made-up inputs, just to time them."""

from jax.extend.core import JaxprEqn

from jaxgraph._core import Node
from jaxgraph._jax.equations import unusual_shapes
from jaxgraph._jax.subjaxprs import CALL, equations
from jaxgraph._primitives import multiplies
from jaxgraph.partition import Decline

_FOREIGN = ("pure_callback", "buffer_callback", "ffi_call", "pallas_call", "custom_partitioning")
_OPEN_ENDED = ("while", "random_gamma")


def select(node: Node) -> bool | Decline:
    """A loop or branch that is declined has its bodies searched, and each is timed alone."""
    if (unusual := unusual_shapes(node.eqn)) is not None:
        return Decline(unusual)
    return Decline(reason) if (reason := hazard(node.eqn)) else True


def hazard(eqn: JaxprEqn) -> str | None:
    """Why the equation must not run on made-up inputs, or would tell nothing if it did."""
    for inner in equations(eqn):
        op = inner.primitive.name
        if inner.effects:
            return "it has an effect, which measuring must not cause"
        if op in _FOREIGN or (op == CALL and inner.params["kernel"] is not None):
            return "it calls code that made-up inputs may not suit"
        if op in _OPEN_ENDED:
            return "its loop may not end on made-up inputs"
        if op == "shard_map":
            return "it runs on several devices"
        if op == "cond" and multiplies(inner):
            return "made-up inputs may take another branch than yours"
    return None
