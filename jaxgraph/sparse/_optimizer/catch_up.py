"""Bringing rows up to date: the bookkeeping of a table, and the use of its history."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph._jax.fence import is_on_cpu, prefetch
from jaxgraph._row_sparse import per_row

from .chunks import cut, over_chunks, over_pieces, paste, read_once
from .gram import Gram
from .history import History, Maps, new_history, split
from .layout import Grid, HistoryLayout
from .scalars import raise_to
from .tables import Tables

# A longer sum than this takes too long to compile as one fused expression.
_FUSED_POINTS = 24
_PIECE_BYTES = 3 * 2**17


class Ledger(NamedTuple):
    """The bookkeeping of one shard. A part that its layout does not call for is None."""

    history: History | None
    gram: Gram | None
    pending: Array | None
    """The rows whose resting leaves are not zero, and then empty slots."""
    is_healthy: Array
    """False while the closed form does not hold for some row, as for one that is not finite."""
    passes: Array

    def stacked(self) -> "Ledger":
        """With a first axis on every array, along which the ledgers of shards are joined."""
        return self._with_scalars(lambda x: x[None])

    def unstacked(self) -> "Ledger":
        return self._with_scalars(lambda x: x[0])

    def _with_scalars(self, change: Callable[[Array], Array]) -> "Ledger":
        history = self.history and self.history._replace(clock=change(self.history.clock))
        return self._replace(
            history=history, is_healthy=change(self.is_healthy), passes=change(self.passes)
        )


class Shard(NamedTuple):
    """One device's part of some tables."""

    layout: HistoryLayout
    tables: Tables
    ledger: Ledger
    arrays: list[Array]
    """The leaves as they are stored, each row as it was when it was last touched."""
    pieces: int
    """In how many pieces it takes the touched rows, at least."""
    on_cpu: bool

    @property
    def row_count(self) -> int:
        return len(self.arrays[0])

    def pieces_for(self, ids: Array) -> int:
        """A CPU gains by pieces that fit its cache, and by stopping at the last distinct id."""
        size = len(ids) * sum(x.size // len(x) * x.dtype.itemsize for x in self.arrays)
        return max(
            self.pieces, size // _PIECE_BYTES if self.on_cpu and size > 3 * _PIECE_BYTES else 1
        )

    def read(self, ids: Array) -> tuple[list[Array], Array]:
        """The rows `ids` of each leaf up to date, and the ids to write back at."""
        if self.pieces_for(ids) == 1:
            return self._read(ids)

        def fill(start: Array, size: int, results: list[Array]) -> list[Array]:
            rows, _ = self._read(cut(ids, start, size))
            return [paste(x, part, start) for x, part in zip(results, rows, strict=True)]

        return over_pieces(
            ids, self.row_count, self.pieces_for(ids), fill, self._room(len(ids))
        ), ids

    def chunk(self, start: Array, size: int) -> list[Array]:
        """Consecutive rows of each leaf, up to date."""
        return self._current([cut(x, start, size) for x in self.arrays])

    def whole(self, wanted: Sequence[int]) -> list[Array]:
        """New arrays that hold the `wanted` leaves whole, and up to date."""
        if self.ledger.history is None or not wanted:
            return [jnp.copy(self.layout.packing.unpack(self.arrays)[leaf]) for leaf in wanted]

        def fill(start: Array, size: int, results: list[Array]) -> list[Array]:
            rows = self.chunk(start, size)
            return [paste(x, rows[leaf], start) for x, leaf in zip(results, wanted, strict=True)]

        room = [self._room(self.row_count)[leaf] for leaf in wanted]
        return over_chunks(self.row_count, fill, room, on_cpu=self.on_cpu)

    def zeros(self, count: int) -> list[Array]:
        packing = self.layout.packing
        leaves = [
            jnp.zeros((count, *x), y) for x, y in zip(packing.shapes, packing.dtypes, strict=True)
        ]
        return leaves[:-1] if self.layout.links else leaves

    def _room(self, count: int) -> list[Array]:
        """Arrays to write leaves into. XLA would fill equal ones once, and copy that to each."""
        return [jnp.full_like(x, leaf) for leaf, x in enumerate(self.zeros(count))]

    def _read(self, ids: Array) -> tuple[list[Array], Array]:
        def read() -> tuple[list[Array], Array]:
            return self._current([x.at[ids].get(mode="clip") for x in self.arrays]), ids

        return read_once(read, self.ledger.passes + prefetch(self.arrays, ids), self.on_cpu)

    def _current(self, stored: Sequence[Array]) -> list[Array]:
        rows, history = self.layout.packing.unpack(stored), self.ledger.history
        if history is None:
            return rows
        return _caught_up(self.layout, history, rows[-1].astype(jnp.int32), rows[:-1])


def packed(layout: HistoryLayout, leaves: Sequence[Array], clock: Array | int) -> list[Array]:
    """Rows as they are stored, stamped with the step of the history at which they are current."""
    stamps = [jnp.full(len(leaves[0]), clock, layout.dtype)] if layout.links else []
    return layout.packing.pack([*leaves, *stamps])


def new_ledger(layout: HistoryLayout, arrays: Sequence[Array], tables: Tables, room: int) -> Ledger:
    """For stored rows that are up to date. It can list `room` rows as pending."""

    def check(start: Array, size: int, carry: tuple[Array, Gram | None]) -> Any:
        (healthy, gram), rows = carry, layout.packing.unpack([cut(x, start, size) for x in arrays])
        healthy &= is_healthy(layout, rows) & ~is_pending(layout, rows).any()
        return healthy, gram and gram.with_chunk(layout, tables, rows, start)

    count, healthy, gram = len(arrays[0]), jnp.array(True), Gram.empty(layout, tables)
    if layout.watched or layout.resting:
        healthy, gram = over_chunks(count, check, (healthy, gram), on_cpu=is_on_cpu(arrays[0]))
    pending = jnp.full(room, count, jnp.int32) if layout.resting else None
    history = new_history(layout) if layout.links else None
    return Ledger(history, gram, pending, healthy, jnp.zeros((), jnp.int32))


def is_pending(layout: HistoryLayout, rows: Sequence[Array]) -> Array:
    """For each row, whether it holds gradients that are yet to be applied."""
    found = jnp.zeros(len(rows[0]), bool)
    for leaf in layout.resting:
        found |= (rows[leaf] != 0).any(axis=tuple(range(1, rows[leaf].ndim)))
    return found


def is_healthy(layout: HistoryLayout, rows: Sequence[Array]) -> Array:
    """Whether the closed form will hold for all these rows."""
    by_shape: dict[Any, Array] = {}
    for leaf in layout.watched:
        is_fine = jnp.isfinite(rows[leaf])
        if any(grid.leaf == leaf for grid in layout.grids):
            is_fine &= rows[leaf] >= 0
        by_shape[is_fine.shape] = by_shape.get(is_fine.shape, True) & is_fine
    return functools.reduce(operator.and_, map(jnp.all, by_shape.values()), jnp.array(True))


def _caught_up(
    layout: HistoryLayout, history: History, stamps: Array, rows: list[Array]
) -> list[Array]:
    entry, anchors = split(history.entries.at[stamps].get(mode="clip"), layout.width)
    block, _ = split(history.blocks.at[stamps // layout.block].get(mode="clip"), len(layout.links))
    drifts: dict[int, list[Array]] = {}
    for number, grid in enumerate(layout.grids):
        anchor, offsets = anchors[number], history.offsets[number]
        for target in grid.targets:
            weights = entry.high[:, layout.columns[target, -1 - number]]
            total = _sum_over_grid(grid, weights, rows[grid.leaf], anchor, offsets)
            drift = _fit(rows[grid.source], rows[target]) * _fit(total, rows[target])
            drifts.setdefault(target, []).append(drift)
    new = _mapped(layout, block, _mapped(layout, entry, rows, drifts), {})
    return [
        old if x is old else jnp.where(per_row(stamps == history.clock, old), old, x)
        for old, x in zip(rows, new, strict=True)
    ]


def _sum_over_grid(grid: Grid, weights: Array, leaf: Array, anchor: Array, offsets: Array) -> Array:
    """The weighted sum of the curve of `leaf` over the points of the grid."""
    base = per_row(anchor, leaf) * raise_to(leaf, grid.power)

    def add_point(total: Array, point: tuple[Array, Array]) -> tuple[Array, None]:
        scale, weight = point
        value = base * scale
        for stage, exponent in enumerate(grid.exponents):
            value = raise_to(value + offsets[stage], exponent)
        return total + per_row(weight, value) * value, None

    scales, total = np.exp(grid.points).astype(base.dtype), jnp.zeros_like(base)
    if grid.size > _FUSED_POINTS:
        return lax.scan(add_point, total, (jnp.asarray(scales), weights.T), unroll=8)[0]
    for number, scale in enumerate(scales):
        total, _ = add_point(total, (scale, weights[:, number]))
    return total


def _mapped(
    layout: HistoryLayout, maps: Maps, rows: list[Array], extra: Mapping[int, list[Array]]
) -> list[Array]:
    result = []
    for target, own in enumerate(rows):
        terms, kept = list(extra.get(target, ())), own
        for column, (to, source) in enumerate(layout.links):
            high, low = (per_row(x[:, column], own) for x in maps)
            if to == target and source != target:
                terms.append(high * _fit(rows[source], own))
            elif to == target and any(pair[0] == target for pair in layout.changes):
                # A factor near one is applied as a small change, which keeps its last digits.
                whole = (high > 0.5).astype(high.dtype)
                terms.append(((high - whole) + low) * own)
                kept = whole * own
        result.append((kept + sum(terms[1:], terms[0])).astype(own.dtype) if terms else own)
    return result


def _fit(value: Array, like: Array) -> Array:
    """Line up a leaf that has one number a row with `like`."""
    return value if value.ndim == like.ndim else per_row(value.reshape(len(value)), like)
