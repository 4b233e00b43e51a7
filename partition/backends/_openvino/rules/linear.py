"""Matmuls and convolutions."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph._core import Node

from ..library import Tensor, op
from .cached import dot_with_cache, dot_with_update
from .rule import EngineRule, Site
from .tensors import (
    BF16_MAX,
    as_transpose,
    cut,
    is_constant,
    pad,
    reshape,
    reverse,
    scalar_like,
    shape_of,
    transpose,
    untranspose,
)


def _dot_general(site: Site, x: Tensor, y: Tensor, cache_side: int | None = None) -> Tensor:
    summed, batch = site.params["dimension_numbers"]
    cache_side = site.cache_side if cache_side is None else cache_side
    is_swapped = _better_swapped(site, x, y) if cache_side is None else cache_side == 0
    if is_swapped:
        x, y, summed, batch = y, x, summed[::-1], batch[::-1]
    result = None if cache_side is None else dot_with_cache(x, y, summed, batch)
    if result is None:
        result = _matmul(site, x, y, summed, batch)
    x_end, shared = len(shape_of(x)) - len(summed[0]), len(batch[0])
    order = [*range(shared), *range(x_end, len(site.shape)), *range(shared, x_end)]
    return transpose(result, order) if is_swapped else result


def _better_swapped(site: Site, x: Tensor, y: Tensor) -> bool:
    """The engine packs only weights on the right, and fuses attention only as scores @ values."""
    x_is_weight, y_is_weight = (known is not None for known in site.constants[:2])
    if x_is_weight or y_is_weight:
        return x_is_weight
    (x_summed, y_summed), _ = site.params["dimension_numbers"]
    return len(shape_of(y)) - 1 in y_summed and len(shape_of(x)) - 1 not in x_summed


def _matmul(site: Site, x: Tensor, y: Tensor, summed: Any, batch_axes: Any) -> Tensor:
    (x_summed, y_summed), (x_batch, y_batch) = summed, batch_axes
    x_shape, y_shape = shape_of(x), site.weights_shape or shape_of(y)
    x_free = [a for a in range(len(x_shape)) if a not in (*x_summed, *x_batch)]
    y_free = [a for a in range(len(y_shape)) if a not in (*y_summed, *y_batch)]
    batch = [x_shape[axis] for axis in x_batch]
    rows = [x_shape[axis] for axis in x_free]
    if batch or not rows:
        rows = [math.prod(rows)]
    depth = math.prod(x_shape[axis] for axis in x_summed)
    columns = math.prod(y_shape[axis] for axis in y_free)
    x = reshape(transpose(x, [*x_batch, *x_free, *x_summed]), [*batch, *rows, depth])
    is_transposed = bool(site.weights_shape)
    if not is_transposed:
        y = reshape(transpose(y, [*y_batch, *y_summed, *y_free]), [*batch, depth, columns])
        # Folding this transpose would copy the weights.
        if not batch and (found := as_transpose(y)) and is_constant(found[0]):
            y, is_transposed = found[0], True
    shape = [*batch, *(x_shape[axis] for axis in x_free), *(y_shape[axis] for axis in y_free)]
    return reshape(op.matmul(x, y, False, is_transposed), shape)


def _convolution(site: Site, x: Tensor, kernel: Tensor) -> Tensor:
    params = site.params
    x_order, kernel_order, out_order = params["dimension_numbers"]
    x = transpose(x, x_order)
    kernel = kernel if site.weights_shape else transpose(kernel, kernel_order)
    if (groups := params["feature_group_count"]) > 1 and not site.weights_shape:
        features, *rest = shape_of(kernel)
        kernel = reshape(kernel, [groups, features // groups, *rest])
    spreads = any(factor > 1 for factor in params["lhs_dilation"])
    result = (_transposed if spreads else _plain)(x, kernel, params)
    if site.precision == "bf16":
        # A bias right after it would be rounded to bf16, which doubles a deep network's error.
        # Behind this clamp, which changes nothing, it is added in float32 by the same kernel.
        result = op.clamp(result, -BF16_MAX, BF16_MAX)
    return untranspose(result, out_order)


def _plain(x: Tensor, kernel: Tensor, params: Any) -> Tensor:
    padding = params["padding"]
    # OpenVINO moves strides past a pointwise convolution as if it had no padding.
    if min(map(min, padding)) < 0 or set(shape_of(kernel)[-len(padding) :]) == {1}:
        x = pad(x, [(0, 0), (0, 0), *padding], scalar_like(x, 0))
        padding = [(0, 0)] * len(padding)
    before, after = map(list, zip(*padding, strict=True))
    convolve = op.group_convolution if params["feature_group_count"] > 1 else op.convolution
    return convolve(
        x, kernel, list(params["window_strides"]), before, after, list(params["rhs_dilation"])
    )


def _transposed(x: Tensor, kernel: Tensor, params: Any) -> Tensor:
    """The engine gives every position where the kernel meets the spread input; JAX, a window."""
    rank, spatial = len(shape_of(kernel)), len(params["padding"])
    first = rank - spatial
    order = [*range(first - 2), first - 1, first - 2, *range(first, rank)]
    kernel = transpose(reverse(kernel, range(first, rank)), order)
    grouped = params["feature_group_count"] > 1
    whole = (op.group_convolution_backprop_data if grouped else op.convolution_backprop_data)(
        x,
        kernel,
        strides=list(params["lhs_dilation"]),
        pads_begin=[0] * spatial,
        pads_end=[0] * spatial,
        dilations=list(params["rhs_dilation"]),
    )
    reach = (np.array(shape_of(kernel)[first:]) - 1) * params["rhs_dilation"]
    widths = (np.array(params["padding"]) - reach[:, None]).tolist()
    window = pad(whole, [(0, 0), (0, 0), *widths], scalar_like(x, 0))
    return cut(window, {2 + a: slice(0, None, n) for a, n in enumerate(params["window_strides"])})


def _matmul_obstacle(node: Node) -> str | None:
    types: list[Any] = [value.aval for value in (*node.inputs, *node.outputs)]
    if any(aval.dtype not in (np.float32, jnp.bfloat16) for aval in types):
        return "the engine multiplies only float32 and bfloat16"
    precision = node.params["precision"]
    # jax.nn.dot_product_attention asks for this one, which is how the engine multiplies bfloat16.
    if precision is lax.DotAlgorithmPreset.BF16_BF16_F32 and all(
        aval.dtype == jnp.bfloat16 for aval in types[:2]
    ):
        return None
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return "it asks for a particular dot algorithm"
    return None


def _convolution_obstacle(node: Node) -> str | None:
    if not 1 <= len(node.params["padding"]) <= 3:
        return "the engine convolves over one to three axes"
    if node.params["batch_group_count"] != 1:
        return "the engine has no batch_group_count"
    return _matmul_obstacle(node)


DOT_WITH_UPDATE = dot_with_update(_dot_general)
RULES = {
    "dot_general": EngineRule(_dot_general, obstacle=_matmul_obstacle),
    "conv_general_dilated": EngineRule(_convolution, obstacle=_convolution_obstacle),
}
