"""Running a stock optax update on some rows of a table, with the result of running it on all.

`traced` traces the update. `rowwise` proves that it treats rows independently. `idle` derives
what it does to a row with a zero gradient, in the algebra of `forms`. `layout` sizes a record of
those idle steps, `history` keeps it, and `catch_up` applies it. `table` takes a step.
"""

from .catch_up import Ledger, all_rows, new_ledger, read_rows
from .layout import Layout
from .table import TablePlan, TableStep, run_update
from .traced import TracedUpdate

__all__ = [
    "Layout",
    "Ledger",
    "TablePlan",
    "TableStep",
    "TracedUpdate",
    "all_rows",
    "new_ledger",
    "read_rows",
    "run_update",
]
