"""Ways to run an associative operation along one axis."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import jax.numpy as jnp
from jax import Array, lax

from ._tiles import (
    TILE,
    Arrays,
    Fills,
    at_most,
    from_tiles,
    is_narrow,
    is_short,
    repeat,
    shift,
    slices,
    take,
    to_tiles,
)

# Up to this many elements, a bare loop finishes in less time than it takes to wake a thread.
_SMALL = 1024


@dataclass(frozen=True)
class Monoid:
    """How to summarise a stretch of elements. Elements and summaries are tuples of arrays."""

    extend: Callable[[Arrays, Arrays], Arrays]  # a summary and the next element
    combine: Callable[[Arrays, Arrays], Arrays]  # an earlier and a later summary; associative
    identity: Fills  # neutral as a summary and as an element

    def identity_like(self, arrays: Arrays) -> Arrays:
        return tuple(lax.full_like(a, i) for a, i in zip(arrays, self.identity, strict=True))

    def total(self, elements: list[Arrays]) -> Arrays:
        return functools.reduce(self.extend, elements, self.identity_like(elements[0]))


class Scan(Protocol):
    """Summarise the axis up to each element; with `exclusive`, without that element."""

    def __call__(
        self, monoid: Monoid, arrays: Arrays, *, axis: int, reverse: bool, exclusive: bool
    ) -> Arrays: ...


def associative_scan(
    monoid: Monoid, arrays: Arrays, *, axis: int, reverse: bool, exclusive: bool
) -> Arrays:
    """JAX's own scan of logarithmic depth, which takes a kernel or two for each level."""
    singles = monoid.extend(monoid.identity_like(arrays), arrays)
    scanned: Arrays = lax.associative_scan(monoid.combine, singles, reverse=reverse, axis=axis)
    return shift(scanned, axis, 1, reverse, monoid.identity) if exclusive else scanned


def tiled_scan(
    monoid: Monoid, arrays: Arrays, *, axis: int, reverse: bool, exclusive: bool
) -> Arrays:
    """Total each tile, scan the totals in the same way, then finish every tile from its carry.

    On a GPU each step is one kernel with a thread for every few results, and there is no loop.
    Each level is an eighth the size of the last, so the traffic is linear in the length.
    """
    length = arrays[0].shape[axis]
    if is_short(length):
        return _add_shifts(monoid, monoid.identity_like(arrays), arrays, axis, reverse, exclusive)
    tiles = to_tiles(arrays, axis, monoid.identity)
    # Without the barriers, XLA may compute totals and carries again for each of their readers.
    totals = lax.optimization_barrier(monoid.total(slices(tiles, axis + 1, reverse)))
    of_totals = Monoid(monoid.combine, monoid.combine, monoid.identity)
    carries = tiled_scan(of_totals, totals, axis=axis, reverse=reverse, exclusive=True)
    # A barrier each, so that a part which nothing reads is not computed.
    start = repeat(tuple(map(lax.optimization_barrier, carries)), axis)
    return from_tiles(_add_shifts(monoid, start, tiles, axis + 1, reverse, exclusive), axis, length)


def _add_shifts(
    monoid: Monoid, start: Arrays, arrays: Arrays, axis: int, reverse: bool, exclusive: bool
) -> Arrays:
    """Extend `start` by `arrays` shifted by each distance, the farthest first.

    XLA's GPU compiler makes one kernel of shifts. Slices, which the CPU's scans select from or
    join, it would first copy out.
    """
    for distance in reversed(range(exclusive, arrays[0].shape[axis])):
        start = monoid.extend(start, shift(arrays, axis, distance, reverse, monoid.identity))
    return start


def sequential_scan(
    monoid: Monoid, arrays: Arrays, *, axis: int, reverse: bool, exclusive: bool
) -> Arrays:
    """A scan that carries its result along the axis step by step, for devices with few threads."""
    # An exclusive scan reads what it has overwritten, so in a bare loop XLA copies at every step.
    if not exclusive and at_most(arrays[0].size, _SMALL):
        return _stepwise_scan(monoid, arrays, axis, reverse)
    # XLA does not always vectorise float16 arithmetic on CPU.
    wide = tuple(a.astype(jnp.float32) if a.dtype == jnp.float16 else a for a in arrays)
    scan = _unrolled_scan if is_short(arrays[0].shape[axis]) else _scan_tile_by_tile
    scanned = scan(monoid, wide, axis, reverse, exclusive)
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

    start = monoid.identity_like(take(arrays, 0, axis))
    scanned: Arrays = lax.fori_loop(0, length, advance, (start, arrays))[1]
    return scanned


def _unrolled_scan(
    monoid: Monoid, arrays: Arrays, axis: int, reverse: bool, exclusive: bool
) -> Arrays:
    """Compute each slice from the one before, and join them."""
    members = slices(arrays, axis, reverse)
    start = monoid.identity_like(members[0])
    prefixes = list(itertools.accumulate(members, monoid.extend, initial=start))
    prefixes = prefixes[:-1] if exclusive else prefixes[1:]
    in_place = prefixes[::-1] if reverse else prefixes
    return tuple(jnp.stack(parts, axis) for parts in zip(*in_place, strict=True))


def _scan_tile_by_tile(
    monoid: Monoid, arrays: Arrays, axis: int, reverse: bool, exclusive: bool
) -> Arrays:
    """Total each tile, carry the totals along in a loop, then finish every tile from its carry.

    The first and last steps are one vectorised, threaded kernel each; the loop sees only totals.
    """
    tiles = to_tiles(arrays, axis, monoid.identity)
    members = slices(tiles, axis + 1, reverse)
    carries = _carry_along(monoid, monoid.total(members), axis, reverse)

    # For each place in a tile, how many of the tile's members its result takes in.
    place = lax.broadcasted_iota(jnp.int32, tiles[0].shape, axis + 1)
    needed = (TILE - 1 - place if reverse else place) + int(not exclusive)
    scanned = _finish_tiles(monoid, carries, members[:-1] if exclusive else members, needed, axis)
    return from_tiles(scanned, axis, arrays[0].shape[axis])


def _carry_along(monoid: Monoid, totals: Arrays, axis: int, reverse: bool) -> Arrays:
    """The exclusive scan of `totals`, with the axis in front so that each step is contiguous."""
    _, carries = lax.scan(
        lambda carry, total: (monoid.combine(carry, total), carry),
        monoid.identity_like(take(totals, 0, axis)),
        tuple(jnp.moveaxis(t, axis, 0) for t in totals),
        reverse=reverse,
    )
    return tuple(jnp.moveaxis(c, 0, axis) for c in carries)


def _finish_tiles(
    monoid: Monoid, carries: Arrays, members: list[Arrays], needed: Array, axis: int
) -> Arrays:
    """Fill the tiles by selection, which XLA vectorises where it does not a concatenation."""
    # Both branches give the same numbers. Each is the form that runs faster for its shapes.
    narrow = is_narrow(carries[0].shape, axis)
    prefix, filled = carries, repeat(carries, axis)
    for taken, member in enumerate(members, start=1):
        if narrow:
            prefix = monoid.extend(prefix, member)
            longer = repeat(prefix, axis)
        else:
            longer = monoid.extend(filled, repeat(member, axis))
        filled = tuple(
            jnp.where(needed >= taken, *pair) for pair in zip(longer, filled, strict=True)
        )
    return filled
