"""The RowSparse class: its storage, constructors and interface."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short

from . import _arithmetic, _convert, _indexing, _layout, _show
from ._ids import as_ids, from_start
from ._seal import refuse_optax, reseal, seal, unseal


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
        self._shape = _layout.checked_shape(shape)
        self._values = jnp.asarray(values)
        ids = None if indices is None else as_ids(indices, self._shape[0])
        _layout.check_sizes(self._values, ids, self._shape)
        self._ids = None if ids is None else seal(ids)

    @classmethod
    def fromdense(cls, dense: ArrayLike, *, capacity: int | None = None) -> RowSparse:
        """Store the rows that are not all zero. Under jit, `capacity` must be given."""
        return cls(*_convert.from_dense(jnp.asarray(dense), capacity))

    @classmethod
    def from_jax_sparse(cls, matrix: Any) -> RowSparse:
        """Convert a `BCOO` or `BCSR` of `jax.experimental.sparse`."""
        return cls(*_convert.from_jax_sparse(matrix)).sum_duplicates()

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: DTypeLike = float, capacity: int = 0) -> RowSparse:
        """All zeros, with no row stored."""
        rows, *row_shape = _layout.checked_shape(shape)
        capacity = _layout.checked_capacity(capacity)
        return cls(jnp.zeros((capacity, *row_shape), dtype), jnp.full(capacity, rows), shape)

    @classmethod
    def full(cls, shape: Sequence[int], value: Any, dtype: DTypeLike | None = None) -> RowSparse:
        """Every row stored and set to `value`."""
        if isinstance(value, str | bytes):
            raise GraphError(
                f"value={value!r} at {short(current_line())} is not a number. Call float on it."
            )
        return cls(jnp.full(_layout.checked_shape(shape), value, dtype), None, shape)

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
        return cls(init(key, shape=_layout.checked_shape(shape), **options), None, shape)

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
    def at(self) -> _indexing.At:
        """`x.at[:].set(2.0)` assigns every row; `x.at[ids].set(rows)` and `.add(rows)` some."""
        return _indexing.At(self)

    def todense(self) -> Array:
        return _convert.to_dense(self)

    def to_bcoo(self) -> Any:
        """A `jax.experimental.sparse.BCOO` with one sparse axis and dense rows."""
        return _convert.to_bcoo(self)

    def to_bcsr(self) -> Any:
        """A `jax.experimental.sparse.BCSR` that holds every element of the stored rows."""
        return _convert.to_bcsr(self)

    def astype(self, dtype: DTypeLike) -> RowSparse:
        summed = self.sum_duplicates()
        return summed._with_values(summed.values.astype(dtype))

    def sum_duplicates(self, *, capacity: int | None = None) -> RowSparse:
        """The same array with each row once, in rising order, and then the empty slots.

        A `capacity` too small for the rows is an error; under jit it makes every value NaN.
        """
        return _layout.sum_duplicates(self, capacity)

    def retain(self, ids: Any) -> RowSparse:
        """Keep the rows `ids` and the shape. All other rows become zero."""
        return _indexing.retain(self, ids)

    def check_format(self) -> None:
        """Raise ValueError unless the indices rise strictly, are in range, and fill from the front.

        It reads the indices, so it cannot run under jit.
        """
        _layout.check_format(self)

    def apply(self, f: Callable[[Array], Array]) -> RowSparse:
        """Apply an elementwise function for which f(0) is 0."""
        return _arithmetic.apply(self, f)

    def sum(self) -> Array:
        """The sum of all elements."""
        return self.sum_duplicates().values.sum()

    def __getitem__(self, ids: Any) -> Array:
        return _indexing.look_up(self, ids)

    def __add__(self, other: Any) -> Any:
        return _arithmetic.add(self, other)

    def __sub__(self, other: Any) -> Any:
        return _arithmetic.subtract(self, other, RowSparse)

    def __rsub__(self, other: Any) -> Any:
        return _arithmetic.subtract(other, self, RowSparse)

    def __mul__(self, other: Any) -> RowSparse:
        return _arithmetic.scale(self, other, operator.mul)

    def __truediv__(self, other: Any) -> RowSparse:
        return _arithmetic.scale(self, other, operator.truediv)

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
        return _layout.describe(self)

    def __str__(self) -> str:
        return _show.as_text(self)

    def _repr_html_(self) -> str:
        return _show.as_html(self)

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


def _unpickle(values: Array, ids: Array | None, shape: tuple[int, ...]) -> RowSparse:
    return RowSparse.tree_unflatten(shape, (values, None if ids is None else seal(ids)))
