"""Running a stock optax update on some rows of a table, with the result of running it on all.

`traced` traces the update. `rowwise` proves that it treats rows independently. `idle` derives
what it does to a row with a zero gradient, in the algebra of `forms`. `layout` sizes a record of
those idle steps, `history` keeps it, and `catch_up` applies it. `table` takes a step.
`buffers` keeps the optimizer away from what is not trained.
"""

from .buffers import Optimizer
from .catch_up import Ledger, all_rows, new_ledger, read_touched
from .layout import HistoryLayout
from .table import TablePlan, TableStep, Touched, combine_shards
from .traced import TracedUpdate, initial_state

__all__ = [
    "HistoryLayout",
    "Ledger",
    "Optimizer",
    "TablePlan",
    "TableStep",
    "Touched",
    "TracedUpdate",
    "all_rows",
    "combine_shards",
    "initial_state",
    "new_ledger",
    "read_touched",
]
