"""Cutting one axis of arrays into tiles and slices.

Nothing here reshapes or slices any other axis, so sharding along those moves no data.
"""

import math

import jax.numpy as jnp
from jax import Array, export, lax

Arrays = tuple[Array, ...]
Fills = tuple[bool | int | float, ...]

# Eight is the widest stride that LLVM vectorises with shuffles when the scanned axis is the last.
# On a GPU, narrower tiles leave more totals to store, and wider ones read each element more often.
TILE = 8
# Up to this length, a line is scanned whole sooner than it is cut into tiles.
_SHORT = 16
# Past this many contiguous elements after the scanned axis, those fill a CPU's vector lanes.
_NARROW = 15


def at_most(size: int, limit: int) -> bool:
    """Symbolic sizes, which cannot be compared, count as large."""
    return not export.is_symbolic_dim(size) and size <= limit


def is_short(length: int) -> bool:
    return at_most(length, _SHORT)


def is_narrow(shape: tuple[int, ...], axis: int) -> bool:
    return at_most(math.prod(shape[axis + 1 :]), _NARROW)


def pad(arrays: Arrays, axis: int, before: int, after: int, fills: Fills) -> Arrays:
    """Extend `axis` with `fills`. A negative count crops."""
    widths = [(before, after, 0) if d == axis else (0, 0, 0) for d in range(arrays[0].ndim)]
    return tuple(lax.pad(a, a.dtype.type(f), widths) for a, f in zip(arrays, fills, strict=True))


def shift(arrays: Arrays, axis: int, distance: int, reverse: bool, fills: Fills) -> Arrays:
    """Move the elements `distance` places in the direction of the scan."""
    before = -distance if reverse else distance
    return pad(arrays, axis, before, -before, fills)


def to_tiles(arrays: Arrays, axis: int, fills: Fills) -> Arrays:
    """Split `axis` into the tile and the place in it, and complete the last tile with `fills`."""
    shape = arrays[0].shape
    count = (shape[axis] + TILE - 1) // TILE
    padded = pad(arrays, axis, 0, count * TILE - shape[axis], fills)
    return tuple(a.reshape(*shape[:axis], count, TILE, *shape[axis + 1 :]) for a in padded)


def from_tiles(tiles: Arrays, axis: int, length: int) -> Arrays:
    """Undo `to_tiles` for an axis that had this `length`."""
    joined = (lax.collapse(t, axis, axis + 2) for t in tiles)
    return tuple(lax.slice_in_dim(a, 0, length, axis=axis) for a in joined)


def repeat(arrays: Arrays, axis: int) -> Arrays:
    """Give every place in a tile the value that `arrays` hold for the tile."""
    shape = arrays[0].shape
    tiled = (*shape[: axis + 1], TILE, *shape[axis + 1 :])
    return tuple(jnp.broadcast_to(jnp.expand_dims(a, axis + 1), tiled) for a in arrays)


def take(arrays: Arrays, index: int, axis: int) -> Arrays:
    return tuple(lax.index_in_dim(a, index, axis, keepdims=False) for a in arrays)


def slices(arrays: Arrays, axis: int, reverse: bool) -> list[Arrays]:
    """Each slice along `axis`, in the order of the scan."""
    return [take(arrays, k, axis) for k in range(arrays[0].shape[axis])[:: -1 if reverse else 1]]
