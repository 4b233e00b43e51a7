"""The sizes of the record of idle steps that is kept for one table.

These choices only set the speed. Each step checks that the record can hold it to the precision
of the dtype, and visits every row if it cannot.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgraph._jax.meshes import SHARDINGS
from jaxgraph._jax.types import dtype_of, shape_of

from .dynamics import Drift, Dynamics
from .packing import Packing
from .rowwise import RowWise

_SHORTEST_BLOCK, _LONGEST_BLOCK = 128, 4096
_LONGEST_HISTORY = 65536
# One step of history for this many rows keeps it to a few words a row.
_ROWS_PER_STEP = 16


@dataclass(frozen=True)
class Grid:
    """Sums a drift over any number of idle steps with a few evaluations of its curve.

    From step to step a curve changes only in its scale, and it is smooth in the logarithm of
    that. So each step's curve is interpolated between fixed Chebyshev points, and the record
    keeps one running weight for each point.
    """

    source: int
    leaf: int
    power: float
    exponents: tuple[float, ...]
    targets: tuple[int, ...]
    low: float
    high: float
    """The range of the log of the scale, relative to the first idle step."""
    size: int

    @property
    def points(self) -> Any:
        return (self.high + self.low + (self.high - self.low) * np.cos(self._angles)) / 2

    @property
    def barycentric_weights(self) -> Any:
        return np.sin(self._angles) * (-1.0) ** np.arange(self.size)

    @property
    def slope(self) -> float:
        """The steepest that the curve can be, as a power of its scale."""
        return math.prod(self.exponents)

    @property
    def _angles(self) -> Any:
        return (np.arange(self.size) + 0.5) * np.pi / self.size


@dataclass(frozen=True)
class HistoryLayout:
    watched: tuple[int, ...]
    """The leaves that must be finite for idle rows to follow the closed form."""
    changes: tuple[tuple[int, int], ...]
    links: tuple[tuple[int, int], ...]
    """The pairs (target, source) of leaves that are joined after any number of steps."""
    grids: tuple[Grid, ...]
    block: int
    blocks: int
    dtype: Any
    squared: tuple[int, ...]
    """The leaves whose inner products over all rows are kept."""
    resting: tuple[int, ...]
    """The leaves that are zero in all rows but those that the ledger lists as pending."""
    is_swept: bool
    """Every step runs on all rows, so there is no record at all."""
    packing: Packing
    """Of the leaves and, if there are `links`, of the step at which each row was stored."""

    @property
    def steps(self) -> int:
        return self.block * self.blocks

    @cached_property
    def columns(self) -> dict[tuple[int, int], slice]:
        """The columns of an entry for each (target, channel). Grid g is channel -1 - g."""
        widths = dict.fromkeys(self.links, 1)
        for number, grid in enumerate(self.grids):
            widths |= {(target, -1 - number): grid.size for target in grid.targets}
        ends = itertools.accumulate(widths.values())
        return {key: slice(end - widths[key], end) for key, end in zip(widths, ends, strict=True)}

    @property
    def width(self) -> int:
        return max((columns.stop for columns in self.columns.values()), default=0)


def swept_layout(plan: RowWise) -> HistoryLayout:
    return HistoryLayout((), (), (), (), 0, 0, None, (), (), True, _packing(plan, (), False))


def _packing(plan: RowWise, stamps: Sequence[Any], is_joined: bool) -> Packing:
    shapes = *(shape_of(leaf)[plan.rank :] for leaf in plan.before), *(() for _ in stamps)
    return Packing(shapes, (*map(dtype_of, plan.before), *stamps), is_joined)


def plan_layout(
    plan: RowWise, dynamics: Dynamics, typical: Dynamics, rows: int, is_joined: bool
) -> HistoryLayout:
    """For a shard of so many `rows`. `typical` has the rates of a step that moves idle rows."""
    involved = dynamics.moving | {source for _, source in dynamics.changes}
    involved.update(leaf for drift in dynamics.drifts for leaf in (drift.source, drift.curve.leaf))
    links = {(leaf, leaf) for leaf in involved}
    for _ in involved:
        links |= {(t, s) for t, middle in dynamics.changes for m, s in links if m == middle}
    dtype = jnp.result_type(
        jnp.float32, *(dtype_of(plan.before[leaf]) for leaf in involved | dynamics.squared)
    )
    digits = -math.log(jnp.finfo(dtype).eps)
    grids, block = [], _SHORTEST_BLOCK
    for drift in dynamics.drifts:
        terms, span = _reach(drift, typical, digits)
        targets = sorted({target for target, source in links if source in drift.gains})
        grids.append(_grid(drift, tuple(targets), span, digits))
        block = max(block, terms)
    blocks = max(4, min(rows // _ROWS_PER_STEP, _LONGEST_HISTORY) // block)
    return HistoryLayout(
        _watched(plan),
        tuple(dynamics.changes),
        tuple(sorted(links)),
        tuple(grids),
        block,
        blocks,
        dtype,
        tuple(sorted(dynamics.squared)),
        dynamics.resting,
        False,
        _packing(plan, [dtype] * bool(links), is_joined),
    )


def _reach(drift: Drift, dynamics: Dynamics, digits: float) -> tuple[int, float]:
    """How many steps a drift lasts, and how far the log of its curve's scale falls meanwhile."""
    curve = drift.curve
    rate, scale_rate = dynamics.rate_of(drift.source), dynamics.rate_of(curve.leaf)
    if rate is None or scale_rate is None:
        return round(16 * digits), digits * curve.power
    fading = -math.log(max(abs(rate), 1e-30)) - max(curve.slope * math.log(scale_rate), 0)
    terms = min(math.ceil(digits / fading) + 2, _LONGEST_BLOCK)
    # A running average's bias correction changes by up to the number of steps that it averages.
    correction = math.log(terms / max(1, terms * (1 - scale_rate)))
    return terms, min(correction - terms * math.log(scale_rate), digits) * curve.power


def _grid(drift: Drift, targets: tuple[int, ...], span: float, digits: float) -> Grid:
    curve, margin = drift.curve, 0.05
    powers = np.abs(np.cumprod(curve.exponents))
    # The curve has no pole within this distance of the real axis, which sets the convergence.
    strip = math.pi / powers[:-1].max(initial=1)
    half = span / 2 + margin
    size = math.ceil((digits + half * powers[-1] / 2) / math.asinh(strip / half)) + 1
    low = -span - margin
    return Grid(drift.source, curve.leaf, curve.power, curve.exponents, targets, low, margin, size)


def _watched(plan: RowWise) -> tuple[int, ...]:
    def original(value: Any) -> Any:
        node = plan.step.index.producer(value)
        is_same = node and node.op in (*SHARDINGS, "convert_element_type")
        if node and is_same and dtype_of(node.inputs[0]) == dtype_of(value):
            return original(node.inputs[0])
        return value

    # Merely adding the update to the table is right for infinite entries too.
    last = plan.step.index.producer(original(plan.after[0]))
    terms = last.inputs if last and last.op in ("add", "sub") else ()
    updates = [v for v in terms if original(v) is not plan.before[0]]
    updates = updates if len(updates) == 1 else []
    reduced = [node.inputs[0] for node in plan.reductions]
    read = plan.leaves_behind([*(updates or plan.after[:1]), *plan.after[1:], *reduced])
    return tuple(
        leaf
        for leaf, var in enumerate(plan.before)
        if var in read and jnp.issubdtype(dtype_of(var), jnp.inexact)
    )
