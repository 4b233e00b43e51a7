"""The inner products of a table's leaves over all rows, kept up to date without visiting them.

An idle step multiplies each row's leaves by a matrix A, and so turns their Gram matrix G into
A G A'. That gives an L2 penalty's value, and the norm of a gradient that includes the penalty's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from .chunks import is_new
from .history import Maps
from .layout import HistoryLayout
from .tables import Tables

# It is summed afresh once its rounding errors may have reached this many units in the last place.
_MOST_ERROR = 256


class Gram(NamedTuple):
    products: Maps
    """Of shape (table, leaf, leaf)."""
    turnover: Array
    """The size of all that was taken out of each diagonal entry, whose rounding stays in it."""

    @classmethod
    def empty(cls, layout: HistoryLayout, tables: Tables) -> Gram | None:
        size = len(layout.squared)
        if not size:
            return None
        zeros = jnp.zeros((len(tables.sizes), size, size), layout.dtype)
        return cls(Maps(zeros, zeros), zeros[..., 0])

    def with_chunk(
        self, layout: HistoryLayout, tables: Tables, rows: Sequence[Array], start: Array
    ) -> Gram:
        size = len(rows[0])
        ids = start + jnp.arange(size, dtype=jnp.int32)
        added = inner_products(layout, tables, rows, ids, is_new(start, size))
        return self._replace(products=self.products.plus(added))

    def without(self, touched: Array) -> Array:
        """The products over the idle rows, given those over the others."""
        idle = (self.products.high - touched) + self.products.low
        return jnp.where(jnp.eye(idle.shape[1], dtype=bool)[None], jnp.maximum(idle, 0), idle)

    def advanced(
        self,
        layout: HistoryLayout,
        changes: Mapping[tuple[int, int], Array],
        old: Array,
        new: Array,
    ) -> tuple[Gram, Array]:
        """After a step that took the touched rows from `old` to `new`, and whether it holds."""
        leaves, idle = layout.squared, self.without(old)
        change = jnp.array(
            [[changes.get((t, s), 0.0) for s in leaves] for t in leaves], layout.dtype
        )
        # Sums of products, since a GPU's matmul may round its operands.
        once = (change[None, :, :, None] * idle[:, None]).sum(2)
        twice = (once[:, :, None] * change[None, None]).sum(3)
        products = self.products.plus((new - old) + (once + once.mT + twice))
        kept = jnp.square(1 + jnp.diagonal(change))[None]
        turnover = jnp.hypot(kept * self.turnover, _diagonal(old))
        # A leaf that is emptied, as an accumulator is, starts afresh with no rounding errors.
        is_emptied = jnp.all(change == -jnp.eye(len(leaves), dtype=layout.dtype), axis=1)[None]
        is_fresh = is_emptied[:, :, None] | is_emptied[:, None]
        products = Maps(
            jnp.where(is_fresh, new, products.high), jnp.where(is_fresh, 0, products.low)
        )
        turnover = jnp.where(is_emptied, 0, turnover)
        return Gram(products, turnover), jnp.all(turnover <= _MOST_ERROR * _diagonal(products.high))


def inner_products(
    layout: HistoryLayout, tables: Tables, rows: Sequence[Array], ids: Array, counts: Array
) -> Array:
    flat = [rows[leaf].reshape(len(ids), -1).astype(layout.dtype) for leaf in layout.squared]
    by_row = jnp.stack([jnp.stack([(a * b).sum(1) for b in flat], 1) for a in flat], 1)
    return tables.reduce("reduce_sum", by_row, ids, counts)


def _diagonal(products: Array) -> Array:
    return jnp.diagonal(products, axis1=1, axis2=2)
