"""Reductions over sliding windows."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxgraph._core import Node

from ..library import Tensor, op
from .rule import EngineRule, Site
from .tensors import constant, pad, reshape, scalar_like, shape_of, transpose, untranspose

_MAX_AXES = 3
_MAX_ONES = 2**20


class _Windows(NamedTuple):
    """One entry for each pooled axis."""

    sizes: list[int]
    strides: list[int]
    dilations: list[int]
    padding: list[tuple[int, int]]


def _pool(site: Site, x: Tensor, kernel: Callable[[Tensor, _Windows], Tensor]) -> Tensor:
    """The engine pools the last axes of (batch, channels, ...), at most three at a time."""
    keys = ("window_dimensions", "window_strides", "window_dilation", "padding")
    by_axis = list(zip(*(site.params[key] for key in keys), strict=True))
    pooled = [a for a, (n, step, _, ends) in enumerate(by_axis) if n * step > 1 or any(ends)]
    for start in range(0, len(pooled), _MAX_AXES):
        axes, shape = pooled[start : start + _MAX_AXES], shape_of(x)
        others = [axis for axis in range(len(shape)) if axis not in axes]
        outer = [shape[axis] for axis in others]
        inner = [shape[axis] for axis in axes]
        x = transpose(x, others + axes)
        x = reshape(x, [math.prod(outer[:-1]), math.prod(outer[-1:]), *inner])
        x = kernel(x, _Windows(*map(list, zip(*(by_axis[axis] for axis in axes), strict=True))))
        x = untranspose(reshape(x, [*outer, *shape_of(x)[2:]]), others + axes)
    return x


def _max(x: Tensor, windows: _Windows) -> Tensor:
    before, after = map(list, zip(*windows.padding, strict=True))
    return op.max_pool(x, windows.strides, windows.dilations, before, after, windows.sizes).output(
        0
    )


def _min(x: Tensor, windows: _Windows) -> Tensor:
    return op.negative(_max(op.negative(x), windows))


def _sum(x: Tensor, windows: _Windows) -> Tensor:
    x = pad(x, [(0, 0), (0, 0), *windows.padding], scalar_like(x, 0))
    none, count = [0] * len(windows.sizes), math.prod(windows.sizes)
    if count.bit_count() == 1:
        sizes, dilations = windows.sizes, windows.dilations
        mean = op.avg_pool(x, windows.strides, none, none, sizes, False, dilations=dilations)
        return op.multiply(mean, scalar_like(x, count))
    # Any other mean is rounded, and a count made from it can fall just short of a whole number.
    batch, channels, *places = shape_of(x)
    groups = channels if channels * count <= _MAX_ONES else 1
    ones = constant(np.ones([groups, 1, 1, *windows.sizes]), np.float32)
    x = reshape(x, [batch * channels // groups, groups, *places])
    total = op.group_convolution(x, ones, windows.strides, none, none, windows.dilations)
    return reshape(total, [batch, channels, *shape_of(total)[2:]])


def _sum_obstacle(node: Node) -> str | None:
    if math.prod(node.params["window_dimensions"]) > 4096:
        return "the engine's sum drifts over so large a window (use jnp.mean)"
    return _dilation_obstacle(node)


def _dilation_obstacle(node: Node) -> str | None:
    if any(factor != 1 for factor in node.params["base_dilation"]):
        return "the engine does not pool with base_dilation"
    return None


def _extreme_obstacle(node: Node) -> str | None:
    keys = ("window_dimensions", "window_dilation", "padding")
    for size, dilation, ends in zip(*(node.params[key] for key in keys), strict=True):
        if min(ends) < 0 or max(ends) >= (size if dilation == 1 else 1):
            return "its padding is negative, or could fill a whole window"
    return _dilation_obstacle(node)


RULES = {
    "reduce_window_max": EngineRule(
        lambda site, x: _pool(site, x, _max), obstacle=_extreme_obstacle
    ),
    "reduce_window_min": EngineRule(
        lambda site, x: _pool(site, x, _min), obstacle=_extreme_obstacle
    ),
    "reduce_window_sum": EngineRule(lambda site, x: _pool(site, x, _sum), obstacle=_sum_obstacle),
}
