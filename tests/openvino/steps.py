"""Every operation that the engine supports, in each form that it takes on an array of one type."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgraph as jg

FLOAT, INT, BOOL = np.dtype("float32"), np.dtype("int32"), np.dtype("bool")


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    is_constant: bool = True


class Step(NamedTuple):
    name: str
    # Of the running value and the other operand, which is None if there is none.
    apply: Callable
    other: Operand | None = None
    # How its result may differ from XLA's: a key of `chains.ERRORS`.
    error: str = "exact"
    is_pointwise: bool = False

    def __repr__(self):
        return self.name

    @property
    def operation(self):
        """The name without the side, the axis and the layout."""
        return self.name.partition("(")[0]


@functools.cache
def steps(shape, dtype):
    """The steps that take such an array, each with the shape and dtype of its result."""
    pointwise = (*_functions(dtype), *_binary(shape, dtype))
    found = [*(step._replace(is_pointwise=True) for step in pointwise), *_moves(shape, dtype)]
    if shape:
        found += [*_reductions(shape, dtype), *_lookups(shape, dtype)]
    if shape and dtype == FLOAT:
        found += [*_matmuls(shape), *_pools(shape), *_convolutions(shape)]
    typed = {}
    for step in found:
        if step.is_pointwise:
            other = step.other and Operand((), step.other.dtype)
            typed[step] = shape, _result(step.apply, (), dtype, other).dtype
        elif (result := _result(step.apply, shape, dtype, step.other)).size:
            typed[step] = result.shape, result.dtype
    return typed


@functools.lru_cache(1000)
def _result(apply, shape, dtype, other):
    other = other and jax.ShapeDtypeStruct(other.shape, other.dtype)
    return jax.eval_shape(apply, jax.ShapeDtypeStruct(shape, dtype), other)


def primitives(shape, dtype):
    found = set()
    for step in steps(shape, dtype):
        other = step.other and jax.ShapeDtypeStruct(*step.other[:2])
        graph = jg.trace(step.apply, jax.ShapeDtypeStruct(shape, dtype), other)
        found.update(node.op for node in graph.nodes)
    return found


def _unary(name, fn, error="exact"):
    return Step(name, lambda x, _: fn(x), None, error)


@functools.cache
def _functions(dtype):
    return list(_each_function(dtype))


def _each_function(dtype):
    for target in (FLOAT, INT, BOOL):
        if target != dtype:
            yield _unary(f"to_{target}", lambda x, target=target: x.astype(target))
    if dtype != FLOAT:
        yield _unary("not", lax.bitwise_not)
    if dtype == BOOL:
        return
    for fn in (lax.abs, lax.neg, lax.sign):
        yield _unary(fn.__name__, fn)
    yield _unary("square", lax.square, "rounds")
    yield _unary("cube", lambda x: x**3, "rounds")
    yield _unary("clamp", lambda x: lax.clamp(dtype.type(-1), x, dtype.type(2)))
    if dtype == INT:
        return
    for fn in (lax.floor, lax.ceil, lax.round, jnp.rint, lax.is_finite, jax.nn.relu):
        yield _unary(fn.__name__, fn)
    for fn in (
        *(lax.exp, lax.exp2, lax.expm1, lax.log, lax.log1p, lax.logistic, lax.tanh, lax.erf),
        *(lax.erfc, lax.sqrt, lax.rsqrt, lax.sin, lax.cos, lax.tan, lax.atan, lax.sinh, lax.cosh),
    ):
        yield _unary(fn.__name__, fn, "function")
    yield _unary("inverse", lambda x: x**-1, "rounds")
    for fn in (jax.nn.silu, jax.nn.gelu, jax.nn.hard_swish):
        yield _unary(fn.__name__, fn, "kernel")
    yield _unary("exact_gelu", lambda x: jax.nn.gelu(x, approximate=False), "kernel")


def _others(shape, dtype):
    """A constant scalar, one along each axis, a whole one, and an operand that is no constant."""
    yield "c", Operand((), dtype)
    for axis, size in enumerate(shape if len(shape) > 1 else ()):
        yield f"c{axis}", Operand(tuple(size if a == axis else 1 for a in range(len(shape))), dtype)
    if shape:
        yield "C", Operand(shape, dtype)
    yield "y", Operand(shape, dtype, is_constant=False)


_BINARY = {
    FLOAT: (lax.add, lax.sub, lax.mul, lax.div, lax.max, lax.min, lax.pow),
    INT: (lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min),
    BOOL: (),
}
_ERRORS = {lax.mul: "rounds", lax.div: "rounds", lax.pow: "function"}


def _binary(shape, dtype):
    logic = () if dtype == FLOAT else (lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor)
    comparisons = (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)
    for fn in (*_BINARY[dtype], *logic, *comparisons):
        error = _ERRORS.get(fn, "exact")
        for label, other in _others(shape, dtype):
            yield Step(f"{fn.__name__}(x, {label})", fn, other, error)
            yield Step(f"{fn.__name__}({label}, x)", _flipped(fn), other, error)
    for label, other in _others(shape, BOOL):
        yield Step(f"where({label}, x, 1)", _masked, other)
    for label, other in _others(shape, FLOAT if dtype == BOOL else dtype):
        if dtype == BOOL:
            yield Step(f"where(x, {label}, 1)", _flipped(_masked), other)
        else:
            yield Step(f"where(x > 0, x, {label})", _if_positive, other)
            yield Step(f"where({label} > 0, {label}, x)", _flipped(_if_positive), other)


@functools.cache
def _flipped(fn):
    return lambda x, other: fn(other, x)


def _masked(x, keep):
    return jnp.where(keep, x, x.dtype.type(1))


def _if_positive(x, other):
    return jnp.where(lax.gt(x, x.dtype.type(0)), x, other)


def _along(name, fn, shape, other=None, error="exact"):
    """`fn(x, axis)`, or `fn(x, other, axis)`, for each axis."""
    for axis in range(len(shape)):
        if other:
            yield Step(f"{name}({axis})", functools.partial(fn, axis=axis), other(axis), error)
        else:
            yield _unary(f"{name}({axis})", functools.partial(fn, axis=axis), error)


def _moves(shape, dtype):
    rank = len(shape)
    yield _unary("copy", lambda x: lax.stop_gradient(jnp.copy(x)))
    yield _unary("broadcast", lambda x: lax.broadcast(x, [2]))
    yield _unary("expand", lambda x: x[..., None])
    yield _unary("flatten", lambda x: x.reshape(-1))
    if rank > 1:
        yield _unary("reshape", lambda x: x.reshape(shape[::-1]))
        yield _unary("merge", lambda x: x.reshape(*shape[:-2], -1))
    if 1 in shape:
        yield _unary("squeeze", jnp.squeeze)
    swaps = (np.swapaxes(np.empty(range(rank)), a, a + 1).shape for a in range(rank - 1))
    turns = (tuple(np.roll(range(rank), by).tolist()) for by in (1, -1) if rank > 2)
    for order in (*swaps, *turns):
        yield _unary(f"transpose{order}", functools.partial(lax.transpose, permutation=order))

    def pad(x, value, axis):
        return lax.pad(x, value, [(int(a == axis), 2 * (a == axis), 0) for a in range(rank)])

    def concatenate(x, other, axis):
        return lax.concatenate([x, other], axis)

    def tile(x, axis):
        return jnp.tile(x, [1 + (a == axis) for a in range(rank)])

    def swap_pieces(x, axis):
        return lax.concatenate(jnp.split(x, [1], axis)[::-1], axis) if shape[axis] > 1 else x

    yield from _along("rev", lambda x, axis: lax.rev(x, [axis]), shape)
    yield from _along("slice", lambda x, axis: lax.slice_in_dim(x, 1, None, 2, axis), shape)
    yield from _along("split", swap_pieces, shape)
    yield from _along("unstack", lambda x, axis: jnp.unstack(x, axis=axis)[-1], shape)
    yield from _along("stack", lambda x, axis: jnp.stack([x, x], axis), shape)
    yield from _along("tile", tile, shape)
    yield from _along("pad", pad, shape, lambda _: Operand((), dtype))
    yield from _along("concatenate", concatenate, shape, lambda _: Operand(shape, dtype))
    if rank:
        zero, window = dtype.type(0), [(int(a >= min(2, rank - 1)),) * 2 for a in range(rank)]
        yield _unary("border", lambda x: lax.pad(x, zero, [(*ends, 0) for ends in window]))
        yield _unary("spread", lambda x: lax.pad(x, zero, [(0, 0, 1)] * rank))


def _reductions(shape, dtype):
    reductions = {
        FLOAT: (jnp.sum, jnp.prod, jnp.max, jnp.min),
        INT: (jnp.sum, jnp.max, jnp.min),
        BOOL: (jnp.any, jnp.all),
    }
    rank = len(shape)
    several = [tuple(range(rank))] * (rank > 1) + [(rank - 2, rank - 1)] * (rank > 2)
    for fn, axes, keep in itertools.product(reductions[dtype], [*range(rank), *several], (0, 1)):
        error = {jnp.sum: "sums", jnp.prod: "function"}.get(fn, "exact")
        reduce = functools.partial(fn, axis=axes, keepdims=bool(keep))
        name = {jnp.max: "amax", jnp.min: "amin"}.get(fn, fn.__name__)
        yield _unary(f"{name}({axes}, keepdims={keep})", reduce, error)
    if dtype != BOOL:
        yield from _along("argmax", jnp.argmax, shape)
        yield from _along("argmin", jnp.argmin, shape)
        yield from _along("cumsum", lax.cumsum, shape, error="sums")
    if dtype == FLOAT:
        yield from _along("softmax", jax.nn.softmax, shape, error="softmax")


def _lookups(shape, dtype):
    def take(x, ids, axis):
        return jnp.take(x, ids, axis, mode="clip")

    def window(x, start, axis):
        return lax.dynamic_slice_in_dim(x, start, max(shape[axis] - 1, 1), axis)

    def update(x, start, axis):
        return lax.dynamic_update_slice_in_dim(x, lax.slice_in_dim(x, 0, 1, 1, axis), start, axis)

    yield from _along("take", take, shape, lambda axis: Operand((shape[axis],), INT))
    yield Step("take(y)", lambda x, ids: jnp.take(x, ids, 0), Operand((3,), INT, False))
    yield from _along("dynamic_slice", window, shape, lambda _: Operand((), INT, False))
    yield from _along("update", update, shape, lambda _: Operand((), INT, False))
    if dtype == INT:
        yield Step("lookup", lambda x, table: jnp.asarray(table)[x], Operand((5, 3), FLOAT))


def _matmuls(shape):
    width = shape[-1]
    for axis, size in enumerate(shape):
        for side, dot in (
            ("x, w", lambda x, w, axis=axis: jnp.tensordot(x, w, (axis, 0))),
            ("w, x", lambda x, w, axis=axis: jnp.tensordot(w, x, (0, axis))),
        ):
            yield Step(f"dot({side}, {axis})", dot, Operand((size, width), FLOAT), "sums")
    yield Step("dot(x, vector)", jnp.matmul, Operand((width,), FLOAT), "sums")
    yield Step("dot(x, y)", jnp.matmul, Operand((*shape[:-2], width, width), FLOAT, False), "sums")
    if len(shape) > 1:
        rows = Operand((*shape[:-1], shape[-2]), FLOAT, False)
        yield Step("dot(y, x)", lambda x, y: y @ x, rows, "sums")
    if len(shape) > 2:
        yield Step("dot(x, ws)", jnp.matmul, Operand((*shape[:-2], width, width), FLOAT), "sums")


def _pools(shape):
    rank = len(shape)
    monoids = (("max", lax.max, -np.inf), ("min", lax.min, np.inf), ("sum", lax.add, 0.0))
    for (name, fn, start), axes in itertools.product(monoids, {(rank - 1,), (1, 2), (2, 3)}):
        if max(axes) < rank:
            # JAX 0.10 counts twice in a batch of windows that are padded around an axis of one.
            window = [4 - len(axes) if a in axes and n > 1 else 1 for a, n in enumerate(shape)]

            def pool(x, fn=fn, start=start, window=window):
                return lax.reduce_window(x, start, fn, window, window, "SAME")

            yield _unary(f"{name}_pool{axes}", pool, "sums" if name == "sum" else "exact")


def _convolutions(shape):
    if not 3 <= len(shape) <= 5:
        return
    places = "DHW"[5 - len(shape) :]
    for layout in (f"NC{places}", f"N{places}C"):
        channels = shape[layout.index("C")]
        sizes = [shape[layout.index(place)] for place in places]
        ones, twos, threes = ([n] * len(places) for n in (1, 2, 3))
        around = [(1, 1)] * len(places)
        for name, taps, stride, padding, groups, spread in (
            ("plain", threes, ones, around, 1, None),
            ("pointwise", ones, ones, "VALID", 1, None),
            ("strided_pointwise", ones, twos, "VALID", 1, None),
            ("padded_pointwise", ones, twos, around, 1, None),
            ("whole_map", sizes, ones, "SAME", channels, None),
            ("transposed", twos, ones, around, 1, twos),
        ):
            conv = functools.partial(
                lax.conv_general_dilated,
                window_strides=stride,
                padding=padding,
                lhs_dilation=spread,
                dimension_numbers=(layout, f"OI{places}", layout),
                feature_group_count=groups,
            )
            kernel = Operand((channels, channels // groups, *taps), FLOAT)
            if math.prod(kernel.shape) < 10_000:
                yield Step(f"conv({name}, {layout})", conv, kernel, "sums")
