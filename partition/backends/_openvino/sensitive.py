"""Nodes that bf16 would not just blur but break."""

from typing import Any

from jax import lax
from jax.extend.core import Literal

from jaxgraph._core import Node, Region

# An index, a bucket or an angle can be far off when its operand has three digits.
_STEP_OR_WAVE = ("floor", "ceil", "round", "sin", "cos", "tan")


def is_sensitive(node: Node) -> bool:
    if node.op == "convert_element_type":
        source, target = (_kind(value) for value in (*node.inputs, *node.outputs))
        return source in "fV" and target == "i"
    precision = node.params.get("precision")
    return node.op in _STEP_OR_WAVE or (
        isinstance(precision, tuple) and lax.Precision.HIGHEST in precision
    )


def constant_values(region: Region) -> set[Any]:
    """The values that are known while compiling. XLA computes those exactly."""
    known = set(region.constants)
    for node in region.nodes:
        if all(isinstance(value, Literal) or value in known for value in node.inputs):
            known.update(node.outputs)
    return known


def _kind(value: Any) -> str:
    return str(value.aval.dtype.kind)
