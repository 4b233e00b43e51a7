"""Two ways to run an associative operation along one axis."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import jax.numpy as jnp
from jax import Array, lax

Arrays = tuple[Array, ...]

# Eight is the widest stride that LLVM vectorises with shuffles when the scanned axis is the last.
_TILE = 8
# Up to this length, one kernel that does extra comparisons beats several that do not.
_LONGEST_SINGLE_TILE = 16


@dataclass(frozen=True)
class Monoid:
    """An associative `combine(earlier, later)` on tuples of arrays, and its neutral element."""

    combine: Callable[[Arrays, Arrays], Arrays]
    identity: tuple[bool | int | float, ...]

    def identity_like(self, arrays: Arrays) -> Arrays:
        return tuple(lax.full_like(a, i) for a, i in zip(arrays, self.identity, strict=True))

    def pad(self, arrays: Arrays, axis: int, before: int, after: int) -> Arrays:
        """Extend `axis` with neutral elements. A negative count crops."""
        widths = [(before, after, 0) if d == axis else (0, 0, 0) for d in range(arrays[0].ndim)]
        return tuple(
            lax.pad(a, a.dtype.type(i), widths) for a, i in zip(arrays, self.identity, strict=True)
        )


class Scan(Protocol):
    """Combine each element with all earlier ones, or with `exclusive` only the earlier ones."""

    def __call__(
        self, monoid: Monoid, arrays: Arrays, *, axis: int, reverse: bool, exclusive: bool
    ) -> Arrays: ...


def associative_scan(
    monoid: Monoid, arrays: Arrays, *, axis: int, reverse: bool, exclusive: bool
) -> Arrays:
    """A scan of logarithmic depth, for devices with many threads."""
    scanned: Arrays = lax.associative_scan(monoid.combine, arrays, reverse=reverse, axis=axis)
    shift = -1 if reverse else 1
    return monoid.pad(scanned, axis, shift, -shift) if exclusive else scanned


def tiled_scan(
    monoid: Monoid, arrays: Arrays, *, axis: int, reverse: bool, exclusive: bool
) -> Arrays:
    """Total each tile, carry the totals along in a loop, then finish every tile from its carry.

    The first and last steps are one vectorised, threaded kernel each, and the loop sees only the
    totals. No other axis is reshaped or sliced, so sharding along those moves no data.
    """
    length = arrays[0].shape[axis]
    tile = length if length <= _LONGEST_SINGLE_TILE else _TILE
    excess = -length % tile
    count = (length + excess) // tile
    arrays = monoid.pad(arrays, axis, 0, excess)
    shape = arrays[0].shape
    tiles = tuple(a.reshape(*shape[:axis], count, tile, *shape[axis + 1 :]) for a in arrays)

    order = range(tile)[::-1] if reverse else range(tile)
    members = [tuple(lax.index_in_dim(t, k, axis + 1, False) for t in tiles) for k in order]
    if count == 1:
        carries = monoid.identity_like(members[0])
    else:
        carries = _carry_along(monoid, functools.reduce(monoid.combine, members), axis, reverse)

    prefixes = list(itertools.accumulate(members, monoid.combine, initial=carries))
    prefixes = prefixes[:-1] if exclusive else prefixes[1:]
    if reverse:
        prefixes.reverse()
    scanned = tuple(_interleave(parts, axis).reshape(shape) for parts in zip(*prefixes, strict=True))
    return monoid.pad(scanned, axis, 0, -excess)


def _carry_along(monoid: Monoid, totals: Arrays, axis: int, reverse: bool) -> Arrays:
    """The exclusive scan of `totals`, one step at a time."""
    _, carries = lax.scan(
        lambda carry, total: (monoid.combine(carry, total), carry),
        monoid.identity_like(tuple(lax.index_in_dim(t, 0, axis, False) for t in totals)),
        tuple(jnp.moveaxis(t, axis, 0) for t in totals),
        reverse=reverse,
    )
    return tuple(jnp.moveaxis(c, 0, axis) for c in carries)


def _interleave(parts: Arrays, axis: int) -> Array:
    """`jnp.stack(parts, axis + 1)` by selection, which XLA vectorises where it does not a stack."""
    stacked, *rest = (jnp.expand_dims(part, axis + 1) for part in parts)
    shape = [len(parts) if d == axis + 1 else 1 for d in range(stacked.ndim)]
    position = lax.broadcasted_iota(jnp.int32, shape, axis + 1)
    for k, part in enumerate(rest, start=1):
        stacked = jnp.where(position >= k, part, stacked)
    return stacked
