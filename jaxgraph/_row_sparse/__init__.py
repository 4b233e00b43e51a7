"""The row-sparse array, and the handling of row ids that its clients share."""

from ._array import RowSparse
from ._ids import distinct, per_row, put_rows, sum_rows, take_rows

__all__ = ["RowSparse", "distinct", "per_row", "put_rows", "sum_rows", "take_rows"]
