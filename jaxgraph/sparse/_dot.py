"""Products of a compressed sparse matrix with a table."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgraph._row_sparse import RowSparse, per_row, sum_rows, take_rows


def dot(matrix: Any, table: Any, *, transpose: bool = False) -> Any:
    """`matrix @ table` for a SciPy CSR or JAX BCSR matrix and a dense or row-sparse table.

    The product is dense. It reads the table by lookup, so `sparse.value_and_grad` and `Trainer`
    give the table a row-sparse gradient. With `transpose=True`, or for the `.T` of a SciPy CSR
    matrix, it is the transposed product, and the result is a `RowSparse`.

    >>> from scipy.sparse import csr_array
    >>> bags = csr_array([[0.0, 2.0, 0.0], [0.0, 1.0, 1.0]])
    >>> dot(bags, jnp.array([1.0, 10.0, 100.0])).tolist()
    [20.0, 110.0]
    >>> dot(bags.T, jnp.ones((2, 4)))
    RowSparse(float32[3, 4], capacity=3, rows=[1, 2])
    """
    if is_scipy(matrix) and matrix.format == "csc":
        matrix, transpose = matrix.T, not transpose
    data, rows, columns = _entries(matrix)
    height, width = matrix.shape
    if transpose:
        rows, columns, height, width = columns, rows, width, height
    if not isinstance(table, RowSparse):
        table = jnp.asarray(table)
    if table.shape[:1] != (width,):
        raise ValueError(
            f"A matrix of shape {(height, width)} needs a table with {width} rows, "
            f"but the table has shape {table.shape}."
        )
    looked_up = table[columns] if isinstance(table, RowSparse) else take_rows(table, columns)
    terms = per_row(data, looked_up) * looked_up
    if transpose:
        return RowSparse(terms, rows, (height, *table.shape[1:])).sum_duplicates()
    return sum_rows(terms, rows, height)


def is_scipy(value: Any) -> bool:
    return hasattr(value, "tocsr")


def as_jit_argument(matrix: Any) -> Any:
    """A SciPy matrix as a BCSR, padded so that batches of about the same size compile once."""
    from jax.experimental.sparse import BCSR  # Slow to import, and few programs need it.

    csr = matrix.tocsr()
    grain = 1 << max(int(csr.nnz).bit_length() - 3, 4)
    padding = (0, -csr.nnz % grain)
    data = np.pad(csr.data[: csr.nnz], padding)
    columns = np.pad(csr.indices[: csr.nnz], padding, constant_values=csr.shape[1])
    parts = jax.device_put((data, columns.astype(np.int32), csr.indptr.astype(np.int32)))
    return BCSR(parts, shape=csr.shape)


def _entries(matrix: Any) -> tuple[Array, Array, Array]:
    """The value, row and column of each entry. Padding is zero, and out of range on both axes."""
    if is_scipy(matrix) and matrix.ndim == 2:
        coo = matrix.tocoo()
        return jnp.asarray(coo.data), jnp.asarray(coo.row), jnp.asarray(coo.col)
    if not hasattr(matrix, "indptr"):
        raise TypeError(
            f"sparse.dot takes a SciPy CSR or a JAX BCSR matrix first, but got "
            f"{type(matrix).__name__}. Convert it with BCSR.fromdense or BCSR.from_bcoo."
        )
    if len(matrix.shape) != 2 or matrix.data.ndim != 1:
        raise ValueError(
            f"sparse.dot takes a matrix with two sparse axes, but got shape {matrix.shape}. "
            "Use jax.vmap for a batch of matrices."
        )
    height, width = matrix.shape
    rows = jnp.searchsorted(matrix.indptr, jnp.arange(len(matrix.data)), side="right") - 1
    columns = matrix.indices.astype(jnp.int32)
    real = (rows < height) & (columns < width)
    data = jnp.where(real, matrix.data, jnp.zeros_like(matrix.data))
    return data, jnp.where(real, rows, height), jnp.where(real, columns, width)
