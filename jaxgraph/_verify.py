"""Checking that two functions agree."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from ._core.signature import argument_name, is_array_or_number
from ._core.trace import check_callable
from ._errors import GraphError, MismatchError
from ._jax.source import current_line, short
from ._jax.types import describe, same_shape_and_dtype

_RTOL_BY_BITS = {64: 1e-9, 32: 1e-4}
_LOW_PRECISION_RTOL = 2e-2


def verify(
    fn: Callable[..., Any],
    new_fn: Callable[..., Any],
    /,
    *args: Any,
    rtol: float | None = None,
    atol: float = 0.0,
    **kwargs: Any,
) -> float:
    """Call both functions, and raise `MismatchError` unless they agree. Returns the largest
    relative error.

    Structure, shapes, dtypes, weak types, integers, NaNs and infinities must be the same. In a
    floating output, the largest gap may be `atol` plus `rtol` times the output's magnitude.
    `rtol` defaults to 1e-9 in float64, 1e-4 in float32 and 2e-2 in smaller types.

    >>> verify(lambda x: x * 2, lambda x: x + x, jnp.arange(3.0))
    0.0
    """
    check_callable(fn)
    check_callable(new_fn)
    rtol = None if rtol is None else _checked_tolerance("rtol", rtol)
    atol = _checked_tolerance("atol", atol)
    expected, actual = (_observe(f, (args, kwargs)) for f in (fn, new_fn))
    if expected[0] != actual[0]:
        raise MismatchError(f"The result has the structure {actual[0]}, not {expected[0]}.")
    errors = (_compare(name, x, actual[1][name], rtol, atol) for name, x in expected[1].items())
    return max(errors, default=0.0)


def _checked_tolerance(name: str, value: Any) -> float:
    """No gap is greater than NaN, so that tolerance would accept any result."""
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.size == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise GraphError(
            f"The check at {short(current_line())} has {name}={value!r}. "
            "Give a number that is 0 or more, such as 1e-3, or leave it out."
        )
    return float(value)


def _observe(fn: Callable[..., Any], arguments: Any) -> tuple[Any, dict[str, Any]]:
    """The structure of the result, and by name its leaves and what is left in Ref arguments."""
    args, kwargs = arguments = jax.tree.map(_own_copy, arguments)
    leaves, structure = jax.tree.flatten_with_path(fn(*args, **kwargs))
    seen = {f"output{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}
    for path, leaf in jax.tree.leaves_with_path(arguments):
        if isinstance(leaf, jax.Ref):
            seen[f"the Ref {argument_name(path)}"] = leaf[...]
    return structure, seen


def _own_copy(leaf: Any) -> Any:
    """Either function may donate an array or write to a Ref."""
    if isinstance(leaf, jax.Ref):
        return jax.new_ref(leaf[...])
    return leaf.copy() if isinstance(leaf, jax.Array) else leaf


def _compare(name: str, expected: Any, actual: Any, rtol: float | None, atol: float) -> float:
    if not (is_array_or_number(expected) and is_array_or_number(actual)):
        if type(expected) is not type(actual) or np.any(expected != actual):
            raise MismatchError(f"{name} is {actual!r}, not {expected!r}.")
        return 0.0
    wanted, given = jax.typeof(expected), jax.typeof(actual)
    if not same_shape_and_dtype(wanted, given):
        raise MismatchError(f"{name} is {describe(given)}, not {describe(wanted)}.")
    if wanted.weak_type != given.weak_type:
        raise MismatchError(f"{name} has weak_type={given.weak_type}, not {wanted.weak_type}.")
    if wanted.dtype == jax.dtypes.float0:
        return 0.0
    if jnp.issubdtype(wanted.dtype, jax.dtypes.prng_key):
        expected, actual = jax.random.key_data(expected), jax.random.key_data(actual)
    if not jnp.issubdtype(wanted.dtype, jnp.inexact):
        a, b = np.asarray(expected), np.asarray(actual)
        if (differs := a != b).any():
            gap = np.abs(a[differs].astype(object) - b[differs].astype(object)).max()
            raise _mismatch(name, a, b, differs, f"in {differs.sum():,} places, by up to {gap}")
        return 0.0
    if rtol is None:
        rtol = _RTOL_BY_BITS.get(jnp.finfo(wanted.dtype).bits, _LOW_PRECISION_RTOL)
    wide = complex if jnp.issubdtype(wanted.dtype, jnp.complexfloating) else float
    a, b = (np.asarray(x, wanted.dtype).astype(wide) for x in (expected, actual))
    return _compare_floats(name, a, b, rtol, atol)


def _compare_floats(name: str, a: NDArray[Any], b: NDArray[Any], rtol: float, atol: float) -> float:
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    if not differs.any():
        return 0.0
    if (not_finite := differs & ~(np.isfinite(a) & np.isfinite(b))).any():
        raise _mismatch(name, a, b, not_finite, "by a NaN or an infinity")
    gaps = np.abs(np.where(differs, a, 0) - np.where(differs, b, 0))
    gap, magnitude = float(gaps.max()), _magnitude(a, differs)
    relative = gap / magnitude if magnitude else float("inf")
    if gap > atol + rtol * magnitude:
        size = f"by {gap:.3g}, which is {relative:.3g} of its magnitude (rtol={rtol:g})"
        raise _mismatch(name, a, b, gaps, size)
    return relative


def _magnitude(expected: NDArray[Any], differs: NDArray[Any]) -> float:
    """The largest value that differs, so that a mask of -1e9 in both outputs hides nothing.

    The lower quartile is a floor, for outputs that differ only by noise around zero.
    """
    sizes = np.abs(expected)
    ordinary = sizes[np.isfinite(sizes) & (sizes > 0)]
    floor = np.quantile(ordinary, 0.25, method="lower") if ordinary.size else 0.0
    return float(max(sizes[differs].max(), floor))


def _mismatch(
    name: str, a: NDArray[Any], b: NDArray[Any], badness: NDArray[Any], size: str
) -> MismatchError:
    index = tuple(map(int, np.unravel_index(np.argmax(badness), a.shape)))
    return MismatchError(
        f"{name} differs {size}. At index {list(index)} it is {b[index]}, not {a[index]}."
    )
