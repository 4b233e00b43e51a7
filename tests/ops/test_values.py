"""Outputs and first derivatives against the NumPy loop and known answers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxgraph import ops

from .oracle import DIRECTIONS, LAYOUTS, METHODS, TIES, assert_same, check, expected, sources, tied

NAN, INF = np.nan, np.inf
each_method = pytest.mark.parametrize("method", METHODS)


@pytest.fixture(params=["associative", "tiled", "stepwise", "unrolled", "tile by tile"])
def along_line(request):
    """Pool one line by each scan, to get its output and gradient."""
    rows = 300 if request.param in ("unrolled", "tile by tile") else 1
    method = request.param if request.param in METHODS else "sequential"
    # Long lines are tiled. What follows the line has no cotangent, so it changes no gradient.
    extra = 19 if request.param in ("tiled", "tile by tile") else 0

    def run(line, ties="first", weights=1, dtype=np.float32):
        cotangent = np.broadcast_to(np.array(weights, dtype), len(line))
        x, cotangent = (
            np.tile(np.pad(np.array(a, dtype), (0, extra)), (rows, 1)) for a in (line, cotangent)
        )
        y, back = jax.vjp(lambda x: ops.corner_pool(x, "right", "HW", ties, method=method), x)
        (gradient,) = back(cotangent)
        return tuple(np.asarray(a, float)[-1, : len(line)] for a in (y, gradient))

    return run


@each_method
@settings(max_examples=5)
@given(data=st.data())
def test_tie_heavy_maps_match_the_loop(method, data):
    layout = data.draw(st.sampled_from(LAYOUTS))
    shape = [data.draw(st.integers(1, 20 if axis in "HW" else 3)) for axis in layout]
    levels = st.sampled_from([0.0, -0.0, 1.0, 2.0, -1.0, -INF, INF, NAN])
    x = data.draw(arrays(np.float32, shape, elements=levels))
    direction, ties = data.draw(st.sampled_from(DIRECTIONS)), data.draw(st.sampled_from(TIES))
    check(x, tied(shape)[1], direction, layout, ties, method)


@settings(max_examples=5)
@given(length=st.integers(2, 70), seed=st.integers(0, 999))
def test_maps_large_enough_to_tile_match_the_loop(length, seed):
    random = np.random.default_rng(seed)
    direction, ties, layout = (str(random.choice(c)) for c in (DIRECTIONS, TIES, LAYOUTS))
    along, across = "HW" if direction in ("top", "bottom") else "WH"
    shape = [{along: length, across: 1100 // length + 1}.get(axis, 2) for axis in layout]
    x, weights = tied(shape, seed=seed)
    rare = random.random(shape) < 0.03
    x[rare] = random.choice([NAN, INF, -INF, -1], rare.sum())
    check(x, weights, direction, layout, ties, "sequential")


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_tiles_along_the_last_axis_and_along_another(direction):
    check(*tied((35, 43)), direction, "HW")


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_and_direction(layout, direction):
    x, _ = tied([{"N": 2, "C": 3, "H": 5, "W": 4}[axis] for axis in layout])
    assert_same(ops.corner_pool(x, direction, layout), x[sources(x, direction, layout, "first")])


@each_method
@pytest.mark.parametrize(
    "shape", [(0, 3, 2), (2, 0, 2), (2, 3, 0), (2, 1, 3), (1, 3, 1), (1, 1, 1)]
)
def test_sizes_zero_and_one(shape, method):
    check(*tied(shape), "top", "CHW", method=method)


@each_method
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float64])
def test_float_types(dtype, method):
    with jax.enable_x64(dtype == jnp.float64):
        x, weights = tied((60, 19), dtype)
        x[::7, 4] = NAN
        check(x, weights, "left", "HW", "last", method)


@each_method
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint64])
def test_integers_keep_every_bit(dtype, method):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    levels = np.array([low, low + 1, high - 1, high], dtype)
    x = np.random.default_rng(0).choice(levels, (19, 60))
    with jax.enable_x64():
        y = ops.corner_pool(x, "top", "HW", method=method)
    assert y.dtype == dtype
    np.testing.assert_array_equal(y, np.maximum.accumulate(x[::-1])[::-1])


@pytest.mark.parametrize(
    ("line", "first", "last"),
    [
        ([1, 1, 1, 1], [4, 0, 0, 0], [1, 1, 1, 1]),
        ([1, 3, 3, 2], [1, 3, 0, 0], [1, 1, 2, 0]),
        ([-INF, -INF, INF, INF], [2, 0, 2, 0], [1, 1, 1, 1]),
        ([1, NAN, 3, NAN], [1, 3, 0, 0], [1, 2, 0, 1]),
        ([-0.0, 0.0, -0.0, 0.0], [4, 0, 0, 0], [1, 1, 1, 1]),
    ],
)
def test_tie_rules(along_line, line, first, last):
    assert along_line(line, "first")[1].tolist() == first
    assert along_line(line, "last")[1].tolist() == last


@each_method
@pytest.mark.parametrize(("ties", "wanted"), [("first", [4, 0, 0, 0]), ("last", [1, 1, 1, 1])])
def test_a_column_of_ones(ties, wanted, method):
    def total(x):
        return ops.corner_pool(x, "bottom", "HW", ties, method=method).sum()

    assert jax.grad(total)(jnp.ones((4, 1))).ravel().tolist() == wanted


def test_nan_propagates(along_line):
    np.testing.assert_array_equal(along_line([1, 3, NAN, 5, 4])[0], [1, 3, NAN, NAN, NAN])


def test_a_bad_cotangent_reaches_only_its_winner(along_line):
    _, gradient = along_line([1, 0, 2, 0, 3], weights=[1, INF, 2, NAN, 4])
    np.testing.assert_array_equal(gradient, [INF, 0, NAN, 0, 4])


@pytest.mark.parametrize(("dtype", "big"), [(jnp.bfloat16, 256), (jnp.float16, 2048)])
def test_half_precision_gradients_accumulate_in_float32(along_line, dtype, big):
    # `big + 1` rounds to `big` in this type, so a narrow sum in any order loses some of the ones.
    _, gradient = along_line([0] * 18, weights=[big, 1, 1, -big, 1, 1] * 3, dtype=dtype)
    assert gradient[0] == 12


@each_method
@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_ties_made_by_rounding_survive_fusion(dtype, ties, method):
    @jax.jit
    def run(raw):
        x = (raw * 0.01 + 1).astype(dtype)
        y, back = jax.vjp(lambda x: ops.corner_pool(x, "right", "HW", ties, method=method), x)
        return x, back(jnp.ones_like(y))[0]

    x, gradient = run(np.random.default_rng(0).random((60, 24), np.float32))
    assert_same(gradient, expected(x, np.ones(x.shape), "right", "HW", ties)[2])


@each_method
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_mmcv_matrices(outside_case, direction, method):
    case = json.loads(outside_case("mmcv_corner_pool.json").read_text())
    x = jnp.array(case["tb_input" if direction in ("top", "bottom") else "lr_input"], float)
    y = ops.corner_pool(x[None, None], direction, "NCHW", "last", method=method)
    assert y[0, 0].tolist() == case[direction]
