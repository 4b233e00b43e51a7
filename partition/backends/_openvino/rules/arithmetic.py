"""Elementwise arithmetic, comparisons, logic and conversions."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxgraph._core import Node

from ..library import Tensor, op
from .rule import EngineRule, Site, direct
from .tensors import constant, dtype_of, inline, scalar_like, select, shape_of


def _div(site: Site, x: Tensor, y: Tensor) -> Tensor:
    if site.dtype.kind == "i":
        return _divide_integers(site, x, y)
    divisor = site.constants[1]
    if divisor is None and np.prod(shape_of(y)) < np.prod(site.shape):
        site.watch(reciprocal(y))
    elif divisor is None or not divisor.all():
        site.finite = False
    if divisor is not None and _has_reciprocal(divisor):  # as XLA does
        return op.multiply(x, op.divide(scalar_like(y, 1), y))
    return divide(x, y)


def _has_reciprocal(divisor: NDArray[Any]) -> bool:
    tiny = np.finfo(np.float32).tiny
    return bool(((abs(divisor) >= tiny) & (abs(divisor) <= 1 / tiny)).all())


def divide(x: Tensor, y: Tensor) -> Tensor:
    quotient = op.divide(x, y)
    # Or it becomes x * (1 / y), and 41 / 41 is below one.
    quotient.get_rt_info()["nonconvertable_divide_0"] = ""
    return quotient


def reciprocal(x: Tensor) -> Tensor:
    return op.power(x, inline(-1))


def _divide_integers(site: Site, x: Tensor, y: Tensor) -> Tensor:
    """The engine rounds down and JAX toward zero, which agree on magnitudes."""
    site.require_small(x)
    site.require_small(y)
    zero = scalar_like(x, 0)
    site.require(op.not_equal(y, zero))
    size = op.divide(op.abs(x), op.maximum(op.abs(y), scalar_like(y, 1)))
    return op.select(op.logical_xor(op.less(x, zero), op.less(y, zero)), op.negative(size), size)


def _rem(site: Site, x: Tensor, y: Tensor) -> Tensor:
    return op.subtract(x, op.multiply(_divide_integers(site, x, y), y))


def _max(site: Site, x: Tensor, y: Tensor) -> Tensor:
    for operand, bound in ((x, site.constants[1]), (y, site.constants[0])):
        is_zero = bound is not None and bound.size == 1 and bound == 0
        if is_zero and site.dtype.kind == "f" and len(shape_of(operand)) == len(site.shape):
            return op.relu(operand)  # which a convolution before it takes in
    return _larger(x, y)


def _larger(x: Tensor, y: Tensor) -> Tensor:
    # The engine would fuse a maximum and a minimum of integers into a clamp in float32.
    return op.maximum(x, y) if dtype_of(x).kind == "f" else op.select(op.less(x, y), y, x)


def _smaller(x: Tensor, y: Tensor) -> Tensor:
    return op.minimum(x, y) if dtype_of(x).kind == "f" else op.select(op.less(x, y), x, y)


def _sign(x: Tensor) -> Tensor:
    return (
        op.sign(x) if dtype_of(x).kind == "f" else clamp(scalar_like(x, -1), x, scalar_like(x, 1))
    )


def clamp(low: Tensor, x: Tensor, high: Tensor) -> Tensor:
    return _smaller(_larger(x, low), high)


def _integer_pow(site: Site, x: Tensor) -> Tensor:
    exponent = site.params["y"]
    site.finite &= exponent >= 0
    result = _positive_power(x, abs(exponent)) if exponent else None
    if result is None:
        return constant(np.ones([1] * len(site.shape)), site.dtype)
    return result if exponent > 0 else reciprocal(result)


def _positive_power(x: Tensor, exponent: int) -> Tensor:
    if exponent == 1:
        return x
    half = _positive_power(x, exponent // 2)
    square = op.multiply(half, half)
    return op.multiply(square, x) if exponent % 2 else square


def _round(site: Site, x: Tensor) -> Tensor:
    if site.params["rounding_method"].name == "TO_NEAREST_EVEN":
        return op.round(x, "half_to_even")
    # The engine adds one half, which carries the float just below a half up to one.
    almost_half = scalar_like(x, float(np.nextafter(np.float32(0.5), np.float32(0))))
    return op.multiply(op.sign(x), op.floor(op.add(op.abs(x), almost_half)))


def _select_n(site: Site, which: Tensor, *cases: Tensor) -> Tensor:
    if dtype_of(which).kind == "b" and len(cases) == 2:
        fixed = site.constants[0]
        if fixed is not None and fixed.min() == fixed.max():
            return cases[int(fixed.max())]
        return select(which, cases[1], cases[0])
    result = cases[-1]
    for index in reversed(range(len(cases) - 1)):
        result = select(op.less_equal(which, np.int32(index)), cases[index], result)
    return result


def _convert(site: Site, x: Tensor) -> Tensor:
    source = dtype_of(x)
    if source == site.dtype:
        return x
    if site.dtype.kind == "b":
        return op.not_equal(x, scalar_like(x, 0))
    if source.kind == "b":
        return op.select(x, constant(1, site.dtype), constant(0, site.dtype))
    if site.dtype.kind == "i":
        site.require(op.less(op.abs(x), np.float32(2**31)))
        # Spelt out, because the engine drops a conversion that a later one undoes.
        x = op.multiply(op.sign(x), op.floor(op.abs(x)))
    return op.convert(x, site.dtype)


def round_to_bfloat16(x: Tensor) -> Tensor:
    """By Veltkamp's splitting, since the engine drops a conversion that a later one undoes."""
    scaled = op.multiply(x, scalar_like(x, 2**16 + 1))
    rounded = op.subtract(scaled, op.subtract(scaled, x))
    return op.select(op.less(op.abs(x), scalar_like(x, 2.0**110)), rounded, x)


