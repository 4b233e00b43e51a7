"""Reductions over whole axes, and running sums."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgraph._core import Node

from ..library import Tensor, op
from .rule import Rule, Site
from .tensors import along, constant, cut, dtype_of, reshape, shape_of


def _reduce(function: Callable[..., Tensor]) -> Callable[[Site, Tensor], Tensor]:
    def build(site: Site, x: Tensor) -> Tensor:
        if dtype_of(x).kind == "i":
            site.require_small(x)
        axes = site.params["axes"]
        return function(x, constant(axes)) if axes else x

    return build


def _sum(site: Site, x: Tensor) -> Tensor:
    if site.dtype.kind == "f":
        return _reduce(op.reduce_sum)(site, x)
    # The engine's reduction works in float32, but its running sum is exact.
    for axis in site.params["axes"]:
        x = cut(op.cumsum(x, constant(axis)), {axis: slice(shape_of(x)[axis] - 1, None)})
    return reshape(x, site.shape)


def _cumsum(site: Site, x: Tensor) -> Tensor:
    return op.cumsum(x, constant(site.params["axis"]), reverse=site.params["reverse"])


def _position_of(extreme: Callable[..., Tensor]) -> Callable[[Site, Tensor], Tensor]:
    """The first place where the extreme is reached."""

    def build(site: Site, x: Tensor) -> Tensor:
        (axis,), shape = site.params["axes"], shape_of(x)
        if dtype_of(x).kind == "i":
            site.require_small(x)
        reached = op.equal(x, extreme(x, constant([axis]), keep_dims=True))
        places = along(constant(np.arange(shape[axis]), np.int32), [axis], len(shape))
        first = op.reduce_min(op.select(reached, places, np.int32(shape[axis])), constant([axis]))
        site.require(op.less(first, np.int32(shape[axis])))
        return first

    return build


def _position_obstacle(node: Node) -> str | None:
    operand: Any = node.inputs[0].aval
    if node.params["index_dtype"] != np.int32 or operand.shape[node.params["axes"][0]] > 2**23:
        return "the engine finds only int32 positions, up to 2**23"
    return None


RULES = {
    "reduce_sum": Rule(_sum, "fi", exact=True),
    "reduce_prod": Rule(_reduce(op.reduce_prod), singular=True),
    "reduce_max": Rule(_reduce(op.reduce_max), "fi"),
    "reduce_min": Rule(_reduce(op.reduce_min), "fi"),
    "reduce_and": Rule(_reduce(op.reduce_logical_and), "b"),
    "reduce_or": Rule(_reduce(op.reduce_logical_or), "b"),
    "cumsum": Rule(_cumsum, "fi"),
    "argmax": Rule(_position_of(op.reduce_max), "fi", obstacle=_position_obstacle),
    "argmin": Rule(_position_of(op.reduce_min), "fi", obstacle=_position_obstacle),
}
