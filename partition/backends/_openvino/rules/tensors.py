"""Shape operations on the engine's tensors. Each adds nothing when it would change nothing."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..library import Tensor, op, ov

BF16_MAX = float(jnp.finfo(jnp.bfloat16).max)
CONVOLUTIONS = (
    *("Convolution", "GroupConvolution"),
    *("ConvolutionBackpropData", "GroupConvolutionBackpropData"),
)
_INLINE, _HIDDEN = "jaxgraph_inline", "jaxgraph_hidden"


def shape_of(x: Tensor) -> tuple[int, ...]:
    return tuple(x.shape)


def dtype_of(x: Tensor) -> np.dtype[Any]:
    return np.dtype(x.get_element_type().to_dtype())


def constant(value: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
    return ov.op.Constant(np.asarray(value, dtype, order="C"))


def scalar_like(x: Tensor, value: float) -> Tensor:
    return constant(value, dtype_of(x))


def inline(value: ArrayLike) -> Tensor:
    """A constant that `hide_constants` leaves alone, for the inside of a rule."""
    tensor = constant(value, np.float32)
    tensor.get_rt_info()[_INLINE] = ""
    return tensor


def hidden(value: ArrayLike) -> Tensor:
    """A constant that `hide_constants` hides even where it could be part of an epilogue."""
    tensor = constant(value, np.float32)
    tensor.get_rt_info()[_HIDDEN] = ""
    return tensor


def is_hidden(x: Tensor) -> bool:
    return _HIDDEN in node_of(x).get_rt_info()


def is_inline(x: Tensor) -> bool:
    return _INLINE in node_of(x).get_rt_info()


def is_constant(x: Tensor) -> bool:
    return bool(node_of(x).get_type_name() == "Constant")


def is_int8_weight(x: Tensor) -> bool:
    """Whether it is integers times their scales, as `int8_ops` spells them."""
    node = node_of(x)
    if node.get_type_name() != "Multiply" or not is_inline(node.input_value(1)):
        return False
    widened = node.input_value(0).get_node()
    return widened.get_type_name() == "Convert" and is_constant(widened.input_value(0))


def fence(x: Tensor) -> Tensor:
    """The same values, through an operation that no rewrite crosses once its one is hidden."""
    return op.multiply(x, scalar_like(x, 1))


def kernel_fence(x: Tensor) -> Tensor:
    """A fence that the kernel which makes `x` takes in: a leaky ReLU of slope one."""
    return op.prelu(x, np.ones(1, np.float32))


def reshape(x: Tensor, shape: Iterable[int]) -> Tensor:
    shape = tuple(shape)
    return x if shape == shape_of(x) else op.reshape(x, constant(shape), False)


def node_of(x: Tensor) -> Any:
    return x if isinstance(x, ov.Node) else x.get_node()


def as_transpose(x: Tensor) -> tuple[Tensor, list[int]] | None:
    """The operand and the order, if `x` is the result of a transpose."""
    node = node_of(x)
    if node.get_type_name() != "Transpose":
        return None
    return node.input_value(0), node.input_value(1).get_node().data.tolist()


def transpose(x: Tensor, order: Iterable[int]) -> Tensor:
    order = list(order)
    if order and (earlier := as_transpose(x)):
        x, order = earlier[0], [earlier[1][axis] for axis in order]
    return x if order == sorted(order) else op.transpose(x, constant(order))


def untranspose(x: Tensor, order: Sequence[int]) -> Tensor:
    """Undo `transpose(..., order)`."""
    return transpose(x, np.argsort(order))


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if tuple(shape) == shape_of(x) else op.broadcast(x, constant(shape))


def along(x: Tensor, axes: Sequence[int], rank: int) -> Tensor:
    """`x` with its axes at these rising places, and axes of size one between them."""
    sizes = dict(zip(axes, shape_of(x), strict=True))
    return reshape(x, (sizes.get(axis, 1) for axis in range(rank)))


def select(condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    if dtype_of(chosen).kind != "b":
        return op.select(condition, chosen, otherwise)
    # The engine fails to compile some selections between booleans.
    rest = op.logical_and(op.logical_not(condition), otherwise)
    return op.logical_or(op.logical_and(condition, chosen), rest)


def cut(x: Tensor, slices: dict[int, slice]) -> Tensor:
    """Slice these axes. Bounds are not negative, and steps are positive."""
    shape = shape_of(x)
    bounds = {axis: s.indices(shape[axis]) for axis, s in slices.items()}
    bounds = {axis: b for axis, b in bounds.items() if b != (0, shape[axis], 1)}
    if not bounds:
        return x
    starts, stops, steps = map(constant, zip(*bounds.values(), strict=True))
    return op.slice(x, starts, stops, steps, constant(list(bounds)))


def reverse(x: Tensor, axes: Iterable[int]) -> Tensor:
    for axis in axes:
        x = op.gather(x, constant(np.arange(shape_of(x)[axis])[::-1]), constant(axis))
    return x


def pad(x: Tensor, widths: Sequence[Sequence[int]], value: Tensor) -> Tensor:
    """Pad each axis by (before, after). A negative width crops."""
    before, after = ([max(width, 0) for width in side] for side in zip(*widths, strict=True))
    if any(before) or any(after):
        if is_constant(value) and dtype_of(x).kind == "f":
            x = op.pad(x, constant(before), constant(after), "constant", value)
        else:  # that kernel takes only a constant, and holds it in float32
            x = _pad_by_joining(x, before, after, value)
    sizes = shape_of(x)
    crops = {a: slice(max(-lo, 0), sizes[a] + min(hi, 0)) for a, (lo, hi) in enumerate(widths)}
    return cut(x, crops)


def _pad_by_joining(x: Tensor, before: list[int], after: list[int], value: Tensor) -> Tensor:
    for axis, widths in enumerate(zip(before, after, strict=True)):
        shape = shape_of(x)
        left, right = (
            [broadcast(value, (*shape[:axis], width, *shape[axis + 1 :]))] if width else []
            for width in widths
        )
        x = op.concat([*left, x, *right], axis) if left or right else x
    return x
