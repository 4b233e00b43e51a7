"""Conversion between RowSparse, dense arrays and `jax.experimental.sparse`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .format import checked_capacity, checked_shape, guard_capacity
from .ids import as_ids, take_rows

Parts = tuple[Array, Array, tuple[int, ...]]


def from_dense(dense: Array, capacity: int | None) -> Parts:
    rows = checked_shape(dense.shape)[0]
    capacity = None if capacity is None else checked_capacity(capacity)
    used = jnp.any(dense != 0, axis=tuple(range(1, dense.ndim)))
    if capacity is None and isinstance(used, jax.core.Tracer):
        raise ValueError(
            "Under jit, scan and vmap the number of rows must be static. "
            "Pass fromdense(x, capacity=the most rows that x can have)."
        )
    (ids,) = jnp.nonzero(used, size=capacity, fill_value=rows)
    values = take_rows(dense, ids)
    return values if len(ids) >= rows else guard_capacity(values, used.sum()), ids, dense.shape


def to_bcoo(values: Array, ids: Array, shape: tuple[int, ...]) -> Any:
    """The ids must rise, here and in `to_bcsr`."""
    from jax.experimental.sparse import BCOO  # Slow to import, and few programs need it.

    return BCOO((values, ids[:, None]), shape=shape, indices_sorted=True)


def to_bcsr(values: Array, ids: Array, shape: tuple[int, ...]) -> Any:
    from jax.experimental.sparse import BCSR

    if len(shape) < 2:
        raise ValueError(f"A BCSR has two axes or more, but the shape is {shape}.")
    rows, width, *rest = shape
    starts = jnp.searchsorted(ids, jnp.arange(rows + 1)) * width
    columns = jnp.where(ids[:, None] < rows, jnp.arange(width), width)
    data = values.reshape(columns.size, *rest)
    return BCSR((data, columns.ravel(), starts.astype(columns.dtype)), shape=shape)


def from_jax_sparse(matrix: Any) -> Parts:
    from jax.experimental.sparse import BCOO, BCSR

    if isinstance(matrix, BCSR):
        matrix = matrix.to_bcoo()
    if not isinstance(matrix, BCOO):
        raise TypeError(f"Expected a BCOO or a BCSR, but got {type(matrix).__name__}.")
    if matrix.n_batch:
        matrix = matrix.update_layout(n_batch=0)
    if not matrix.n_sparse:
        return matrix.todense(), jnp.arange(matrix.shape[0]), matrix.shape
    ids, *within = matrix.indices.T
    values = jnp.zeros((matrix.nse, *matrix.shape[1:]), matrix.dtype)
    values = values.at[(jnp.arange(matrix.nse), *within)].set(matrix.data, mode="drop")
    return values, as_ids(ids, matrix.shape[0]), matrix.shape
