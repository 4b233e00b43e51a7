"""Bringing rows up to date: the bookkeeping of a table, and the use of its history."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph._jax.fence import fenced, prefetch
from jaxgraph._row_sparse import per_row

from .chunks import cut, over_chunks, over_pieces, paste
from .gram import Gram
from .history import History, Maps, new_history
from .layout import Grid, HistoryLayout
from .scalars import raise_to
from .tables import Tables

# A longer sum than this takes too long to compile as one fused expression.
_FUSED_POINTS = 24


class Ledger(NamedTuple):
    """The bookkeeping of one shard. A part that its layout does not call for is None."""

    stamps: Array | None
    """The step of the history at which each row was stored."""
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


def new_ledger(layout: HistoryLayout, leaves: Sequence[Array], tables: Tables, room: int) -> Ledger:
    """For rows that are up to date. It can list `room` rows as pending."""

    def check(start: Array, size: int, carry: tuple[Array, Gram | None]) -> Any:
        (is_healthy, gram), rows = carry, [cut(x, start, size) for x in leaves]
        is_fine = healthy_rows(layout, rows) & ~is_pending(layout, rows)
        return is_healthy & is_fine.all(), gram and gram.with_chunk(layout, tables, rows, start)

    count, found = len(leaves[0]), (jnp.array(True), Gram.empty(layout, tables))
    if layout.watched or layout.resting:
        found = over_chunks(count, check, found)
    return Ledger(
        jnp.zeros(count, jnp.int32) if layout.links else None,
        new_history(layout) if layout.links else None,
        found[1],
        jnp.full(room, count, jnp.int32) if layout.resting else None,
        found[0],
        jnp.zeros((), jnp.int32),
    )


def is_pending(layout: HistoryLayout, rows: Sequence[Array]) -> Array:
    """For each row, whether it holds gradients that are yet to be applied."""
    found = jnp.zeros(len(rows[0]), bool)
    for leaf in layout.resting:
        found |= (rows[leaf] != 0).any(axis=tuple(range(1, rows[leaf].ndim)))
    return found


def healthy_rows(layout: HistoryLayout, rows: Sequence[Array]) -> Array:
    """For each row, whether the closed form will hold for it."""
    healthy = jnp.ones(len(rows[0]), bool)
    for leaf in layout.watched:
        is_fine = jnp.isfinite(rows[leaf])
        if any(grid.leaf == leaf for grid in layout.grids):
            is_fine &= rows[leaf] >= 0
        healthy &= is_fine.all(axis=tuple(range(1, is_fine.ndim)))
    return healthy


def read_touched(
    layout: HistoryLayout, ledger: Ledger, leaves: Sequence[Array], ids: Array, pieces: int
) -> tuple[list[Array], Array]:
    """The rows `ids` of each leaf as a dense run holds them now, and the ids to write back at."""
    if pieces == 1:
        return _read_rows(layout, ledger, leaves, ids)

    def fill(start: Array, size: int, results: list[Array]) -> list[Array]:
        rows, _ = _read_rows(layout, ledger, leaves, cut(ids, start, size))
        return [paste(x, part, start) for x, part in zip(results, rows, strict=True)]

    room = [jnp.zeros((len(ids), *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
    return over_pieces(ids, len(leaves[0]), pieces, fill, room), ids


def _read_rows(
    layout: HistoryLayout, ledger: Ledger, leaves: Sequence[Array], ids: Array
) -> tuple[list[Array], Array]:
    def read() -> tuple[list[Array], Array]:
        rows = [leaf.at[ids].get(mode="clip") for leaf in leaves]
        stamps = None if ledger.stamps is None else ledger.stamps.at[ids].get(mode="clip")
        return _caught_up(layout, ledger.history, stamps, rows), ids

    return fenced(read, ledger.passes + prefetch(leaves, ids))


def read_chunk(
    layout: HistoryLayout, ledger: Ledger, leaves: Sequence[Array], start: Array, size: int
) -> list[Array]:
    stamps = None if ledger.stamps is None else cut(ledger.stamps, start, size)
    return _caught_up(layout, ledger.history, stamps, [cut(leaf, start, size) for leaf in leaves])


def all_rows(
    layout: HistoryLayout, ledger: Ledger, leaves: Sequence[Array], wanted: Sequence[int]
) -> list[Array]:
    """New arrays that hold the `wanted` leaves whole, and up to date."""
    if ledger.history is None or not wanted:
        return [jnp.copy(leaves[leaf]) for leaf in wanted]

    def fill(start: Array, size: int, results: list[Array]) -> list[Array]:
        rows = read_chunk(layout, ledger, leaves, start, size)
        return [paste(x, rows[leaf], start) for x, leaf in zip(results, wanted, strict=True)]

    return over_chunks(len(leaves[0]), fill, [jnp.zeros_like(leaves[leaf]) for leaf in wanted])


def _caught_up(
    layout: HistoryLayout, history: History | None, stamps: Array | None, rows: list[Array]
) -> list[Array]:
    if history is None or stamps is None:
        return rows
    entry = Maps(*(x.at[stamps].get(mode="clip") for x in history.entries))
    block = Maps(*(x.at[stamps // layout.block].get(mode="clip") for x in history.blocks))
    drifts: dict[int, list[Array]] = {}
    for number, grid in enumerate(layout.grids):
        anchor, offsets = (
            history.anchors[number].at[stamps].get(mode="clip"),
            history.offsets[number],
        )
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
