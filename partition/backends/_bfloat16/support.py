"""Which products may be rounded, and would gain from it."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxgraph._core import Node

from ... import Decline
from .._nodes import CONVOLUTION, PRODUCTS, equations, shape_of, unusual_shapes

# The patches of a convolution take a slice for each tap along an axis, and as much more memory.
_MAX_SLICES = 32


def select(node: Node) -> bool | Decline:
    if node.op not in PRODUCTS:
        hidden = not node.bodies and any(e.primitive.name in PRODUCTS for e in equations(node.eqn))
        if hidden and node.op != "bfloat16_product":
            return Decline("its products are out of reach. Apply the backend to the function in it")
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
    return _convolution(node) if node.op == CONVOLUTION else _dot(node)


def _dot(node: Node) -> bool | Decline:
    (summed, _), (batch, _) = node.params["dimension_numbers"]
    shape = shape_of(node.inputs[0])
    if all(shape[axis] == 1 for axis in summed):
        return Decline("it sums nothing, so rounding would save nothing")
    if all(size == 1 for size in shape_of(node.outputs[0])[len(batch) :]):
        return Decline("it is an inner product, and reductions stay in float32")
    return True


def _convolution(node: Node) -> bool | Decline:
    if (unusual := unusual_shapes(node)) is not None:
        return unusual
    _, kernel_axes, result_axes = node.params["dimension_numbers"]
    filters, depth, *taps = (shape_of(node.inputs[1])[axis] for axis in kernel_axes)
    _, _, *places = (shape_of(node.outputs[0])[axis] for axis in result_axes)
    groups = node.params["feature_group_count"] * node.params["batch_group_count"]
    if filters == groups or (depth == 1 and groups > 1) or depth * math.prod(taps) == 1:
        return Decline("it is depthwise or has one filter, so it is limited by memory")
    if max(map(min, taps, places), default=0) > _MAX_SLICES:
        return Decline(f"its kernel is more than {_MAX_SLICES} taps long, so its patches are large")
    return True
