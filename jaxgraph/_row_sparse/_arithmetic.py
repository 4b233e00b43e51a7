"""Arithmetic on RowSparse arrays, which stays sparse wherever zero rows stay zero."""

from __future__ import annotations

from collections.abc import Callable
from operator import mul
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from ._ids import per_row, take_rows
from ._mixing import first_mixer

if TYPE_CHECKING:
    from ._array import RowSparse


def add(array: RowSparse, other: Any) -> RowSparse | Array:
    if not isinstance(other, type(array)):
        dense = _broadcastable(other, array.shape)
        total = jnp.broadcast_to(dense.astype(jnp.result_type(dense, array.values)), array.shape)
        summed = array.sum_duplicates()
        return total.at[summed.indices].add(summed.values.astype(total.dtype), mode="drop")
    _check_same_shape(array, other)
    if array._is_full:
        return array._with_values(array.todense() + other)
    if other._is_full:
        return add(other, array)
    ids = jnp.concatenate([array._row_ids(), other._row_ids()])
    return array._with_rows(jnp.concatenate([array.values, other.values]), ids).sum_duplicates()


def subtract(left: Any, right: Any, sparse: type[RowSparse]) -> Any:
    """Promote before negating, or an unsigned operand would wrap around."""
    left, right = (x if isinstance(x, sparse) else jnp.asarray(x) for x in (left, right))
    dtype = jnp.result_type(*(x.values if isinstance(x, sparse) else x for x in (left, right)))
    negated = -(right if right.dtype == dtype else right.astype(dtype))
    return add(left, negated) if isinstance(left, sparse) else add(negated, left)


def scale(array: RowSparse, other: Any, op: Callable[[Array, Array], Array]) -> RowSparse:
    """Multiply or divide the stored rows by the matching rows of `other`."""
    summed = array.sum_duplicates()
    ids = summed.indices
    if isinstance(other, type(array)):
        if op is not mul:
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


def apply(array: RowSparse, f: Callable[[Array], Array]) -> RowSparse:
    with jax.ensure_compile_time_eval():
        of_zero = jnp.asarray(f(jnp.zeros((1, *array.shape[1:]), array.dtype)))
        if isinstance(of_zero, jax.core.Tracer):
            raise ValueError(
                "f depends on a traced value, so it is unknown whether f(0) is 0. "
                "Use the operators of RowSparse for the traced part."
            )
        if of_zero.shape != (1, *array.shape[1:]):
            raise ValueError(f"f must be elementwise, but turned one row into {of_zero.shape}.")
        if jnp.any(of_zero != 0):
            raise ValueError("f(0) is not 0, so the result is dense. Apply f to .todense().")
    stand_ins = (jax.ShapeDtypeStruct((rows, *array.shape[1:]), array.dtype) for rows in (2, 3))
    if name := first_mixer(*(jax.make_jaxpr(f)(x).jaxpr for x in stand_ins)):
        raise ValueError(f"f must be elementwise, but applies {name} along rows. Use .todense().")
    summed = array.sum_duplicates()
    return summed._with_values(f(summed.values))


def _broadcastable(other: Any, shape: tuple[int, ...]) -> Array:
    dense = jnp.asarray(other)
    sizes = zip(reversed(dense.shape), reversed(shape), strict=False)
    if dense.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"Shape {dense.shape} does not broadcast to the RowSparse's {shape}.")
    return dense


def _check_same_shape(left: RowSparse, right: RowSparse) -> None:
    if left.shape != right.shape:
        raise ValueError(f"The RowSparse arrays differ in shape: {left.shape} and {right.shape}.")
