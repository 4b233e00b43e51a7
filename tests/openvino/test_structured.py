"""Rules with parameters, over random shapes and parameters."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

from .checks import left_to_xla, normal, on_engine

DTYPES = st.sampled_from(["float32", "int32", "bool", "uint8"])


def ints(low, high, count):
    return st.tuples(*[st.integers(low, high)] * count)


def shapes(min_rank=1, max_rank=4):
    return st.lists(st.integers(1, 4), min_size=min_rank, max_size=max_rank).map(tuple)


def orders(rank):
    return st.permutations(range(rank)).map(tuple)


def subsets(items, min_size=0):
    items = list(items)
    return (
        st.lists(st.sampled_from(items), unique=True, min_size=min_size) if items else st.just([])
    )


def array(shape, dtype):
    x = np.asarray(normal(*shape))
    return {"float32": x, "bool": x > 0}.get(dtype, (x * 2**27).astype(np.int32).astype(dtype))


def frozen_or_not(draw, fn, x, y):
    """Check `fn` with both operands as arguments, or with one closed over."""
    choices = [(fn, x, y), (lambda x: fn(x, y), x), (lambda y: fn(x, y), y)]
    on_engine(*draw(st.sampled_from(choices)), atol=1e-5)


@settings(max_examples=25)
@given(st.data())
def test_dot_general(data):
    batch, summed, left, right = (data.draw(shapes(0, 2)) for _ in range(4))
    operands, batch_axes, summed_axes = [], [], []
    for seed, free in enumerate((left, right)):
        shape = batch + summed + free
        order = data.draw(orders(len(shape)))
        operands.append(normal(*(shape[axis] for axis in order), seed=seed))
        places = [order.index(axis) for axis in range(len(shape))]
        batch_axes.append(places[: len(batch)])
        summed_axes.append(places[len(batch) : len(batch + summed)])
    frozen_or_not(
        data.draw, lambda x, y: lax.dot_general(x, y, (summed_axes, batch_axes)), *operands
    )


@settings(max_examples=30)
@given(st.data())
def test_convolution(data):
    draw = data.draw
    rank = draw(st.integers(1, 3))
    batch, groups, inner, outer = draw(ints(1, 3, 4))
    numbers = lax.ConvDimensionNumbers(*(draw(orders(rank + 2)) for _ in range(3)))
    x = normal(batch, groups * inner, *draw(ints(3, 7, rank)))
    kernel = normal(groups * outer, inner, *draw(ints(1, 3, rank)), seed=1)
    settings = {
        "window_strides": draw(ints(1, 3, rank)),
        "padding": [draw(ints(-1, 3, 2)) for _ in range(rank)],
        "lhs_dilation": draw(st.just((1,) * rank) | ints(1, 3, rank)),
        "rhs_dilation": draw(ints(1, 2, rank)),
        "dimension_numbers": numbers,
        "feature_group_count": groups,
    }

    def fn(x, kernel):
        return lax.conv_general_dilated(x, kernel, **settings)

    x, kernel = x.transpose(np.argsort(numbers[0])), kernel.transpose(np.argsort(numbers[1]))
    assume(jax.eval_shape(fn, x, kernel).size)
    frozen_or_not(draw, fn, x, kernel)


@settings(max_examples=25)
@given(st.data(), st.sampled_from([(lax.max, -np.inf), (lax.min, np.inf), (lax.add, 0.0)]))
def test_pooling(data, monoid):
    rank = data.draw(st.integers(1, 5))
    window = data.draw(ints(1, 3, rank))
    dilation = data.draw(st.just((1,) * rank) | ints(1, 2, rank))
    if monoid[0] is lax.add:
        padding = [data.draw(ints(-1, 3, 2)) for _ in window]
    else:
        padding = [
            data.draw(ints(0, n - 1 if d == 1 else 0, 2))
            for n, d in zip(window, dilation, strict=True)
        ]
    strides = data.draw(ints(1, 2, rank))

    def fn(x):
        return lax.reduce_window(x, monoid[1], monoid[0], window, strides, padding, None, dilation)

    x = normal(*data.draw(ints(2, 6, rank)))
    assume(jax.eval_shape(fn, x).size)
    on_engine(fn, x, atol=1e-5)


@settings(max_examples=30)
@given(st.data(), shapes(), DTYPES, st.sampled_from(["clip", "fill", "promise_in_bounds"]))
def test_gather(data, shape, dtype, mode):
    draw, axes = data.draw, range(len(shape))
    batching = sorted(draw(subsets(axes))[: len(shape) - 1])
    rest = [axis for axis in axes if axis not in batching]
    indexed, collapsed = draw(subsets(rest, min_size=1)), sorted(draw(subsets(rest)))
    sizes = [1 if a in batching + collapsed else draw(st.integers(1, shape[a])) for a in axes]
    batch = (*draw(shapes(0, 2)), *(shape[axis] for axis in batching))
    order = draw(orders(len(batch)))
    places = [order.index(a) for a in range(len(batch) - len(batching), len(batch))]
    kept = len(rest) - len(collapsed)
    offsets = sorted(draw(orders(len(batch) + kept))[:kept])
    numbers = lax.GatherDimensionNumbers(
        *map(tuple, (offsets, collapsed, indexed, batching, places))
    )
    indices = (normal(*(batch[axis] for axis in order), len(indexed)) * 2 + 1).astype(jnp.int32)
    fn = lambda x, i: lax.gather(x, i, numbers, sizes, mode=mode)  # noqa: E731
    frozen_or_not(draw, fn, array(shape, dtype), indices)


@pytest.mark.parametrize("mode", [None, "clip", "wrap", "index"])
def test_lookups_out_of_range(mode):
    table = normal(4, 3)
    ids = np.int32([-1, 4, -5, 0, 3, 1000])
    on_engine(lambda i: table[i] if mode == "index" else jnp.take(table, i, 0, mode=mode), ids)


def test_a_filled_lookup_keeps_its_nan_through_relu():
    table = normal(4, 3)
    fn = lambda ids: jax.nn.relu(jnp.take(table, ids, 0) @ table.T)  # noqa: E731
    on_engine(fn, np.int32([0, 3]))
    on_engine(fn, np.int32([0, 4]), fallback=True)


@settings(max_examples=20)
@given(st.data(), shapes(1, 3), DTYPES)
def test_dynamic_slices(data, shape, dtype):
    sizes = tuple(data.draw(st.integers(1, size)) for size in shape)
    starts = np.int32(data.draw(ints(-6, 6, len(shape))))

    def fn(x, update, starts):
        return lax.dynamic_slice(x, starts, sizes), lax.dynamic_update_slice(x, update, starts)

    on_engine(fn, array(shape, dtype), array((2, *sizes), dtype)[1], starts)


@settings(max_examples=20)
@given(st.data(), shapes(), DTYPES, st.booleans())
def test_moves(data, shape, dtype, transposed_first):
    draw, rank = data.draw, len(shape)
    order, axis = draw(orders(rank)), draw(st.integers(0, rank - 1))
    flipped, steps = draw(subsets(range(rank))), draw(ints(1, 3, rank))
    config = [(*draw(ints(-1, 2, 2)), draw(st.integers(0, 2))) for _ in shape]
    x = array(shape, dtype)

    def fn(x, value):
        x = x.transpose(order) if transposed_first else x
        return (
            lax.pad(x, value, config),
            lax.pad(x, np.ones((), dtype), config),
            lax.rev(x, flipped),
            lax.reshape(x, [math.prod(shape)], order),
            lax.slice(x, [n // 2 for n in x.shape], x.shape, steps),
            jnp.concatenate([x, lax.rev(x, [0]), jnp.ones_like(x)], axis),
            jnp.stack([x, x], axis),
            jnp.unstack(x, axis=axis),
            jnp.split(x, x.shape[axis], axis),
            jnp.tile(x, steps),
            jnp.broadcast_to(x[None], (2, *x.shape)).transpose().reshape(-1),
            jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, axis) > 0, x, value),
            lax.optimization_barrier((lax.stop_gradient(x), jnp.copy(x))),
        )

    padded = [lo + hi + (n - 1) * (gap + 1) for n in (min(shape),) for lo, hi, gap in config]
    assume(min(padded) >= 0)
    on_engine(fn, x, x.flat[0])


@settings(max_examples=12)
@given(st.data(), shapes())
def test_reductions(data, shape):
    axes = tuple(data.draw(subsets(range(len(shape)), min_size=1)))

    def fn(x):
        ties = jnp.round(x)
        counts = ties.astype(jnp.int32)
        return (
            [f(x, axes) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.mean, jnp.var)],
            [f(counts, axes) for f in (jnp.sum, jnp.max, jnp.min)],
            [f(x > 0, axes) for f in (jnp.any, jnp.all, jnp.sum)],
            [f(y, axes[0]) for f in (jnp.argmax, jnp.argmin) for y in (ties, counts)],
            [lax.cumsum(y, axes[0], reverse) for y in (x, counts) for reverse in (False, True)],
            jax.nn.softmax(x, axes),
        )

    on_engine(fn, normal(*shape), atol=1e-5)


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_positions_in_a_long_axis_are_exact(precision):
    w = jnp.zeros((2, 5000)).at[0, 4097].set(1).at[1, 1001].set(1)
    on_engine(lambda x: jnp.argmax(x @ w, -1) + 1, jnp.eye(2), precision=precision)


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda x: (e := jnp.exp(x - x.max(1, keepdims=True))) / e.sum(1)[None, :],
        lambda x: (e := jnp.exp(x - x.max(0, keepdims=True))) / e.sum(1, keepdims=True),
        lambda x: (e := jnp.exp(x - x.T.max(1, keepdims=True))) / e.sum(0, keepdims=True),
        lambda x: 0.5 * x * lax.erfc(x * 0.5**0.5),
        lambda x: 0.5 * x * lax.erfc(-x.T * 0.5**0.5),
        lambda x: 0.4 * x * (1 + lax.erf(x * 0.5**0.5)),
    ],
)
def test_near_misses_of_fused_kernels(near_miss):
    on_engine(near_miss, normal(4, 4))


def test_parameters_without_a_rule_stay_in_xla():
    x = normal(2, 2, 6)
    left_to_xla(
        lambda x: lax.conv_general_dilated(x, x[..., :2], [1], "SAME", batch_group_count=2),
        x,
        op="conv_general_dilated",
        reason="batch_group_count",
    )
    left_to_xla(
        lambda x: lax.reduce_window(x, -jnp.inf, lax.max, [2], [1], [(2, 2)]),
        x[0, 0],
        op="reduce_window_max",
        reason="whole window",
    )
    left_to_xla(lambda x: x @ x, jnp.ones((2, 2), jnp.int32), op="dot_general", reason="int32")
