"""Whether a table's step is faster sparse or dense.

The figures are nanoseconds, fitted to `python -m benchmarks.sparse_sizes` on a CPU. Those for an
accelerator are worked out from its bandwidth and its time to launch a kernel.
"""

import math
from typing import NamedTuple

from jaxgraph._jax.tracing import default_platform
from jaxgraph._jax.types import shape_of

from ._optimizer import RowWise, TablePlan


class _Prices(NamedTuple):
    cached: float
    """For each number that a dense step reads and writes, while they fit in the cache."""
    streamed: float
    cache_bytes: int
    step: float
    """For having a sparse table at all."""
    history: float
    """For recording a step, if idle rows change."""
    id: float
    """For finding the distinct ids, for each id."""
    row: float
    """For gathering and scattering one row of one leaf."""
    number: float
    point: float
    """For each number and each point of a grid, in catching up."""


_CPU = _Prices(0.25, 0.4, 2**24, 7_000, 60_000, 130, 30, 1.5, 0.25)
_ACCELERATOR = _Prices(0.002, 0.004, 2**25, 40_000, 40_000, 0.5, 0.1, 0.01, 0.002)


def dense_time(table: RowWise) -> float:
    prices = _prices()
    # The gradient is one more array, which is filled with zeros and then read.
    numbers = table.rows * (_width(table) + math.prod(shape_of(table.before[0])[table.rank :]))
    return numbers * (prices.cached if 4 * numbers < prices.cache_bytes else prices.streamed)


def sparse_time(table: RowWise, plan: TablePlan) -> float:
    """Without `overhead`, which the tables of a group share."""
    prices, layout, width = _prices(), plan.layout(table.rows), _width(table)
    points = sum(grid.size * len(grid.targets) for grid in layout.grids)
    read = prices.row * len(table.before) + width * prices.number
    read += width / len(table.before) * points * prices.point
    written = sum(table.sums.counts.get(grad, 0) for grad in table.grads)
    # A lookup and its gradient share one reading, unless a loop or an accumulation parts them.
    lists = [max(table.reads.count - table.reads.nested, written), table.reads.nested]
    if layout.resting:
        lists.append(written * (plan.period + 1) // 2)
    total = sum(count * prices.id + min(count, table.rows) * read for count in lists)
    total += (table.reads.count + written) * width / len(table.before) * prices.number / 2
    return total + (0.7 * dense_time(table) if layout.is_swept else 0)


def overhead(plan: TablePlan) -> float:
    prices, layout = _prices(), plan.layout(plan.rowwise.rows)
    records = len(layout.grids) + sum(map(bool, (layout.links, layout.squared, layout.resting)))
    return prices.step * len(plan.rowwise.before) + records * prices.history


def _width(table: RowWise) -> int:
    return sum(math.prod(shape_of(leaf)[table.rank :]) for leaf in table.before)


def _prices() -> _Prices:
    return _CPU if default_platform() == "cpu" else _ACCELERATOR
