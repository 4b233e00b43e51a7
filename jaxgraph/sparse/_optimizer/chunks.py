"""Loops over the rows of an array, a few at a time."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph._jax.fence import fenced

Carry = TypeVar("Carry")
# Called as `visit(start, size, carry)`. The last chunk may overlap the one before.
Visit: TypeAlias = Callable[[Array, int, Carry], Carry]
# A pass over a table takes this many rows at a time, so it needs no table-sized temporary.
_CHUNK, _ACCELERATOR_CHUNK = 512, 8192
_SMALLEST_PIECE = 32


def over_chunks(
    rows: int, visit: Visit[Carry], carry: Carry, only_if: Array | None = None, on_cpu: bool = True
) -> Carry:
    """Fold `visit` over all rows."""
    size = min(rows, _CHUNK if on_cpu else _ACCELERATOR_CHUNK)
    if only_if is None:
        return _fold(rows, size, rows, visit, carry)
    if on_cpu:  # There, a branch would copy the table.
        return _fold(rows, size, jnp.where(only_if, rows, 0), visit, carry)
    return lax.cond(only_if, partial(_fold, rows, size, rows, visit), lambda same: same, carry)


def read_once(read: Callable[[], Carry], count: Array, on_cpu: bool) -> Carry:
    """`read()`, which XLA may not repeat after a write. `count` is a traced number from 0 up."""
    return fenced(read, count) if on_cpu else lax.optimization_barrier(read())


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


def _fold(length: int, size: int, stop: Array | int, visit: Visit[Carry], carry: Carry) -> Carry:
    def turn(number: Array, carry: Carry) -> Carry:
        return visit(jnp.minimum(number * size, length - size), size, carry)

    turns = (
        np.int32(-(-stop // size)) if isinstance(stop, int) else -(-stop.astype(jnp.int32) // size)
    )
    return lax.fori_loop(np.int32(0), turns, turn, carry)
