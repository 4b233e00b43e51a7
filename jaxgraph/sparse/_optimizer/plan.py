"""The proof that a table can be updated sparsely."""

from typing import Any

from jaxgraph._core import Node

from .._report import Unproved
from .dynamics import Accumulation, Dynamics
from .layout import HistoryLayout, plan_layout, swept_layout
from .rowwise import RowWise


class TablePlan:
    """It serves all tables that have the `signature` of this one. Raises `Unproved`."""

    def __init__(self, rowwise: RowWise) -> None:
        self.rowwise = rowwise
        self.dynamics, accumulation = _dynamics(rowwise)
        self.period = accumulation.period
        """For about how many steps a row counts as touched."""
        self._typical = self.dynamics
        if accumulation.leaves:
            self._typical = Dynamics(rowwise, accumulation.leaves, accumulation.emptying)
        self.reductions = dict(self.dynamics.reductions)
        """Those that the touched rows suffice for. The step runs the others as it always did."""
        reads_all = rowwise.whole_reads or len(self.reductions) < len(rowwise.reductions)
        self.is_swept = bool(reads_all and (self.dynamics.moving or accumulation.leaves))
        """The step reads every row, and idle ones change, so it is cheapest to update them all."""
        for node in rowwise.reductions if self.is_swept else ():
            if not rowwise.needs_gradient(node.inputs[0]):
                self.reductions.pop(node, None)
            elif rowwise.leaves_behind(node.inputs):
                raise Unproved(
                    f"the step reads all of it, and this {node.op} needs every row too.", node
                )
        self.whole_reads: dict[Any, Node | None] = rowwise.whole_reads | {
            node.inputs[0]: node for node in rowwise.reductions if node not in self.reductions
        }

    def layout(self, rows: int) -> HistoryLayout:
        """For a shard of so many rows."""
        if self.is_swept:
            return swept_layout(self.rowwise)
        return plan_layout(self.rowwise, self.dynamics, self._typical, rows, not self.whole_reads)


def _dynamics(rowwise: RowWise) -> tuple[Dynamics, Accumulation]:
    """Accumulated gradients are kept track of only where no linear law covers them."""
    try:
        plain = Dynamics(rowwise)
        if not plain.squared:
            return plain, Accumulation()
    except Unproved:
        if not Accumulation.find(rowwise).leaves:
            raise
    accumulation = Accumulation.find(rowwise)
    return Dynamics(rowwise, accumulation.leaves), accumulation
