"""Loops over the rows of an array, a few at a time."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax.numpy as jnp
from jax import Array, lax

Carry = TypeVar("Carry")
# Called as `visit(start, size, carry)`. The last chunk may overlap the one before.
Visit: TypeAlias = Callable[[Array, int, Carry], Carry]
# A pass over a table takes this many rows at a time, so it needs no table-sized temporary.
_CHUNK = 512
_SMALLEST_PIECE = 32


def over_chunks(
    rows: int, visit: Visit[Carry], carry: Carry, only_if: Array | bool = True
) -> Carry:
    """Fold `visit` over all rows."""
    return _fold(rows, min(rows, _CHUNK), jnp.where(only_if, rows, 0), visit, carry)


def over_pieces(ids: Array, rows: int, pieces: int, visit: Visit[Carry], carry: Carry) -> Carry:
    """Fold `visit` over the pieces of `ids`, stopping at the empty slots, which come last."""
    size = max(-(-len(ids) // pieces), _SMALLEST_PIECE)
    if size >= len(ids):
        return visit(jnp.int32(0), len(ids), carry)
    return _fold(len(ids), size, jnp.sum(ids < rows), visit, carry)


def is_new(start: Array, size: int) -> Array:
    """For each row of a chunk, whether no earlier chunk held it."""
    return jnp.arange(size, dtype=jnp.int32) >= -start % size


def cut(array: Array, start: Array, size: int) -> Array:
    return lax.dynamic_slice_in_dim(array, start, size)


def paste(array: Array, rows: Array, start: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(array, rows, start, 0)


def _fold(length: int, size: int, stop: Array, visit: Visit[Carry], carry: Carry) -> Carry:
    def turn(number: Array, carry: Carry) -> Carry:
        return visit(jnp.minimum(number * size, length - size), size, carry)

    return lax.fori_loop(jnp.int32(0), -(-stop.astype(jnp.int32) // size), turn, carry)
