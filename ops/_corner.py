"""Corner and center pooling, as users call them."""

from collections.abc import Collection

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxgraph._errors import GraphError, GraphTypeError
from jaxgraph._jax.source import current_line, short

from ._lowering import SCANS
from ._primitives import corner_pool_p

_POOLED_AXIS = {"top": "H", "bottom": "H", "left": "W", "right": "W"}
_LAYOUTS = ("NHWC", "NCHW", "HWC", "CHW", "HW")
_TIES = ("first", "last")
_METHODS = ("auto", *SCANS)
_DTYPES = (
    *("float16", "bfloat16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)
_DTYPE_SET = frozenset(map(jnp.dtype, _DTYPES))


def corner_pool(
    x: ArrayLike, direction: str, layout: str = "NHWC", ties: str = "first", *, method: str = "auto"
) -> Array:
    """The running maximum of a feature map, flowing towards one of its edges.

    Args:
        x: Floats or integers, with one axis for each letter of `layout`. NaN propagates.
        direction: Where values flow to. With "top", each output is the maximum of its own row and
            all rows below; "bottom", "left" and "right" follow suit.
        layout: "NHWC", "NCHW", "HWC", "CHW" or "HW".
        ties: Which of several equal maxima gets the gradient: the "first" that the flow meets, as
            in CornerNet, or the "last", as in mmcv.
        method: "sequential", "tiled" or "associative" forces that scan. "auto" takes the first on
            a CPU, the second on a GPU and the third elsewhere.

    >>> import jax
    >>> x = jnp.array([[1.0, 3.0, 3.0, 2.0]])
    >>> corner_pool(x, "right", "HW").tolist()
    [[1.0, 3.0, 3.0, 3.0]]
    >>> jax.grad(lambda x: corner_pool(x, "right", "HW").sum())(x).tolist()
    [[1.0, 3.0, 0.0, 0.0]]
    >>> jax.grad(lambda x: corner_pool(x, "right", "HW", ties="last").sum())(x).tolist()
    [[1.0, 1.0, 2.0, 0.0]]
    """
    _check_choice("direction", direction, _POOLED_AXIS)
    _check_choice("ties", ties, _TIES)
    _check_choice("method", method, _METHODS)
    x = _as_map(x, layout)
    axis = layout.index(_POOLED_AXIS[direction])
    pooled: Array = corner_pool_p.bind(x, direction=direction, axis=axis, ties=ties, method=method)
    return pooled


def top_left_pool(
    a: ArrayLike, b: ArrayLike, layout: str = "NHWC", ties: str = "first", *, method: str = "auto"
) -> Array:
    """`a` pooled to the top plus `b` pooled to the left. Options are those of `corner_pool`.

    >>> x = jnp.array([[0, 0], [0, 1]])
    >>> top_left_pool(x, 10 * x, "HW").tolist()
    [[0, 1], [10, 11]]
    """
    a, b = _as_pair(a, b, layout)
    top = corner_pool(a, "top", layout, ties, method=method)
    return top + corner_pool(b, "left", layout, ties, method=method)


def bottom_right_pool(
    a: ArrayLike, b: ArrayLike, layout: str = "NHWC", ties: str = "first", *, method: str = "auto"
) -> Array:
    """`a` pooled to the bottom plus `b` pooled to the right. Options are those of `corner_pool`.

    >>> x = jnp.array([[1, 0], [0, 0]])
    >>> bottom_right_pool(x, 10 * x, "HW").tolist()
    [[11, 10], [1, 0]]
    """
    a, b = _as_pair(a, b, layout)
    bottom = corner_pool(a, "bottom", layout, ties, method=method)
    return bottom + corner_pool(b, "right", layout, ties, method=method)


def center_pool(
    a: ArrayLike, b: ArrayLike, layout: str = "NHWC", ties: str = "first", *, method: str = "auto"
) -> Array:
    """At each position, the maximum of `a`'s column plus the maximum of `b`'s row.

    Options are those of `corner_pool`. Columns flow to the top and rows to the left, so the
    "first" of several equal maxima is the one nearest the bottom or the right edge.

    >>> x = jnp.array([[1, 2], [4, 3]])
    >>> center_pool(x, 10 * x, "HW").tolist()
    [[24, 23], [44, 43]]
    """
    a, b = _as_pair(a, b, layout)
    dtype = jnp.result_type(a, b)
    # The gradient of the broadcast is a long sum, which half precision would stall.
    wide = jnp.float32 if dtype in (jnp.float16, jnp.bfloat16) else dtype

    def line_max(x: Array, direction: str) -> Array:
        axis = layout.index(_POOLED_AXIS[direction])
        pooled = corner_pool(x, direction, layout, ties, method=method)
        return lax.slice_in_dim(pooled, 0, 0 if x.shape[axis] == 0 else 1, axis=axis).astype(wide)

    return (line_max(a, "top") + line_max(b, "left")).astype(dtype)


def _check_choice(name: str, value: object, accepted: Collection[str]) -> None:
    if not isinstance(value, str) or value not in accepted:
        got = repr(value) if isinstance(value, str | int | None) else f"a {type(value).__name__}"
        raise GraphError(
            f"At {short(current_line())}, {name} must be one of "
            f"{', '.join(map(repr, accepted))}; got {got}."
        )


def _as_map(x: ArrayLike, layout: str) -> Array:
    _check_choice("layout", layout, _LAYOUTS)
    dtype = getattr(x, "dtype", None)
    if dtype not in _DTYPE_SET:
        got, cure = (type(x).__name__, "jnp.asarray(x)") if dtype is None else (dtype, "x.astype")
        raise GraphTypeError(
            f"Pooling at {short(current_line())} takes an array of {', '.join(_DTYPES)}; "
            f"got {got}. Convert it with {cure}."
        )
    if not isinstance(x, Array):
        x = jnp.asarray(x)
    if x.ndim != len(layout):
        ranks = ", ".join(f"{name!r} (rank {len(name)})" for name in _LAYOUTS)
        raise GraphError(
            f"At {short(current_line())}, layout {layout!r} needs an array of rank {len(layout)}; "
            f"got shape {x.shape}. "
            f"Pass the layout that fits, from {ranks}, or use jax.vmap for further axes."
        )
    return x


def _as_pair(a: ArrayLike, b: ArrayLike, layout: str) -> tuple[Array, Array]:
    a, b = _as_map(a, layout), _as_map(b, layout)
    if a.shape != b.shape:
        raise GraphError(
            f"The two maps at {short(current_line())} must have the same shape; "
            f"got {a.shape} and {b.shape}. Use jnp.broadcast_to if one is meant to repeat."
        )
    return a, b