def _conversion_obstacle(node: Node) -> str | None:
    source: Any = node.inputs[0].aval
    target = np.dtype(node.params["new_dtype"])
    if target == source.dtype or target in (np.float32, jnp.bfloat16, np.int32, np.bool_):
        return None
    return f"the engine does not round to {target} (for speed, use precision='bf16' on float32)"


def _compare(function: Callable[[Tensor, Tensor], Tensor], swap: bool = False) -> EngineRule:
    return direct(lambda x, y: function(y, x) if swap else function(x, y), "fib", exact=True)


def _logic(on_bools: Callable[..., Tensor], on_integers: Callable[..., Tensor]) -> EngineRule:
    return direct(lambda *xs: (on_bools if dtype_of(xs[0]).kind == "b" else on_integers)(*xs), "ib")


def _mixed_obstacle(node: Node) -> str | None:
    types: list[Any] = [value.aval for value in (*node.inputs, *node.outputs)]
    return "its operands and result differ in dtype" if len({t.dtype for t in types}) > 1 else None


RULES = {
    "abs": direct(op.abs, "fi", exact=True),
    "add": direct(op.add, "fi", exact=True),
    "add_any": direct(op.add, "fi", exact=True),
    "sub": direct(op.subtract, "fi", exact=True),
    "neg": direct(op.negative, "fi", exact=True),
    "mul": direct(op.multiply, "fi", exact=True, watch_small=True, obstacle=_mixed_obstacle),
    "square": direct(lambda x: op.multiply(x, x), "fi", exact=True),
    "integer_pow": EngineRule(_integer_pow, "fi", elementwise=True),
    "div": EngineRule(_div, "fi", elementwise=True, exact=True, watch_small=True),
    "rem": EngineRule(_rem, "i", elementwise=True),
    "max": EngineRule(_max, "fi", elementwise=True),
    "min": direct(_smaller, "fi"),
    "clamp": direct(clamp, "fi"),
    "sign": direct(_sign, "fi"),
    "floor": direct(op.floor),
    "ceil": direct(op.ceiling),
    "round": EngineRule(_round, elementwise=True),
    "is_finite": direct(lambda x: op.less(op.abs(x), scalar_like(x, np.inf)), exact=True),
    "eq": _compare(op.equal),
    "ne": _compare(op.not_equal),
    "lt": _compare(op.less),
    "le": _compare(op.less_equal),
    # The engine's own "greater" is true for NaN.
    "gt": _compare(op.less, swap=True),
    "ge": _compare(op.less_equal, swap=True),
    "and": _logic(op.logical_and, op.bitwise_and),
    "or": _logic(op.logical_or, op.bitwise_or),
    "xor": _logic(op.logical_xor, op.bitwise_xor),
    "not": _logic(op.logical_not, op.bitwise_not),
    "select_n": EngineRule(_select_n, None, elementwise=True, exact=True),
    "convert_element_type": EngineRule(
        _convert, None, elementwise=True, exact=True, obstacle=_conversion_obstacle
    ),
}
