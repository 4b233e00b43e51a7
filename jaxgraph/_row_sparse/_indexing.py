"""Reading, keeping and assigning the rows of a RowSparse by id."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array

from ._ids import as_ids, distinct, from_start, per_row, put_rows, take_rows

if TYPE_CHECKING:
    from ._array import RowSparse


def look_up(array: RowSparse, index: Any) -> Array:
    """The dense rows at `index`. Rows that are not stored, or out of range, read as zeros."""
    ids = _row_ids(array, index)
    summed = array.sum_duplicates()
    if summed._is_full or summed.capacity == 0:
        return take_rows(summed.values, ids)
    slots = jnp.searchsorted(summed.indices, ids)
    found = summed.indices.at[slots].get(mode="clip") == ids
    return take_rows(summed.values, jnp.where(found, slots, summed.capacity))


def retain(array: RowSparse, index: Any) -> RowSparse:
    rows = array.shape[0]
    wanted, _ = distinct(_row_ids(array, index).ravel(), rows)
    if not array._is_full:
        stored = jnp.isin(wanted, array._row_ids(), method="binary_search")
        wanted = jnp.sort(jnp.where(stored, wanted, rows))[: array.capacity]
    return array._with_rows(look_up(array, wanted), wanted)


@dataclass(frozen=True)
class At:
    array: RowSparse

    def __getitem__(self, index: Any) -> Selection:
        everything = index is Ellipsis or (isinstance(index, slice) and index == slice(None))
        return Selection(self.array, None if everything else _row_ids(self.array, index))


@dataclass(frozen=True)
class Selection:
    array: RowSparse
    ids: Array | None

    def set(self, value: Any) -> RowSparse:
        """A copy in which the selected rows are stored and equal `value`."""
        array, rows = self.array, self.array.shape[0]
        if self.ids is None and isinstance(value, type(array)) and value.shape == array.shape:
            return value.astype(array.dtype)
        values = self._broadcast(value)
        if self.ids is None:
            return array._with_rows(values, None)
        ids = self.ids.ravel()
        if array._is_full:
            return array._with_values(put_rows(array.values, ids, values))
        unique, slots = distinct(jnp.concatenate([array._row_ids(), ids]), rows)
        merged = put_rows(look_up(array, unique), slots[array.capacity :], values)
        stored = per_row(unique < rows, merged)
        return array._with_rows(jnp.where(stored, merged, jnp.zeros_like(merged)), unique)

    def add(self, value: Any) -> RowSparse:
        """A copy in which the selected rows are stored and have `value` added."""
        ids = None if self.ids is None else self.ids.ravel()
        total: RowSparse = self.array + self.array._with_rows(self._broadcast(value), ids)
        return total

    def _broadcast(self, value: Any) -> Array:
        rows, *row_shape = self.array.shape
        lead = (rows,) if self.ids is None else self.ids.shape
        values = jnp.broadcast_to(jnp.asarray(value, self.array.dtype), (*lead, *row_shape))
        return values if self.ids is None else values.reshape(self.ids.size, *row_shape)


def _row_ids(array: RowSparse, index: Any) -> Array:
    rows = array.shape[0]
    if isinstance(index, slice):
        return jnp.arange(*index.indices(rows), dtype=jnp.int32)
    if isinstance(index, tuple):
        raise TypeError("A RowSparse is indexed by rows alone. Write x[ids][:, columns].")
    return from_start(as_ids(index, rows), rows)
