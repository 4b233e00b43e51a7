"""The types of a jaxpr's values."""

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Literal, Var

Value: TypeAlias = Var | Literal
# Abstract values share no public interface, and their fields differ between versions.
Aval: TypeAlias = Any


def aval_of(value: Value) -> Aval:
    return value.aval


def shape_of(value: Value) -> tuple[Any, ...]:
    """Empty for a value that is no array."""
    return tuple(getattr(value.aval, "shape", ()))


def size_of(value: Value) -> Any:
    return math.prod(shape_of(value))


def dtype_of(value: Value) -> Any:
    return aval_of(value).dtype


def is_float(value: Value) -> bool:
    return bool(jnp.issubdtype(getattr(value.aval, "dtype", bool), jnp.floating))


def is_inexact(value: Value) -> bool:
    """Whether it is real or complex."""
    return bool(jnp.issubdtype(getattr(value.aval, "dtype", bool), jnp.inexact))


def variables(values: Iterable[Value]) -> list[Var]:
    return [value for value in values if not isinstance(value, Literal)]


def is_ref(value: Value) -> bool:
    return isinstance(value.aval, jax.ref.AbstractRef)


def byte_size(value: Value) -> int:
    """Zero for a value with no fixed size, such as a token or an array of symbolic shape."""
    aval = aval_of(value)
    shape = getattr(aval, "shape", None)
    if shape is None or not all(isinstance(size, int) for size in shape):
        return 0
    return int(math.prod(shape) * aval.dtype.itemsize)


def describe(aval: Aval) -> str:
    return str(aval.str_short())


def same_shape_and_dtype(a: Aval, b: Aval) -> bool:
    if isinstance(a, ShapedArray) and isinstance(b, ShapedArray):
        return a.shape == b.shape and bool(a.dtype == b.dtype)
    return bool(a == b)


def as_array(x: Any, aval: Aval) -> Any:
    """`x`, which has the shape and dtype of `aval`, as a `jax.Array` of the same weakness."""
    if not isinstance(aval, ShapedArray) or aval.dtype == jax.dtypes.float0:
        return x
    if not isinstance(x, jax.Array):
        x = jnp.asarray(x, aval.dtype)
    if jax.typeof(x).weak_type == aval.weak_type:
        return x
    return lax.convert_element_type_p.bind(
        x, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
    )


def conform(x: Any, aval: Aval) -> Any:
    """Like `as_array`, and also varying over the same `shard_map` axes as `aval`."""
    return varying_like(as_array(x, aval), aval)


def varying_like(x: Any, aval: Aval) -> Any:
    missing = varying_axes(aval) - varying_axes(jax.typeof(x))
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def varying_axes(aval: Aval) -> frozenset[Any]:
    return frozenset(aval.manual_axis_type.varying if isinstance(aval, ShapedArray) else ())
