"""Which elements become the running maximum, as booleans or as one byte for each tile."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._tiles import TILE, from_tiles, pad, repeat, shift, slices, to_tiles


def _wins(x: Array, before: Array, after: Array, ties: str) -> Array:
    """The tie rule, from the maximum before and after `x`. NaN beats every number and ties NaN."""
    if ties == "first":
        return (after != before) & ~jnp.isnan(before)
    return (x >= before) | jnp.isnan(x)


def find_winners(x: Array, pooled: Array, *, axis: int, reverse: bool, ties: str) -> Array:
    head = functools.partial(lax.slice_in_dim, start_index=0, limit_index=-1, axis=axis)
    tail = functools.partial(lax.slice_in_dim, start_index=1, limit_index=None, axis=axis)
    earlier, later = (tail, head) if reverse else (head, tail)
    wins = _wins(later(x), earlier(pooled), later(pooled), ties)
    return pad((wins,), axis, int(not reverse), int(reverse), (True,))[0]


def find_packed_winners(x: Array, pooled: Array, *, axis: int, reverse: bool, ties: str) -> Array:
    """`pack(find_winners(...))`, in a form that reads each tile once and stores no booleans."""
    members = slices(to_tiles((x, pooled), axis, (0, 0)), axis + 1, reverse)
    afters = [after for _, after in members]
    befores = [*shift((afters[-1],), axis, 1, reverse, (0,)), *afters[:-1]]
    wins = [_wins(x, b, after, ties) for (x, after), b in zip(members, befores, strict=True)]
    # The element that opens a line has only padding before it, and always wins.
    tile, place = divmod(x.shape[axis] - 1, TILE) if reverse else (0, 0)
    wins = wins[::-1] if reverse else wins
    wins[place] |= lax.broadcasted_iota(jnp.int32, wins[place].shape, axis) == tile
    return _to_bits(wins)


def pack(winners: Array, axis: int) -> Array:
    members = slices(to_tiles((winners,), axis, (False,)), axis + 1, reverse=False)
    return _to_bits([wins for (wins,) in members])


def unpack(packed: Array, axis: int, length: int) -> Array:
    (tiles,) = repeat((packed,), axis)
    place = lax.broadcasted_iota(jnp.uint8, tiles.shape, axis + 1)
    return from_tiles(((tiles >> place) & 1 != 0,), axis, length)[0]


def _to_bits(flags: list[Array]) -> Array:
    bits = (jnp.where(flag, np.uint8(1 << k), np.uint8(0)) for k, flag in enumerate(flags))
    return functools.reduce(jnp.bitwise_or, bits)
