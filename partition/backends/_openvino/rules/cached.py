"""Matmuls with a large input, such as a key-value cache, that read it where it lies."""

import math
from typing import Any

import numpy as np

from ..library import Tensor, op
from .arithmetic import clamp
from .rule import EngineRule, Site
from .tensors import along, constant, reshape, scalar_like, shape_of, transpose

# Up to this many rows of all heads, multiplying by zeros is faster than a transpose of the cache.
_MAX_ROWS = 32


def dot_with_cache(x: Tensor, cache: Tensor, summed: Any, batch: Any) -> Tensor | None:
    """For a cache of shape (..., tokens, heads, width), which OpenVINO would have to transpose.

    All heads are multiplied as one wide matrix, and each row keeps the part for its own head.
    """
    rank, x_shape = len(shape_of(cache)), shape_of(x)
    if rank < 3 or tuple(batch[1]) != (*range(rank - 3), rank - 2) or len(summed[1]) != 1:
        return None
    *outer, tokens, heads, width = shape_of(cache)
    is_keys = tuple(summed[1]) == (rank - 1,)
    free = [axis for axis in range(len(x_shape)) if axis not in (*summed[0], *batch[0])]
    rows = math.prod(x_shape[axis] for axis in free)
    if not 1 < heads <= _MAX_ROWS / rows:
        return None
    x = transpose(x, [*batch[0], *free, *summed[0]])
    size, wide = math.prod(outer), heads * width
    cache = reshape(cache, [size, tokens, wide])
    own = constant(np.eye(heads).reshape(1, heads, 1, heads, 1), np.float32)
    if is_keys:
        x = op.multiply(reshape(x, [size, heads, rows, 1, width]), own)
        result = op.matmul(reshape(x, [size, heads * rows, wide]), cache, False, True)
    else:
        result = op.matmul(reshape(x, [size, heads * rows, tokens]), cache, False, False)
        result = op.multiply(reshape(result, [size, heads, rows, heads, width]), own)
        result = op.reduce_sum(result, constant([3]))
    return reshape(
        result, [*outer, heads, *(x_shape[a] for a in free), tokens if is_keys else width]
    )


def dot_with_update(dot: Any) -> EngineRule:
    """The rule for a matmul with a cache that has just been written to. `dot` builds a plain one.

    It reads the old cache and the update apart, since the engine cannot write in place.
    """

    def build(site: Site, x: Tensor, cache: Tensor, update: Tensor, start: Tensor) -> Tensor:
        side, axis = site.params["cache_side"], site.params["cache_axis"]
        summed, batch = site.params["dimension_numbers"]
        size, full = shape_of(update)[axis], shape_of(cache)[axis]
        if (key := (id(start), size, full)) not in site.shared:
            site.shared[key] = _places(start, size, full)
        written, covered, sources = site.shared[key]

        def times(x: Tensor, y: Tensor) -> Tensor:
            return dot(site, *((x, y) if side else (y, x)), cache_side=side if y is cache else None)

        if axis in summed[side]:
            place = summed[1 - side][list(summed[side]).index(axis)]
            old = op.select(along(covered, [place], len(shape_of(x))), scalar_like(x, 0), x)
            new = op.gather(x, written, constant(place))
            result = op.add(times(old, cache), times(new, update))
        else:
            free = [
                a for a in range(len(shape_of(cache))) if a not in (*summed[side], *batch[side])
            ]
            place = free.index(axis) + (len(site.shape) - len(free) if side else len(batch[0]))
            new = times(x, update)
            new = op.gather(new, sources, constant(place)) if size > 1 else new
            result = op.select(along(covered, [place], len(site.shape)), new, times(x, cache))
        # That covers the operands, and a NaN that has been overwritten.
        site.watch(result)
        site.finite = True
        return result

    return EngineRule(build, exact=True)


def _places(start: Tensor, size: int, full: int) -> tuple[Tensor, Tensor, Tensor]:
    """The places that are written; and for each place, whether it is, and from where."""
    zero = constant(0, np.int32)
    first = clamp(zero, start, constant(full - size, np.int32))
    offsets = op.subtract(constant(np.arange(full), np.int32), first)
    sources = clamp(zero, offsets, constant(size - 1, np.int32))
    return op.add(first, constant(np.arange(size), np.int32)), op.equal(offsets, sources), sources
