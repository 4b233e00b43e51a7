"""The likely cause of a fault, and its cure."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from jaxgraph._analysis.tree import NestedNode, NodeTree
from jaxgraph._core.listing import title_of
from jaxgraph._jax.source import short
from jaxgraph._jax.subjaxprs import CALL

from .tags import can_be_nan, is_finite
from .traps import Trap


def advice(
    tree: NodeTree, nested: NestedNode, value: Any, operands: Sequence[Any], is_gradient: bool
) -> str:
    """Empty if there is none. `is_gradient` says that a backward pass has led to the result."""
    node = nested.node
    if node.op == CALL:
        return (
            f"The plain operations that {title_of(node)!r} stands for give a finite number here. "
            "Run the function without it."
        )
    if node.op == "shard_map":
        return "find_nan does not look inside a shard_map. Try it on one device's part."
    if any(isinstance(x, Literal) and not is_finite(x.val) for x in node.inputs):
        return "The code writes a number here that is not finite."
    if node.op == "gather":
        return "An index is out of range, and the lookup fills its place. Check the indices."
    if np.isnan(value) and any(np.isinf(x).any() for x in operands if can_be_nan(x)):
        return (
            "An infinity that serves as a mask becomes NaN here, as in a row that is masked "
            "entirely. Mask with a large finite number, or leave each row one entry."
        )
    if nested.is_differentiated and _is_slope_of_root(tree, nested) and operands[1] == 0:
        return (
            "That is the derivative of a square root at zero, as in the norm of a zero vector or "
            "the deviation of equal numbers. Add a small number under the root."
        )
    if nested.phase == "backward":
        return "The operation is part of a derivative."
    if nested.is_differentiated and is_gradient:
        return (
            "It gets there through the backward pass. The operation may be part of this line's "
            "derivative, which JAX prepares in the forward pass."
        )
    return ""


def _is_slope_of_root(tree: NodeTree, nested: NestedNode) -> bool:
    """JAX writes it as `0.5 / sqrt(x)`."""
    if nested.node.op != "div":
        return False
    half, root = nested.node.inputs
    is_half = isinstance(half, Literal) and bool(np.all(half.val == 0.5))
    return is_half and any(x.node.op == "sqrt" and x.node.outputs[0] is root for x in tree.nodes)


def trap_advice(trap: Trap) -> list[str]:
    return [
        f"This is the where trap. The where at {short(trap.where.node.source)} discards the "
        f"number, but the derivative of {short(trap.product.node.source)} is still computed "
        "there, and zero times NaN or infinity is NaN.",
        "Make the operand safe too: jnp.where(ok, f(jnp.where(ok, x, 1.0)), other).",
    ]
