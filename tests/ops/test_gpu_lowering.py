"""The code that a GPU gets, run on the CPU and compared with the NumPy loop."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgraph import ops

from .oracle import (
    DIRECTIONS,
    LAYOUTS,
    TIES,
    assert_same,
    derivatives,
    expected,
    lowered_for,
    pooled_axis,
    sources,
    tied,
)

on_gpu = partial(lowered_for, "cuda")
# Either side of where a line is first tiled, a tile ends, and its totals are tiled in turn.
LENGTHS = (2, 16, 17, 24, 31, 128, 129, 1033)


def awkward(shape, axis, reverse, dtype, random):
    """Lines that climb in the direction of the flow, so that every tile has winners and ties."""
    steps = random.choice([0, 1], shape, p=[1 - (rise := random.choice([0.04, 0.2])), rise])
    x = np.cumsum(steps, axis) - random.integers(0, 3, shape) - 3.0
    rare = random.random(shape) < 1 / shape[axis]
    x[rare] = random.choice([np.nan, np.inf, -np.inf, -0.0], rare.sum())
    return (np.flip(x, axis) if reverse else x).astype(dtype)


def check_random_map(platform, length, seed):
    random = np.random.default_rng([length, seed])
    direction, ties, layout = (str(random.choice(c)) for c in (DIRECTIONS, TIES, LAYOUTS))
    dtype = [np.float32, jnp.bfloat16][random.integers(2)]
    axis = pooled_axis(direction, layout)
    shape = [length if d == axis else 16 // len(layout) - 1 for d in range(len(layout))]
    shape[-1] *= 1 if axis == len(layout) - 1 else 6
    x = awkward(shape, axis, direction in ("top", "left"), dtype, random)
    weights = tied(shape, dtype, seed)[1]
    weights.flat[random.integers(weights.size, size=2)] = np.inf, np.nan
    pool = partial(ops.corner_pool, direction=direction, layout=layout, ties=ties)
    actual = lowered_for(platform, partial(derivatives, pool))(x, weights)
    assert_same(actual, expected(x, weights, direction, layout, ties))


@pytest.mark.parametrize("length", LENGTHS)
def test_random_maps_match_the_loop(length):
    check_random_map("cuda", length, seed=0)


@pytest.mark.thorough
@pytest.mark.parametrize("platform", ["cuda", "cpu", "tpu"])
@pytest.mark.parametrize("length", [*LENGTHS, 3, 7, 15, 23, 25, 64, 127, 136, 257])
def test_more_random_maps_on_each_platform(platform, length):
    for seed in (1, 2, 3):
        check_random_map(platform, length, seed)


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("direction", ["left", "right"])
def test_lines_of_one_value(direction, ties):
    """They tie with the padding and with the scan's identity, and only the first is sure to win."""
    x = np.repeat(np.float32([[0], [-0.0], [-np.inf], [np.inf], [np.nan], [-1]]), 19, axis=1)
    weights = tied(x.shape)[1]
    pool = partial(ops.corner_pool, direction=direction, layout="HW", ties=ties)
    actual = on_gpu(partial(derivatives, pool))(x, weights)
    assert_same(actual, expected(x, weights, direction, "HW", ties))


@pytest.mark.parametrize("in_axes", [(2, 0), (None, 1)])
def test_vmap(in_axes):
    x, weights = tied((3, 21, 2))
    x = x[[0, 0, 0]] if in_axes[0] is None else x
    args = [
        a[0] if d is None else np.moveaxis(a, 0, d)
        for a, d in zip((x, weights), in_axes, strict=True)
    ]
    pool = partial(ops.corner_pool, direction="top", layout="HW")
    actual = on_gpu(jax.vmap(partial(derivatives, pool), in_axes))(*args)
    assert_same(actual, expected(x, weights, "top", "CHW"))


@pytest.mark.parametrize(("ties", "outer"), [("first", jax.jacfwd), ("last", jax.jacrev)])
def test_second_order(ties, outer):
    x, weights = tied((19, 2))
    index = sources(x, "top", "HW", ties)

    def hessian(pool):
        return outer(jax.grad(lambda x: (weights * pool(x * x) ** 2).sum()))

    pool = partial(ops.corner_pool, direction="top", layout="HW", ties=ties)
    assert_same(on_gpu(hessian(pool))(x), jax.jit(hessian(lambda x: x[index]))(x))


def test_a_pair_in_bfloat16():
    (a, weights), (b, _) = (tied((19, 18), jnp.bfloat16, seed) for seed in (0, 1))

    def both_ways(a, b):
        y, back = jax.vjp(partial(ops.top_left_pool, layout="HW"), a, b)
        return y, *back(weights)

    top, left = expected(a, weights, "top", "HW"), expected(b, weights, "left", "HW")
    assert_same(on_gpu(both_ways)(a, b), (top[0] + left[0], top[2], left[2]))
