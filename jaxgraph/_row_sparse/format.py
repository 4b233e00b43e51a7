"""The format of a RowSparse: checking it and restoring it."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short

from .ids import distinct, per_row, sum_rows


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(map(_count, shape)) if isinstance(shape, Sequence) else ()
    if not sizes or min(sizes) < 0 or sizes[0] >= np.iinfo(np.int32).max:
        raise GraphError(
            f"The shape of a RowSparse is (rows, *row_shape), with fewer than 2**31 - 1 rows, "
            f"but {short(current_line())} gives {shape!r}. Pass a tuple of integers, 0 or more."
        )
    return sizes


def checked_capacity(capacity: Any) -> int:
    if (count := _count(capacity)) < 0:
        raise GraphError(
            f"capacity={capacity!r} at {short(current_line())} is negative or not an integer. "
            "Pass the most rows that the array can have, as a Python int."
        )
    return count


def _count(value: Any) -> int:
    """`value` as an int; negative if it is no integer."""
    try:
        return operator.index(value)
    except TypeError:
        return -1


def check_sizes(values: Array, ids: Array | None, shape: tuple[int, ...]) -> None:
    if ids is not None and ids.ndim != 1:
        raise ValueError(f"indices must be a vector, but has shape {ids.shape}. Flatten it.")
    expected = shape if ids is None else (len(ids), *shape[1:])
    if values.shape != expected:
        raise ValueError(
            f"values has shape {values.shape}, but {expected[0]} rows of an array of shape "
            f"{shape} have shape {expected}. Give one row of values for each index."
        )


def check_format(values: Array, indices: Array, rows: int) -> None:
    if isinstance(indices, jax.core.Tracer):
        raise ValueError("check_format reads the indices. Call it outside jit, scan and vmap.")
    ids = np.asarray(indices)
    holds_data = np.asarray(values != 0).any(axis=tuple(range(1, values.ndim)))
    outside = (ids < 0) | (ids > rows) | ((ids == rows) & holds_data)
    if outside.any():
        slot = outside.argmax()
        raise ValueError(f"indices[{slot}] is {ids[slot]}, but the rows are 0 to {rows - 1}.")
    disordered = (ids[1:] <= ids[:-1]) & (ids[1:] < rows)
    if disordered.any():
        slot = disordered.argmax() + 1
        raise ValueError(
            f"indices must rise strictly, but indices[{slot}] is {ids[slot]} after "
            f"{ids[slot - 1]}. sum_duplicates() puts them in order."
        )


@jax.jit(static_argnames="rows")
def in_order(values: Array, ids: Array, rows: int) -> tuple[Array, Array]:
    """Each row once, in rising order, and then the empty slots, which hold zeros."""

    def merge() -> tuple[Array, Array]:
        unique, slots = distinct(ids, rows)
        return sum_rows(values, slots, len(unique)), unique

    if len(ids) > rows:
        values, ids = merge()
    else:
        is_rising = jnp.all((ids[1:] > ids[:-1]) | (ids[1:] == rows))
        values, ids = lax.cond(is_rising, lambda: (values, ids), merge)
    return jnp.where(per_row(ids < rows, values), values, jnp.zeros((), values.dtype)), ids


def resized(values: Array, ids: Array, rows: int, capacity: int) -> tuple[Array, Array]:
    """Add or remove empty slots at the end."""
    if capacity >= len(ids):
        more = [(0, capacity - len(ids))] + [(0, 0)] * (values.ndim - 1)
        return jnp.pad(values, more), jnp.pad(ids, more[0], constant_values=rows)
    return guard_capacity(values[:capacity], jnp.sum(ids < rows)), ids[:capacity]


def guard_capacity(values: Array, needed: Array) -> Array:
    """Make sure that nobody overlooks it when `values` has fewer slots than are `needed`."""
    if not isinstance(needed, jax.core.Tracer):
        if needed > len(values):
            raise ValueError(f"{needed} rows do not fit a capacity of {len(values)}. Raise it.")
        return values
    if not jnp.issubdtype(values.dtype, jnp.inexact) or len(values) == 0:
        raise ValueError(
            f"Under jit, rows that exceed the capacity are reported as NaN, which {len(values)} "
            f"slots of {values.dtype} cannot hold. Use floats, or a capacity that fits every row."
        )
    return jnp.where(needed > len(values), jnp.nan, values)
