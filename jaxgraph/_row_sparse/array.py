"""The RowSparse class: its storage, indexing and arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxgraph._display import html_table, text_table
from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short

from . import convert, show
from .format import check_format, check_sizes, checked_capacity, checked_shape, in_order, resized
from .ids import as_ids, distinct, from_start, per_row, put_rows, sum_rows, take_rows
from .mixing import check_elementwise
from .seal import is_label, refuse_optax, reseal, seal, unseal


@jax.tree_util.register_pytree_with_keys_class
class RowSparse:
    """An array of the given `shape` that is zero but for the rows `indices`, which hold `values`.

    The number of slots, its capacity, is static, so it works under jit, scan and vmap. A slot
    whose index is `shape[0]` is empty. Rows that repeat are added. `indices=None` stores every row.

    >>> x = RowSparse([[1.0, 2.0], [3.0, 4.0]], [2, 0], shape=(3, 2))
    >>> (2 * x).todense().tolist()
    [[6.0, 8.0], [0.0, 0.0], [2.0, 4.0]]
    """

    __slots__ = ("_ids", "_shape", "_values")
    __array_ufunc__ = None  # NumPy then leaves `array + x` to __radd__.
    __iter__ = None

    def __init__(self, values: Any, indices: Any, shape: Sequence[int]) -> None:
        self._shape = checked_shape(shape)
        self._values = jnp.asarray(values)
        ids = None if indices is None else as_ids(indices, self._shape[0])
        check_sizes(self._values, ids, self._shape)
        self._ids = None if ids is None else seal(ids)

    @classmethod
    def fromdense(cls, dense: ArrayLike, *, capacity: int | None = None) -> RowSparse:
        """Store the rows that are not all zero. Under jit, `capacity` must be given."""
        return cls(*convert.from_dense(jnp.asarray(dense), capacity))

    @classmethod
    def from_jax_sparse(cls, matrix: Any) -> RowSparse:
        """Convert a `BCOO` or `BCSR` of `jax.experimental.sparse`."""
        return cls(*convert.from_jax_sparse(matrix)).sum_duplicates()

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: DTypeLike = float, capacity: int = 0) -> RowSparse:
        """All zeros, with no row stored."""
        rows, *row_shape = checked_shape(shape)
        capacity = checked_capacity(capacity)
        return cls(jnp.zeros((capacity, *row_shape), dtype), jnp.full(capacity, rows), shape)

    @classmethod
    def full(cls, shape: Sequence[int], value: Any, dtype: DTypeLike | None = None) -> RowSparse:
        """Every row stored and set to `value`."""
        if isinstance(value, str | bytes):
            raise GraphError(
                f"value={value!r} at {short(current_line())} is not a number. Call float on it."
            )
        return cls(jnp.full(checked_shape(shape), value, dtype), None, shape)

    @classmethod
    def zeros(cls, shape: Sequence[int], dtype: DTypeLike = float) -> RowSparse:
        """Every row stored and set to zero. `empty` stores none."""
        return cls.full(shape, 0, dtype)

    @classmethod
    def ones(cls, shape: Sequence[int], dtype: DTypeLike = float) -> RowSparse:
        """Every row stored and set to one."""
        return cls.full(shape, 1, dtype)

    @classmethod
    def from_initializer(
        cls, init: Callable[..., Array], key: Array, shape: Sequence[int], **options: Any
    ) -> RowSparse:
        """Fill every row from one of `jax.nn.initializers` or a sampler of `jax.random`.

        >>> RowSparse.from_initializer(jax.random.gamma, jax.random.key(0), (5, 2), a=2.0).capacity
        5
        """
        return cls(init(key, shape=checked_shape(shape), **options), None, shape)

    @property
    def values(self) -> Array:
        """One row for each slot."""
        return self._values

    @property
    def indices(self) -> Array:
        """The row that each slot holds, as int32; `shape[0]` for an empty slot."""
        if self._ids is None:
            every = jnp.arange(self._shape[0], dtype=jnp.int32)
            return jnp.broadcast_to(every, (*self._batch_shape, self._shape[0]))
        return unseal(self._ids)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._values.dtype

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self._values.shape[-self.ndim]

    @property
    def at(self) -> At:
        """`x.at[:].set(2.0)` assigns every row; `x.at[ids].set(rows)` and `.add(rows)` some."""
        return At(self)

    def todense(self) -> Array:
        ids = self._row_ids()
        return self._values if self._is_full else sum_rows(self._values, ids, self._shape[0])

    def to_bcoo(self) -> Any:
        """A `jax.experimental.sparse.BCOO` with one sparse axis and dense rows."""
        summed = self.sum_duplicates()
        return convert.to_bcoo(summed.values, summed.indices, self._shape)

    def to_bcsr(self) -> Any:
        """A `jax.experimental.sparse.BCSR` that holds every element of the stored rows."""
        summed = self.sum_duplicates()
        return convert.to_bcsr(summed.values, summed.indices, self._shape)

    def astype(self, dtype: DTypeLike) -> RowSparse:
        summed = self.sum_duplicates()
        return summed._with_values(summed.values.astype(dtype))

    def sum_duplicates(self, *, capacity: int | None = None) -> RowSparse:
        """The same array with each row once, in rising order, and then the empty slots.

        A `capacity` too small for the rows is an error; under jit it makes every value NaN.
        """
        self._refuse_stack()
        if self._is_full and capacity is None:
            return self
        values, ids = in_order(self._values, self._row_ids(), self._shape[0])
        if capacity is not None:
            values, ids = resized(values, ids, self._shape[0], checked_capacity(capacity))
        return self._with_rows(values, ids)

    def retain(self, ids: Any) -> RowSparse:
        """Keep the rows `ids` and the shape. All other rows become zero."""
        rows = self._shape[0]
        wanted, _ = distinct(self._ids_at(ids).ravel(), rows)
        if not self._is_full:
            stored = jnp.isin(wanted, self._row_ids(), method="binary_search")
            wanted = jnp.sort(jnp.where(stored, wanted, rows))[: self.capacity]
        return self._with_rows(self[wanted], wanted)

    def check_format(self) -> None:
        """Raise ValueError unless the indices rise strictly, are in range, and fill from the front.

        It reads the indices, so it cannot run under jit.
        """
        self._refuse_stack()
        check_format(self._values, self.indices, self._shape[0])

    def apply(self, f: Callable[[Array], Array]) -> RowSparse:
        """Apply an elementwise function for which f(0) is 0."""
        check_elementwise(f, self._shape[1:], self.dtype)
        summed = self.sum_duplicates()
        return summed._with_values(f(summed.values))

    def sum(self) -> Array:
        """The sum of all elements."""
        return self.sum_duplicates().values.sum()

    def __getitem__(self, ids: Any) -> Array:
        """The dense rows at `ids`. Rows that are not stored, or out of range, read as zeros."""
        ids, summed = self._ids_at(ids), self.sum_duplicates()
        if summed._is_full or summed.capacity == 0:
            return take_rows(summed.values, ids)
        slots = jnp.searchsorted(summed.indices, ids)
        found = summed.indices.at[slots].get(mode="clip") == ids
        return take_rows(summed.values, jnp.where(found, slots, summed.capacity))

    def __add__(self, other: Any) -> Any:
        return _add(self, other)

    def __sub__(self, other: Any) -> Any:
        return _subtract(self, other)

    def __rsub__(self, other: Any) -> Any:
        return _subtract(other, self)

    def __mul__(self, other: Any) -> RowSparse:
        return _scale(self, other, operator.mul)

    def __truediv__(self, other: Any) -> RowSparse:
        return _scale(self, other, operator.truediv)

    def __pow__(self, exponent: float) -> RowSparse:
        return self.apply(lambda values: values**exponent)

    def __neg__(self) -> RowSparse:
        return self._with_values(-self._values)

    def __abs__(self) -> RowSparse:
        return self.apply(jnp.abs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A RowSparse never turns dense by itself. Call .todense().")

    def __repr__(self) -> str:
        return show.describe(self._values, self._ids, self._shape)

    def __str__(self) -> str:
        lines = show.slot_lines(self._values, self._ids, self._shape)
        return repr(self) + ("\n" + text_table([show.HEADER, *lines]) if lines else "")

    def _repr_html_(self) -> str:
        lines = show.slot_lines(self._values, self._ids, self._shape)
        return html_table(repr(self), show.HEADER, lines)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._values, None if self._is_full else self.indices, self._shape)

    def tree_flatten_with_keys(self) -> tuple[tuple[Any, ...], tuple[int, ...]]:
        refuse_optax()
        key = jax.tree_util.GetAttrKey
        return ((key("values"), self._values), (key("indices"), self._ids)), self._shape

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[int, ...]]:
        refuse_optax()
        return (self._values, self._ids), self._shape

    @classmethod
    def tree_unflatten(cls, shape: tuple[int, ...], leaves: Sequence[Any]) -> RowSparse:
        if is_label(leaves[0]):
            return leaves[0]  # type: ignore[no-any-return]
        array = object.__new__(cls)
        array._shape, array._values, array._ids = shape, leaves[0], reseal(leaves[1])
        return array

    @property
    def _is_full(self) -> bool:
        return self._ids is None

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        """The axes that vmap or scan stacked in front."""
        return self._values.shape[: -self.ndim]

    def _row_ids(self) -> Array:
        """The indices as they take effect, all within 0 to `shape[0]`."""
        self._refuse_stack()
        return from_start(self.indices, self._shape[0])

    def _ids_at(self, index: Any) -> Array:
        rows = self._shape[0]
        if isinstance(index, slice):
            return jnp.arange(*index.indices(rows), dtype=jnp.int32)
        if isinstance(index, tuple):
            raise TypeError("A RowSparse is indexed by rows alone. Write x[ids][:, columns].")
        return from_start(as_ids(index, rows), rows)

    def _refuse_stack(self) -> None:
        if self._batch_shape:
            raise ValueError(
                f"This is a stack of {self._batch_shape} RowSparse arrays, as vmap and scan return "
                "them. Map over it, as in jax.vmap(RowSparse.todense)(stack)."
            )

    def _with_values(self, values: Array) -> RowSparse:
        return self.tree_unflatten(self._shape, (values, self._ids))

    def _with_rows(self, values: Array, ids: Array | None) -> RowSparse:
        return RowSparse(values, ids, self._shape)


def is_row_sparse(node: Any) -> bool:
    return isinstance(node, RowSparse)


@dataclass(frozen=True)
class At:
    array: RowSparse

    def __getitem__(self, index: Any) -> RowsAt:
        everything = index is Ellipsis or (isinstance(index, slice) and index == slice(None))
        return RowsAt(self.array, None if everything else self.array._ids_at(index))


@dataclass(frozen=True)
class RowsAt:
    array: RowSparse
    ids: Array | None

    def set(self, value: Any) -> RowSparse:
        """A copy in which the selected rows are stored and equal `value`."""
        array, rows = self.array, self.array.shape[0]
        if self.ids is None and isinstance(value, RowSparse) and value.shape == array.shape:
            return value.astype(array.dtype)
        values = self._broadcast(value)
        if self.ids is None:
            return array._with_rows(values, None)
        ids = self.ids.ravel()
        if array._is_full:
            return array._with_values(put_rows(array.values, ids, values))
        unique, slots = distinct(jnp.concatenate([array._row_ids(), ids]), rows)
        merged = put_rows(array[unique], slots[array.capacity :], values)
        stored = per_row(unique < rows, merged)
        return array._with_rows(jnp.where(stored, merged, jnp.zeros_like(merged)), unique)

    def add(self, value: Any) -> RowSparse:
        """A copy in which the selected rows are stored and have `value` added."""
        ids = None if self.ids is None else self.ids.ravel()
        total: RowSparse = self.array + self.array._with_rows(self._broadcast(value), ids)
        return total

    def _broadcast(self, value: Any) -> Array:
        rows, *row_shape = self.array.shape
        lead = (rows,) if self.ids is None else self.ids.shape
        values = jnp.broadcast_to(jnp.asarray(value, self.array.dtype), (*lead, *row_shape))
        return values if self.ids is None else values.reshape(self.ids.size, *row_shape)


def _add(array: RowSparse, other: Any) -> RowSparse | Array:
    if not isinstance(other, RowSparse):
        dense = _broadcastable(other, array.shape)
        total = jnp.broadcast_to(dense.astype(jnp.result_type(dense, array.values)), array.shape)
        summed = array.sum_duplicates()
        return total.at[summed.indices].add(summed.values.astype(total.dtype), mode="drop")
    _check_same_shape(array, other)
    if array._is_full:
        return array._with_values(array.todense() + other)
    if other._is_full:
        return _add(other, array)
    ids = jnp.concatenate([array._row_ids(), other._row_ids()])
    return array._with_rows(jnp.concatenate([array.values, other.values]), ids).sum_duplicates()


def _subtract(left: Any, right: Any) -> Any:
    """Promote before negating, or an unsigned operand would wrap around."""
    left, right = (x if isinstance(x, RowSparse) else jnp.asarray(x) for x in (left, right))
    dtype = jnp.result_type(*(x.values if isinstance(x, RowSparse) else x for x in (left, right)))
    negated = -(right if right.dtype == dtype else right.astype(dtype))
    return _add(left, negated) if isinstance(left, RowSparse) else _add(negated, left)


def _scale(array: RowSparse, other: Any, op: Callable[[Array, Array], Array]) -> RowSparse:
    """Multiply or divide the stored rows by the matching rows of `other`."""
    summed = array.sum_duplicates()
    ids = summed.indices
    if isinstance(other, RowSparse):
        if op is not operator.mul:
            raise TypeError("Dividing by a RowSparse divides by its zeros. Call .todense() on it.")
        _check_same_shape(array, other)
        factor = other[ids]
    else:
        factor = _broadcastable(other, array.shape)
        if factor.ndim == array.ndim and len(factor) > 1:
            factor = take_rows(factor, ids)
    stored = per_row(ids < array.shape[0], summed.values)
    # A factor of one keeps empty slots, and their gradients, free of 0 / 0.
    return summed._with_values(op(summed.values, jnp.where(stored, factor, True)))


def _broadcastable(other: Any, shape: tuple[int, ...]) -> Array:
    dense = jnp.asarray(other)
    sizes = zip(reversed(dense.shape), reversed(shape), strict=False)
    if dense.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"Shape {dense.shape} does not broadcast to the RowSparse's {shape}.")
    return dense


def _check_same_shape(left: RowSparse, right: RowSparse) -> None:
    if left.shape != right.shape:
        raise ValueError(f"The RowSparse arrays differ in shape: {left.shape} and {right.shape}.")


def _unpickle(values: Array, ids: Array | None, shape: tuple[int, ...]) -> RowSparse:
    return RowSparse.tree_unflatten(shape, (values, None if ids is None else seal(ids)))
