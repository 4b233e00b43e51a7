"""Running a step's update on some rows of a table, with the result of running it on all.

`rowwise` proves that it treats rows independently. `idle` derives what it does to a row with a
zero gradient, in the algebra of `forms`, and `dynamics` and `plan` find the closed form. `layout`
sizes a record of idle steps, `history` and `gram` keep it, and `catch_up` applies it to rows
that `packing` has stored side by side. `update`
takes a step.
"""

from .catch_up import Ledger, Shard, new_ledger
from .layout import HistoryLayout
from .plan import TablePlan
from .rowwise import RowWise, SomeRows
from .tables import Tables, reduce
from .update import ShardStep, Touched, zero_gradients

__all__ = [
    "HistoryLayout",
    "Ledger",
    "RowWise",
    "Shard",
    "ShardStep",
    "SomeRows",
    "TablePlan",
    "Tables",
    "Touched",
    "new_ledger",
    "reduce",
    "zero_gradients",
]
