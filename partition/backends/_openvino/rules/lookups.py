"""Reading and writing at positions that are computed, with JAX's rules for those out of range."""

import functools
import math
from typing import Any

import numpy as np
from jax import lax

from jaxgraph._core import Node

from ..library import Tensor, op
from .arithmetic import clamp
from .rule import EngineRule, Site
from .tensors import (
    along,
    broadcast,
    constant,
    cut,
    reshape,
    select,
    shape_of,
    transpose,
    untranspose,
)


def _gather(site: Site, x: Tensor, indices: Tensor) -> Tensor:
    numbers, sizes, shape = (
        site.params["dimension_numbers"],
        site.params["slice_sizes"],
        shape_of(x),
    )
    batch = shape_of(indices)[:-1]
    starts: dict[int, Tensor] = {}
    in_range = []
    for column, axis in enumerate(numbers.start_index_map):
        start = reshape(cut(indices, {len(batch): slice(column, column + 1)}), batch)
        clamped = _clamped(start, shape[axis] - sizes[axis])
        in_range.append(op.equal(start, clamped))
        if sizes[axis] < shape[axis]:
            starts[axis] = clamped
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    starts |= {axis: along(_range(batch[place]), [place], len(batch)) for axis, place in pairs}

    slices = _take_slices(x, dict(sorted(starts.items())), sizes, batch)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    slices = reshape(slices, [*batch, *(n for axis, n in enumerate(sizes) if axis not in dropped)])
    batch_axes = [axis for axis in range(len(site.shape)) if axis not in numbers.offset_dims]
    result = untranspose(slices, [*batch_axes, *numbers.offset_dims])
    if site.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP or not in_range:
        return result
    fill = np.asarray(site.params["fill_value"]).astype(site.narrow_dtype).astype(site.dtype)
    site.finite &= bool(np.isfinite(fill))
    found = along(functools.reduce(op.logical_and, in_range), batch_axes, len(site.shape))
    return select(found, result, constant(fill, site.dtype))


def _take_slices(
    x: Tensor, starts: dict[int, Tensor], sizes: tuple[int, ...], batch: tuple[int, ...]
) -> Tensor:
    """Slices of `x`, of shape batch + sizes. An axis with no start is read from its beginning.

    The axes with a start are flattened into one, so that a single lookup serves them all.
    """
    whole = [axis for axis in range(len(sizes)) if axis not in starts]
    x = cut(x, {axis: slice(sizes[axis]) for axis in whole})
    shape, rank = shape_of(x), len(batch) + len(starts)
    position = constant(0, np.int32)
    for place, (axis, start) in enumerate(starts.items(), len(batch)):
        offset = along(_range(sizes[axis]), [place], rank)
        within = op.add(along(start, range(len(batch)), rank), offset)
        position = op.add(op.multiply(position, np.int32(shape[axis])), within)
    position = broadcast(position, [*batch, *(sizes[axis] for axis in starts)])
    rows = reshape(
        transpose(x, [*starts, *whole]),
        [math.prod(shape[axis] for axis in starts), *(sizes[axis] for axis in whole)],
    )
    order = [*range(len(batch)), *(len(batch) + axis for axis in (*starts, *whole))]
    return untranspose(op.gather(rows, position, constant(0)), order)


def _dynamic_slice(site: Site, x: Tensor, *starts: Tensor) -> Tensor:
    for axis, (start, size, full) in enumerate(zip(starts, site.shape, shape_of(x), strict=True)):
        if size < full:
            x = op.gather(x, op.add(_clamped(start, full - size), _range(size)), constant(axis))
    return x


def _dynamic_update_slice(site: Site, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    covered = []
    sizes = zip(starts, shape_of(update), site.shape, strict=True)
    for axis, (start, size, full) in enumerate(sizes):
        if size < full:
            source = op.subtract(_range(full), _clamped(start, full - size))
            nearest = _clamped(source, size - 1)
            covered.append(along(op.equal(source, nearest), [axis], len(site.shape)))
            update = op.gather(update, nearest, constant(axis))
    return select(functools.reduce(op.logical_and, covered), update, x) if covered else update


def _clamped(index: Tensor, last: int) -> Tensor:
    return clamp(constant(0, np.int32), index, constant(last, np.int32))


def _range(size: int) -> Tensor:
    return constant(np.arange(size), np.int32)


def _gather_obstacle(node: Node) -> str | None:
    operand: Any = node.inputs[0].aval
    if node.params["mode"] == lax.GatherScatterMode.ONE_HOT:
        return "the engine has no one_hot mode"
    return "its table is too large for int32 positions" if operand.size >= 2**31 else None


RULES = {
    "gather": EngineRule(_gather, None, exact=True, obstacle=_gather_obstacle),
    "dynamic_slice": EngineRule(_dynamic_slice, None, exact=True),
    "dynamic_update_slice": EngineRule(_dynamic_update_slice, None, exact=True),
}
