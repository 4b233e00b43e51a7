"""The row-sparse array, and the handling of row ids that its clients share."""

from ._array import RowSparse
from ._ids import as_ids, distinct, from_start, per_row, put_rows, sum_rows, take_rows
from ._mixing import ELEMENTWISE, REDUCING, mixes_rows

__all__ = [
    "ELEMENTWISE",
    "REDUCING",
    "RowSparse",
    "as_ids",
    "distinct",
    "from_start",
    "mixes_rows",
    "per_row",
    "put_rows",
    "sum_rows",
    "take_rows",
]
