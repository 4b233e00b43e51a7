"""Gradients that are as small as the rows looked up."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgraph._core.trace import check_callable
from jaxgraph._errors import GraphError
from jaxgraph._jax.fence import fenced, prefetch
from jaxgraph._jax.meshes import typed_sharding
from jaxgraph._jax.source import current_line, short
from jaxgraph._row_sparse import RowSparse, distinct, split_like, sum_rows

from ._loss import TracedLoss
from ._parameters import Skeleton, as_dense
from ._report import TableReport, write_report


def value_and_grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> "ValueAndGrad":
    """Like `jax.value_and_grad`, but a parameter that is only looked up gets a `RowSparse`.

    What Flax nnx does not count as a parameter, such as a batch statistic, gets zeros.
    The result has a method `report(*args)`, which says why any other table stays dense.

    >>> loss = lambda table, ids: table[ids].sum()
    >>> value, grad = value_and_grad(loss)(jnp.ones((1000, 2)), jnp.array([7, 3, 7]))
    >>> grad
    RowSparse(float32[1000, 2], capacity=3, rows=[3, 7])
    >>> grad[7].tolist()
    [2.0, 2.0]
    """
    check_callable(fun)
    return ValueAndGrad(fun, argnums, has_aux)


class ValueAndGrad:
    def __init__(self, fun: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool):
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._has_aux = fun, has_aux
        self._is_single = not isinstance(argnums, Iterable)
        try:
            given = argnums if isinstance(argnums, Iterable) else (argnums,)
            self._argnums = tuple(map(operator.index, given))
        except TypeError:
            raise GraphError(
                f"argnums={argnums!r} at {short(current_line())} is not a position. Pass an "
                "integer or a tuple of integers, as to jax.value_and_grad."
            ) from None

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        traced, skeleton, trained = self._trace(args, kwargs)
        tables = traced.tables
        for table in tables:
            if any(typed_sharding(trained[table]).spec[:1]):
                raise GraphError(
                    f"{skeleton.names[table]}, passed at {short(current_line())}, has its rows "
                    "split along an Explicit axis, which sparse.value_and_grad cannot follow. "
                    "Use sparse.Trainer, or a mesh with Auto axes."
                )

        def read(table: int, ids: Array) -> tuple[Array, Array]:
            array = trained[table]
            return (array[ids], ids) if isinstance(array, RowSparse) else _read(array, ids)

        dense = [None if number in tables else as_dense(x) for number, x in enumerate(trained)]
        loss = traced.on_rows(tables, dense, lambda table, ids: read(table, ids)[0])
        rows, reads = {}, {}
        for table in tables:
            ids, has_gradient = map(jnp.concatenate, zip(*loss.reads(table), strict=True))
            found, ids = read(table, ids)
            rows[table] = split_like(found, [part.ids for part in loss.reads(table)])
            reads[table] = ids, has_gradient
        result, grads = loss.value_and_grad(rows)
        leaves: list[Any] = [grads[number] for number in range(len(trained))]
        for table, (ids, has_gradient) in reads.items():
            shape, dtype = trained[table].shape, traced.dtype_of(table)
            unique, slots = distinct(jnp.where(has_gradient, ids, shape[0]), shape[0])
            slots = jnp.where(has_gradient, slots, len(unique))
            summed = sum_rows(jnp.concatenate(grads[table]), slots, len(unique))
            leaves[table] = RowSparse(summed.astype(dtype), unique, shape)
        # Zeros keep the structure of the model, which optax needs. One empty slot costs no table.
        zeros = [
            RowSparse.empty(x.shape, x.dtype, 1) if is_table else jnp.zeros(x.shape, x.dtype)
            for x, is_table in zip(skeleton.buffers.values(), traced.buffer_is_table(), strict=True)
        ]
        by_argument = skeleton.trainable(leaves, zeros)
        return result, by_argument[0] if self._is_single else by_argument

    def report(self, *args: Any, **kwargs: Any) -> TableReport:
        """Which parameters get row-sparse gradients for these arguments, and why others do not."""
        traced, skeleton, _ = self._trace(args, kwargs)
        return write_report(skeleton, traced.tables, traced.obstacles)

    def _trace(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[TracedLoss, Skeleton, list[Any]]:
        positions = [n % len(args) for n in self._argnums if -len(args) <= n < len(args)]
        if not positions or len(set(positions)) != len(self._argnums):
            raise GraphError(
                f"The call at {short(current_line())} has {len(args)} positional arguments, but "
                f"argnums is {self._argnums}. Pass each of those by position, and name it once."
            )

        def loss(chosen: Sequence[Any]) -> Any:
            given = dict(enumerate(args)) | dict(zip(positions, chosen, strict=True))
            return self._fun(*given.values(), **kwargs)

        names = ["params"] if self._is_single else [f"args[{n}]" for n in positions]
        skeleton, trained, carried = Skeleton.split(tuple(args[n] for n in positions), names)
        traced = TracedLoss(loss, self._has_aux, skeleton, trained, carried)
        return traced, skeleton, trained


@jax.jit
def _read(table: Array, ids: Array) -> tuple[Array, Array]:
    """The rows, and ids that depend on the read, so that the caller can update in place."""
    ids += prefetch([table], ids) // 2  # Adds zero, and makes the read wait for the prefetch.
    # A count taken from the ids would make vmap give every example its own copy of the table.
    count = (table[(slice(1),) * table.ndim] == 0).sum()
    return fenced(lambda: (table.at[ids].get(mode="clip"), ids), count)
