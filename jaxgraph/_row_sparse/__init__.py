"""The row-sparse array, and the handling of row ids that its clients share."""

from ._array import RowSparse
from ._ids import as_ids, distinct, per_row, put_rows, sum_rows, take_rows

__all__ = ["RowSparse", "as_ids", "distinct", "per_row", "put_rows", "sum_rows", "take_rows"]
