"""Ways to run an associative operation along one axis.

None reshapes or slices any other axis, so sharding along those moves no data.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import jax.numpy as jnp
from jax import Array, export, lax

Arrays = tuple[Array, ...]

# Eight is the widest stride that LLVM vectorises with shuffles when the scanned axis is the last.
_TILE = 8
# Up to this many elements, a bare loop finishes in less time than it takes to wake a thread.
_SMALL = 1024
# Past this many contiguous elements after the scanned axis, those fill the vector lanes instead.
_NARROW = 15


@dataclass(frozen=True)
class Monoid:
    """How to summarise a stretch of elements. Elements and summaries are tuples of arrays."""

    extend: Callable[[Arrays, Arrays], Arrays]  # a summary and the next element
    combine: Callable[[Arrays, Arrays], Arrays]  # an earlier and a later summary; associative
    identity: tuple[bool | int | float, ...]  # neutral as a summary and as an element

    def identity_like(self, arrays: Arrays) -> Arrays:
        return tuple(lax.full_like(a, i) for a, i in zip(arrays, self.identity, strict=True))

    def pad(self, arrays: Arrays, axis: int, before: int, after: int) -> Arrays:
        """Extend `axis` with neutral elements. A negative count crops."""
        widths = [(before, after, 0) if d == axis else (0, 0, 0) for d in range(arrays[0].ndim)]
        return tuple(
            lax.pad(a, a.dtype.type(i), widths) for a, i in zip(arrays, self.identity, strict=True)
        )


class Scan(Protocol):
    """Summarise the axis up to each element; with `exclusive`, without that element."""

    def __call__(
        self, monoid: Monoid, arrays: Arrays, *, axis: int, reverse: bool, exclusive: bool
    ) -> Arrays: ...


def associative_scan(
    monoid: Monoid, arrays: Arrays, *, axis: int, reverse: bool, exclusive: bool
) -> Arrays:
    """A scan of logarithmic depth, for devices with many threads."""
    singles = monoid.extend(monoid.identity_like(arrays), arrays)
    scanned: Arrays = lax.associative_scan(monoid.combine, singles, reverse=reverse, axis=axis)
    shift = -1 if reverse else 1
    return monoid.pad(scanned, axis, shift, -shift) if exclusive else scanned


def sequential_scan(
    monoid: Monoid, arrays: Arrays, *, axis: int, reverse: bool, exclusive: bool
) -> Arrays:
    """A scan that carries its result along the axis in a loop, for devices with few threads."""
    # An exclusive scan reads what it has overwritten, so in a bare loop XLA copies at every step.
    if not exclusive and _at_most(arrays[0].size, _SMALL):
        return _stepwise_scan(monoid, arrays, axis, reverse)
    # XLA does not always vectorise float16 arithmetic on CPU.
    wide = tuple(a.astype(jnp.float32) if a.dtype == jnp.float16 else a for a in arrays)
    scanned = _tiled_scan(monoid, wide, axis, reverse, exclusive)
    return tuple(s.astype(a.dtype) for s, a in zip(scanned, arrays, strict=True))


def _stepwise_scan(monoid: Monoid, arrays: Arrays, axis: int, reverse: bool) -> Arrays:
    """Overwrite one slice after another."""
    length = arrays[0].shape[axis]

    def advance(step: Array, state: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        before, arrays = state
        at = (length - 1 - step if reverse else step).astype(jnp.uint32)
        here = tuple(lax.dynamic_index_in_dim(a, at, axis, keepdims=False) for a in arrays)
        after = monoid.extend(before, here)
        updates = zip(arrays, after, strict=True)
        return after, tuple(lax.dynamic_update_index_in_dim(a, u, at, axis) for a, u in updates)

    start = monoid.identity_like(_take(arrays, 0, axis))
    scanned: Arrays = lax.fori_loop(0, length, advance, (start, arrays))[1]
    return scanned


def _tiled_scan(
    monoid: Monoid, arrays: Arrays, axis: int, reverse: bool, exclusive: bool
) -> Arrays:
    """Total each tile, carry the totals along in a loop, then finish every tile from its carry.

    The first and last steps are one vectorised, threaded kernel each; the loop sees only totals.
    """
    length = arrays[0].shape[axis]
    tile = length if _at_most(length, _TILE) else _TILE
    count = (length + tile - 1) // tile
    excess = count * tile - length
    arrays = monoid.pad(arrays, axis, 0, excess)
    shape = arrays[0].shape
    tiles = tuple(a.reshape(*shape[:axis], count, tile, *shape[axis + 1 :]) for a in arrays)

    order = -1 if reverse else 1
    members = [_take(tiles, k, axis + 1) for k in range(tile)[::order]]
    totals = functools.reduce(monoid.extend, members, monoid.identity_like(members[0]))
    carries = _carry_along(monoid, totals, axis, reverse)

    # For each place in a tile, how many of the tile's members its result takes in.
    place = lax.broadcasted_iota(jnp.int32, tiles[0].shape, axis + 1)
    needed = (tile - 1 - place if reverse else place) + int(not exclusive)
    scanned = _finish_tiles(monoid, carries, members[:-1] if exclusive else members, needed, axis)
    return monoid.pad(tuple(s.reshape(shape) for s in scanned), axis, 0, -excess)


def _carry_along(monoid: Monoid, totals: Arrays, axis: int, reverse: bool) -> Arrays:
    """The exclusive scan of `totals`, with the axis in front so that each step is contiguous."""
    _, carries = lax.scan(
        lambda carry, total: (monoid.combine(carry, total), carry),
        monoid.identity_like(_take(totals, 0, axis)),
        tuple(jnp.moveaxis(t, axis, 0) for t in totals),
        reverse=reverse,
        unroll=_at_most(totals[0].shape[axis], 2),
    )
    return tuple(jnp.moveaxis(c, 0, axis) for c in carries)


def _finish_tiles(
    monoid: Monoid, carries: Arrays, members: list[Arrays], needed: Array, axis: int
) -> Arrays:
    """Fill the tiles by selection, which XLA vectorises where it does not a concatenation."""

    def repeat(arrays: Arrays) -> Arrays:
        return tuple(jnp.broadcast_to(jnp.expand_dims(a, axis + 1), needed.shape) for a in arrays)

    # Both branches give the same numbers. Each is the form that runs faster for its shapes.
    narrow = _at_most(math.prod(needed.shape[axis + 2 :]), _NARROW)
    prefix, filled = carries, repeat(carries)
    for taken, member in enumerate(members, start=1):
        if narrow:
            prefix = monoid.extend(prefix, member)
            longer = repeat(prefix)
        else:
            longer = monoid.extend(filled, repeat(member))
        filled = tuple(
            jnp.where(needed >= taken, *pair) for pair in zip(longer, filled, strict=True)
        )
    return filled


def _take(arrays: Arrays, index: int, axis: int) -> Arrays:
    return tuple(lax.index_in_dim(a, index, axis, keepdims=False) for a in arrays)


def _at_most(size: int, limit: int) -> bool:
    """Symbolic sizes, which cannot be compared, count as large."""
    return not export.is_symbolic_dim(size) and size <= limit
