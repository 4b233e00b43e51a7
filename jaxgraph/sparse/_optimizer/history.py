"""The record of what all the steps since any earlier one have done to an idle row.

Entry t maps a row as it was at step t to the row now. Only the entries of the last two blocks of
steps are advanced one by one. An older entry stops at the end of the block after its own, by
when its drifts have died away, and one linear map for each block covers the rest.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgraph._jax.interpreter import Values

from . import scalars
from .chunks import cut, read_once
from .dynamics import Dynamics
from .layout import Grid, HistoryLayout


class Maps(NamedTuple):
    """Coefficients as unevaluated sums, so that thousands of tiny decays add up exactly."""

    high: Array
    low: Array

    def plus(self, change: Array) -> Maps:
        change += self.low
        high = self.high + change
        applied = high - self.high
        return Maps(high, (self.high - (high - applied)) + (change - applied))


class History(NamedTuple):
    clock: Array
    """The steps since every row was last up to date."""
    entries: Array
    """For each step, the parts that `split` gives. One array takes one kernel to read or write."""
    blocks: Array
    offsets: tuple[Array, ...]


class Window(NamedTuple):
    """A history after one more step, holding just the entries from `start` on that changed."""

    start: Array
    part: History


def new_history(layout: HistoryLayout) -> History:
    return History(
        jnp.zeros((), jnp.int32),
        jnp.zeros((layout.steps, 2 * layout.width + len(layout.grids)), layout.dtype),
        jnp.zeros((layout.blocks, 2 * len(layout.links)), layout.dtype),
        tuple(jnp.zeros(len(grid.exponents), layout.dtype) for grid in layout.grids),
    )


def split(rows: Array, width: int) -> tuple[Maps, list[Array]]:
    """The maps of some entries or blocks, and the scale around which each grid of an entry lies."""
    anchors = [rows[:, column] for column in range(2 * width, rows.shape[1])]
    return Maps(rows[:, :width], rows[:, width : 2 * width]), anchors


def advance(
    layout: HistoryLayout, dynamics: Dynamics, history: History, shared: Values, on_cpu: bool
) -> tuple[Window, Array]:
    """Record the current step, and say whether the record can hold it."""

    def now(scalar: scalars.Scalar) -> Array:
        return jnp.asarray(scalars.evaluate(scalar, shared)).astype(layout.dtype)

    clock, size = history.clock, 2 * layout.block
    first_block = jnp.maximum(clock // layout.block - 1, 0)
    start = first_block * layout.block
    steps = start + jnp.arange(size, dtype=jnp.int32)
    is_old = (steps < clock)[:, None]
    window = read_once(lambda: cut(history.entries, start, size), clock, on_cpu)
    entries, anchors = split(window, layout.width)
    entries = _or_identity(layout, is_old, entries)
    changes = {pair: now(change) for pair, change in dynamics.changes.items()}
    scales = [now(drift.curve.scale) for drift in dynamics.drifts]
    anchors = [jnp.where(steps < clock, *pair) for pair in zip(anchors, scales, strict=True)]
    # The next step leaves the first block behind.
    is_last_turn = clock + 1 == start + size
    is_leaving = is_last_turn & (steps < start + layout.block)

    holds, fitting = clock + 1 < layout.steps, jnp.ones(size, bool)
    added: dict[tuple[int, int], Array] = {}
    all_offsets = []
    for number, (grid, drift) in enumerate(zip(layout.grids, dynamics.drifts, strict=True)):
        left, scale_left = (
            entries.high[:, layout.columns[leaf, leaf].start] for leaf in (grid.source, grid.leaf)
        )
        matters = (steps <= clock) & (
            _log_size(grid, left, scale_left) > math.log(jnp.finfo(layout.dtype).eps)
        )
        place = jnp.log(scales[number] / anchors[number]) + grid.power * jnp.log(scale_left)
        fits = (place >= grid.low) & (place <= grid.high) & ~is_leaving
        rates = (1 + changes.get((leaf, leaf), jnp.zeros(())) for leaf in (grid.source, grid.leaf))
        offsets = jnp.array([now(offset) for offset in drift.curve.offsets])
        fitting &= fits | ~matters
        holds &= (_log_size(grid, *rates) <= 0) & (scales[number] > 0)
        holds &= jnp.all((offsets >= 0) & ((offsets == history.offsets[number]) | (clock == 0)))
        shares = jnp.where(matters[:, None], left[:, None] * _interpolation(grid, place), 0)
        added |= {(target, -1 - number): now(x) * shares for target, x in drift.gains.items()}
        all_offsets.append(offsets)

    entries = _advanced(layout, entries, changes, added)
    blocks, _ = split(history.blocks, len(layout.links))
    is_behind = (jnp.arange(layout.blocks) < first_block)[:, None]
    blocks = _or_identity(layout, is_behind, _advanced(layout, blocks, changes, {}))
    window = jnp.concatenate([*entries, *(x[:, None] for x in anchors)], 1)
    checks = jnp.isfinite(entries.high) & fitting[:, None], jnp.isfinite(blocks.high)
    holds &= jnp.concatenate([x.ravel() for x in checks]).all()
    is_moving = jnp.array(True)
    if layout.resting:  # A step that only accumulates takes no place in the record.
        gains = [now(x) for drift in dynamics.drifts for x in drift.gains.values()]
        is_moving = jnp.any(jnp.stack([*changes.values(), *gains]) != 0)
    part = History(clock + is_moving, window, jnp.concatenate(blocks, 1), tuple(all_offsets))
    return Window(start, part), holds


def commit(history: History, window: Window, is_kept: Array) -> History:
    """The history with the new step in it, or else an empty one."""
    # Depending on `is_kept` orders this write after every read, so XLA makes no copy.
    part, entries = window.part, jnp.where(is_kept, window.part.entries, 0)
    entries = lax.dynamic_update_slice_in_dim(history.entries, entries, window.start, 0)
    return part._replace(clock=jnp.where(is_kept, part.clock, 0), entries=entries)


def _or_identity(layout: HistoryLayout, is_kept: Array, maps: Maps) -> Maps:
    identity = np.zeros(maps.high.shape[1], layout.dtype)
    identity[: len(layout.links)] = [target == source for target, source in layout.links]
    return Maps(jnp.where(is_kept, maps.high, identity[None]), jnp.where(is_kept, maps.low, 0))


def _advanced(
    layout: HistoryLayout,
    maps: Maps,
    changes: Mapping[tuple[int, int], Array],
    added: Mapping[tuple[int, int], Array],
) -> Maps:
    """Compose every map with one more step."""
    columns = {key: at for key, at in layout.columns.items() if at.stop <= maps.high.shape[1]}

    def change_of(coefficients: Array, added: Mapping[tuple[int, int], Array]) -> Array:
        parts = []
        for (target, channel), at in columns.items():
            part = added.get((target, channel), jnp.zeros_like(coefficients[:, at]))
            for (to, source), change in changes.items():
                if to == target and (source, channel) in columns:
                    part = part + change * coefficients[:, columns[source, channel]]
            parts.append(part)
        return jnp.concatenate(parts, axis=1)

    return maps.plus(change_of(maps.high, added) + change_of(maps.low, {}))


def _log_size(grid: Grid, left: Array, scale_left: Array) -> Array:
    """Bounds a drift, relative to its start, once its source and its curve's leaf have decayed."""
    growth = jnp.maximum(grid.power * grid.slope * jnp.log(scale_left), 0)
    return jnp.where(
        left == 0, -jnp.inf, jnp.log(jnp.abs(left)) + jnp.nan_to_num(growth, nan=jnp.inf)
    )


def _interpolation(grid: Grid, place: Array) -> Array:
    """The weight of each point of the grid in the curve's value at each `place`."""
    gaps = place[:, None] - grid.points.astype(place.dtype)[None]
    weights = grid.barycentric_weights.astype(place.dtype)[None] / jnp.where(gaps == 0, 1e-20, gaps)
    # Taking half the slope out keeps rounding small at both the flat end and the steep end.
    return weights / weights.sum(1, keepdims=True) * jnp.exp(gaps * (grid.slope / 2))
