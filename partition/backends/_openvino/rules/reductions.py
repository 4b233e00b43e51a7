"""Reductions over whole axes, and running sums."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgraph._core import Node
from jaxgraph._jax.types import is_float

from ..library import Tensor, op
from .rule import EngineRule, Site
from .tensors import along, constant, cut, dtype_of, fence, pad, reshape, scalar_like, shape_of

# Adding this many in turn stays within about 1e-5.
_MAX_RUN = 1024


def _reduce(function: Callable[..., Tensor]) -> Callable[[Site, Tensor], Tensor]:
    def build(site: Site, x: Tensor) -> Tensor:
        if dtype_of(x).kind == "i":
            site.require_small(x)
        axes = site.params["axes"]
        return _apart(function(x, constant(axes))) if axes else x

    return build


def _apart(reduced: Tensor) -> Tensor:
    """A reduction of integers takes a negation in, and applies it to the wrong elements."""
    return fence(reduced) if dtype_of(reduced).kind == "i" else reduced


def _sum(site: Site, x: Tensor) -> Tensor:
    if site.dtype.kind == "f":
        return _sum_in_stages(site, x)
    # The engine's reduction works in float32, but its running sum is exact.
    for axis in site.params["axes"]:
        x = cut(op.cumsum(x, constant(axis)), {axis: slice(shape_of(x)[axis] - 1, None)})
    return reshape(x, site.shape)


def _sum_in_stages(site: Site, x: Tensor) -> Tensor:
    """The engine adds one number after another, so its error grows with their count."""
    axes, sign = list(site.params["axes"]), 1
    while math.prod(shape_of(x)[axis] for axis in axes) > _MAX_RUN:
        shape = shape_of(x)
        axis = max(axes, key=shape.__getitem__)
        if shape[axis] > _MAX_RUN:
            blocks = -(-shape[axis] // _MAX_RUN)
            size = -(-shape[axis] // blocks)
            widths = [(0, (blocks * size - n) * (a == axis)) for a, n in enumerate(shape)]
            x = pad(x, widths, scalar_like(x, 0))
            x = reshape(x, (*shape[:axis], blocks, size, *shape[axis + 1 :]))
            x = op.reduce_sum(x, constant([axis + 1]))
        else:
            x = op.reduce_sum(x, constant([axis]), keep_dims=True)
        # Negating is exact, and keeps the engine from merging the stages again.
        x, sign = op.negative(x), -sign
    total = op.reduce_sum(x, constant(axes)) if axes else x
    return total if sign > 0 else op.negative(total)


def _reduce_max(site: Site, x: Tensor) -> Tensor:
    site.allow_mask(x, site.params["axes"])
    return _reduce(op.reduce_max)(site, x)


def _cumsum_obstacle(node: Node) -> str | None:
    operand: Any = node.inputs[0].aval
    if is_float(node.inputs[0]) and operand.shape[node.params["axis"]] > 2 * _MAX_RUN:
        return f"the engine's running sum drifts beyond {2 * _MAX_RUN} numbers"
    return None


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
        return _apart(first)

    return build


def _position_obstacle(node: Node) -> str | None:
    operand: Any = node.inputs[0].aval
    if node.params["index_dtype"] != np.int32 or operand.shape[node.params["axes"][0]] > 2**23:
        return "the engine finds only int32 positions, up to 2**23"
    return None


RULES = {
    "reduce_sum": EngineRule(_sum, "fi", exact=True),
    "reduce_prod": EngineRule(_reduce(op.reduce_prod), singular=True),
    "reduce_max": EngineRule(_reduce_max, "fi", exact=True),
    "reduce_min": EngineRule(_reduce(op.reduce_min), "fi"),
    "reduce_and": EngineRule(_reduce(op.reduce_logical_and), "b"),
    "reduce_or": EngineRule(_reduce(op.reduce_logical_or), "b"),
    "cumsum": EngineRule(_cumsum, "fi", obstacle=_cumsum_obstacle),
    "argmax": EngineRule(_position_of(op.reduce_max), "fi", obstacle=_position_obstacle),
    "argmin": EngineRule(_position_of(op.reduce_min), "fi", obstacle=_position_obstacle),
}
