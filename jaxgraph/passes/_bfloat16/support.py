"""Which products may be rounded, and would gain from it."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxgraph._analysis.precision import is_exempt
from jaxgraph._core import Node
from jaxgraph._jax.equations import unusual_shapes
from jaxgraph._jax.types import shape_of
from jaxgraph._primitives import CONTRACTIONS, CONVOLUTION, terms_per_result
from jaxgraph.partition import Decline

# The patches of a convolution take a slice for each tap along an axis, and as much more memory.
_MAX_SLICES = 32


def select(node: Node) -> bool | Decline:
    verdict = may_round(node)
    return _convolution(node) if verdict and node.op == CONVOLUTION else verdict


def may_round(node: Node) -> bool | Decline:
    if node.op not in CONTRACTIONS:
        return False
    types: list[Any] = [value.aval for value in (*node.inputs, *node.outputs)]
    left, right, result = (aval.dtype for aval in types)
    if result != jnp.float32 or {left.name, right.name} - {"bfloat16"} != {"float32"}:
        return Decline(f"it multiplies {left} by {right} into {result}, not float32")
    if any(aval.sharding.spec.unreduced or aval.sharding.spec.reduced for aval in types):
        return Decline("its sharding puts off a sum over devices")
    precision = node.params["precision"]
    if precision not in (None, (lax.Precision.DEFAULT,) * 2):
        return Decline("it asks for a precision of its own. Leave that at the default")
    if is_exempt(node):
        return Decline("it is marked to stay in float32")
    return node.op == CONVOLUTION or _dot(node)


def _dot(node: Node) -> bool | Decline:
    _, (batch, _) = node.params["dimension_numbers"]
    if terms_per_result(node.eqn) == 1:
        return Decline("it sums nothing, so rounding would save nothing")
    if all(size == 1 for size in shape_of(node.outputs[0])[len(batch) :]):
        return Decline("it is an inner product, and reductions stay in float32")
    return True


def _convolution(node: Node) -> bool | Decline:
    if (unusual := unusual_shapes(node.eqn)) is not None:
        return Decline(unusual)
    _, kernel_axes, result_axes = node.params["dimension_numbers"]
    filters, depth, *taps = (shape_of(node.inputs[1])[axis] for axis in kernel_axes)
    _, _, *places = (shape_of(node.outputs[0])[axis] for axis in result_axes)
    groups = node.params["feature_group_count"] * node.params["batch_group_count"]
    if filters == groups or (depth == 1 and groups > 1) or terms_per_result(node.eqn) == 1:
        return Decline("it is depthwise or has one filter, so it is limited by memory")
    if max(map(min, taps, places), default=0) > _MAX_SLICES:
        return Decline(f"its kernel is more than {_MAX_SLICES} taps long, so its patches are large")
    return True
