"""The row-sparse array, and the handling of row ids that its clients share."""

from .array import RowSparse, is_row_sparse
from .ids import as_ids, distinct, from_start, per_row, put_rows, split_like, sum_rows, take_rows
from .mixing import mixes_rows

__all__ = [
    "RowSparse",
    "as_ids",
    "distinct",
    "from_start",
    "is_row_sparse",
    "mixes_rows",
    "per_row",
    "put_rows",
    "split_like",
    "sum_rows",
    "take_rows",
]
