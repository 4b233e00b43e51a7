"""Lists of row ids with a static length, where the table's row count marks an empty slot."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgraph._errors import GraphError
from jaxgraph._jax.fence import is_on_cpu
from jaxgraph._jax.source import current_line, short

# An int32 must hold the mark of an empty slot, and an id beyond it.
_MOST_ROWS = 2**31 - 2


def as_ids(ids: ArrayLike, rows: int) -> Array:
    """`ids` as int32. A wider id that is out of range stays so, and does not wrap into it."""
    if rows > _MOST_ROWS:
        raise GraphError(
            f"The table used at {short(current_line())} has {rows:,} rows, and row ids are int32, "
            f"which allows {_MOST_ROWS:,}. Split it into several tables."
        )
    given = ids if isinstance(ids, Array) else np.asarray(ids)
    if given.size and not jnp.issubdtype(given.dtype, jnp.integer):
        raise TypeError(
            f"Row ids must be integers, but those at {short(current_line())} are {given.dtype}. "
            "Cast them."
        )
    if given.size and not np.can_cast(given.dtype, np.int32):
        limits = jnp.iinfo(given.dtype)
        given = given.clip(max(-rows - 1, limits.min), min(rows + 1, limits.max))
    return jnp.asarray(given.astype(np.int32))


@jax.jit(static_argnames="rows")
def from_start(ids: Array, rows: int) -> Array:
    """Count negative ids from the end, as JAX does, and empty the slots that are out of range."""
    ids = jnp.where(ids < 0, ids + rows, ids)
    return jnp.where((ids < 0) | (ids > rows), rows, ids)


@jax.jit(static_argnames="rows")
def distinct(ids: Array, rows: int) -> tuple[Array, Array]:
    """The distinct `ids` in rising order, then empty slots; and the slot that each id went to."""
    if ids.size == 0:
        return ids, ids
    capacity = min(ids.size, rows)
    # Sorting the ids alone is several times faster on CPU than jnp.unique's sort of pairs.
    rising = lax.sort(ids, is_stable=False)
    changes = jnp.concatenate([jnp.zeros(1, bool), rising[1:] != rising[:-1]])
    slots = jnp.cumsum(changes, dtype=jnp.int32)
    unique = jnp.full(capacity, rows, jnp.int32).at[slots].set(rising, mode="drop")
    method = "scan" if is_on_cpu(ids) else "scan_unrolled"
    return unique, jnp.searchsorted(unique, ids, method=method).astype(jnp.int32)


@jax.jit(static_argnames="capacity")
def sum_rows(values: Array, slots: Array, capacity: int) -> Array:
    """Add each row of `values` into its slot. Narrow floats are summed in float32."""
    narrow = jnp.issubdtype(values.dtype, jnp.floating) and values.dtype.itemsize < 4
    total = jnp.zeros((capacity, *values.shape[1:]), jnp.float32 if narrow else values.dtype)
    return total.at[slots].add(values.astype(total.dtype), mode="drop").astype(values.dtype)


@jax.jit
def take_rows(table: ArrayLike, ids: Array) -> Array:
    """The rows of `table` at `ids`, with zeros for empty slots."""
    table = jnp.asarray(table)
    if len(table) == 0:
        return jnp.zeros((*ids.shape, *table.shape[1:]), table.dtype)
    return table.at[ids].get(mode="fill", fill_value=0)


@jax.jit
def put_rows(table: ArrayLike, ids: Array, values: ArrayLike) -> Array:
    """`table` with `values` written at the distinct `ids`. Empty slots write nothing."""
    return jnp.asarray(table).at[ids].set(values, mode="drop")


def per_row(vector: Array, like: Array) -> Array:
    """Give `vector`, which has one entry a row, the trailing axes to broadcast against `like`."""
    return lax.expand_dims(vector, range(vector.ndim, like.ndim))


def split_like(array: Array, parts: Sequence[Array]) -> list[Array]:
    """Cut `array` into runs as long as the `parts`."""
    return list(jnp.split(array, list(itertools.accumulate(map(len, parts[:-1])))))
