"""Programs that OpenVINO's own rewrites get wrong. The self-check is off, so each must be built
right and stay on the engine."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg

from .checks import left_to_xla, normal, on_engine

EXACT = {"rtol": 0, "atol": 0}


def total(x):
    return x.sum(-1, keepdims=True)


def conv(x, kernel, stride=1, padding="SAME", groups=1):
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, feature_group_count=groups)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: 1 / x.sum(-1),
        lambda x: 3 / (x @ jnp.ones((8, 8))),
        lambda x: 3 - (x @ jnp.ones((8, 8))),
        lambda x: x * (1 / jnp.sqrt(total(x**2) / 8 + 1e-6)),
        lambda x: jnp.exp(x / 8) * (1 / total(jnp.exp(x / 8))),
        lambda x: x * (255 / x.max()),
    ],
)
def test_a_constant_on_the_left_stays_there(fn):
    on_engine(fn, jnp.arange(1.0, 33.0).reshape(4, 8))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_constant_after_a_reduction_lands_on_its_own_axis(dtype):
    bias = np.array([10, 20, 30], dtype)

    def fn(x, y, z):
        return x.max(-1) + bias, y.sum(-1) * bias, z / jnp.sqrt(total(z**2) + bias[:, None])

    on_engine(fn, *((normal(2, 3, 4, seed=i) * 9).astype(dtype) for i in range(3)))


def test_a_reduction_of_integers_can_be_negated():
    x = (normal(3, 3, 3) * 9).astype(jnp.int32)
    on_engine(lambda x, y: (-x.min((1, 2), keepdims=True), 3 - y.max(1, keepdims=True)), x, x)


@pytest.mark.parametrize("before", [lambda x: x, lambda x: x[:, None] @ np.ones((1, 2), "f4")])
def test_a_shift_comes_before_its_scale(before):
    def fn(a, b, seconds):
        bucket = jnp.floor((before(a) - 18) / 5).astype(jnp.int32)
        return bucket, jnp.sqrt((before(b) - 18) / 10), (before(seconds) - 1.7e9) / 3600

    age = np.arange(18, 50, dtype=np.float32)
    on_engine(fn, age, age, np.float32(1.7e9) + 128 * np.arange(8, dtype=np.float32), rtol=1e-6)


def test_a_scale_stays_out_of_the_weights_before_a_rounding():
    images = np.random.default_rng(0).integers(0, 256, (1, 1, 30, 30)).astype(np.float32)
    on_engine(lambda x: jnp.floor(conv(x, np.ones((2, 1, 3, 3), "f4")) / 9), images, **EXACT)


def test_softplus_by_hand_is_never_negative():
    x = -np.arange(18, 80, dtype=np.float32)
    on_engine(lambda x: jnp.sqrt(jnp.log(1 + jnp.exp(x))), x, **EXACT)


@pytest.mark.parametrize("before", [lambda x: x, lambda x: x @ jnp.eye(2), lambda x: x.max(0)])
@pytest.mark.parametrize("fn", [jax.nn.sigmoid, jnp.exp, jax.nn.softmax, lambda x: -jax.nn.silu(x)])
def test_the_smallest_results_have_a_logarithm(fn, before):
    on_engine(lambda x: jnp.log(fn(before(x))), np.float32([[-87, -0.01]]))


def test_rounding_beside_a_half():
    halves = np.float32([0.5, -0.5, 1.5, 2.5, 2**22 + 0.5, 2**23 + 1])
    x = np.concatenate([np.nextafter(halves, np.float32(0)), halves, halves * np.float32(1.0001)])
    on_engine(lambda x: (lax.round(x), jnp.round(x)), x, **EXACT)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_fill_is_rounded_to_its_table(dtype):
    def fn(table, ids):
        return jnp.take(table, ids, 0, fill_value=0.1).astype(jnp.float32)

    on_engine(fn, jnp.ones((6, 2), dtype), jnp.array([0, 9]), **EXACT)


@pytest.mark.parametrize(
    "kernel",
    [jax.nn.softmax, jax.nn.gelu, lambda h: jax.nn.gelu(h, False), jax.nn.silu, jax.nn.hard_swish],
)
def test_a_kernel_of_a_value_that_a_constant_mask_replaces(kernel):
    def fn(x):
        return kernel(jnp.where(np.zeros((2, 4), bool), x, normal(2, 4)))

    on_engine(lambda x: fn(x) + x, jnp.ones((2, 4)))
    on_engine(fn, jnp.ones((2, 4)))


@pytest.mark.parametrize("ends", [(1, 0), (1, 1), (2, 1)])
@pytest.mark.parametrize(
    "padded",
    [
        lambda h, w, ends: conv(h, w, 2, [ends] * 2),
        lambda h, w, ends: conv(jnp.pad(h, [(0, 0), (0, 0), ends, ends]), w, 2),
        lambda h, w, ends: conv(jnp.tanh(conv(h, w, 1, [ends] * 2)), w, 2),
    ],
)
def test_a_stride_does_not_move_past_the_padding_of_a_pointwise_convolution(padded, ends):
    def fn(x):
        return padded(jax.nn.relu(conv(x, normal(4, 4, 3, 3))), normal(4, 4, 1, 1), ends)

    on_engine(fn, normal(2, 4, 8, 8), atol=1e-4)


def test_a_scale_for_each_position_stays_on_the_map():
    def fn(x):
        return conv(jnp.tanh(x) * normal(7, 7), normal(4, 1, 7, 7), groups=4)

    on_engine(fn, normal(2, 4, 7, 7))


def test_the_magnitude_of_a_joined_vector_leaves_the_vector_alone():
    on_engine(lambda a, b: (abs(both := jnp.concatenate([a, b])), both * 2), normal(3), normal(4))


@pytest.mark.parametrize(("order", "axis"), [((1, 0), 1), ((0, 1), 0), ((0, 0), 1), ((0, 1), 1)])
def test_convolutions_of_pieces_keep_their_order(order, axis):
    def fn(x):
        pieces = jnp.split(x, 2, 1)
        convolved = [conv(pieces[p], normal(2, 2, 3, 3, seed=i)) for i, p in enumerate(order)]
        return jnp.concatenate(convolved, axis)

    on_engine(fn, normal(1, 4, 5, 5))


def test_a_reshape_after_a_matmul_need_not_undo_the_one_before():
    def fn(a, x):
        return (a @ x.transpose(1, 2, 0).reshape(3, -1)).reshape(3, 2, 4).transpose(2, 0, 1)

    on_engine(fn, normal(3, 3), normal(2, 3, 4))


@pytest.mark.parametrize("is_eager", [False, True])
@pytest.mark.parametrize(("debug", "x"), [(jax.debug_nans, -1.0), (jax.debug_infs, 0.0)])
def test_debugging_names_the_operation(debug, x, is_eager):
    fast = jg.optimize_for(lambda x: abs(jnp.log(x)) + 1, "openvino")
    assert fast.graph(jnp.full(2, x)).regions
    with debug(True), pytest.raises(FloatingPointError, match="encountered in log"):
        jax.block_until_ready((fast if is_eager else jax.jit(fast))(jnp.full(2, x)))


def test_numpy_weights_are_copied_for_recomputing_too():
    weights = np.ones((2, 2), np.float32)
    x = np.float32([[1, 2], [np.nan, 0]])
    fast = on_engine(lambda x: jax.nn.relu(x @ weights), np.ones_like(x))
    weights *= 5
    np.testing.assert_array_equal(fast(x)[0], [3, 3])


@pytest.mark.parametrize("window", [(1, 41), (7, 7), (2, 2)])
def test_window_sums_of_whole_numbers_are_exact(window):
    image = np.random.default_rng(0).integers(0, 256, (12, 48)).astype(np.float32)
    on_engine(lambda x: lax.reduce_window(x, 0.0, lax.add, window, (1, 1), "SAME"), image, **EXACT)


@pytest.mark.parametrize(("weight", "shift"), [(1, 1.7e9), (1, 1000), (0.5, 0.85e9)])
def test_a_shift_after_exact_sums_stays_before_its_scale_when_more_sums_follow(weight, shift):
    def fn(x):
        return ((x @ (weight * np.eye(2, dtype="f4")) - shift) / 3600) @ normal(2, 8)

    start = np.float32(shift / weight)
    on_engine(fn, start + np.spacing(start) * np.arange(8, dtype="f4").reshape(4, 2), atol=0)


def test_a_scalar_can_be_tiled():
    on_engine(lambda x: (y := x * 2, jnp.tile(y, ())), jnp.float32(3))


def test_too_many_axes_stay_in_xla():
    left_to_xla(lambda x: x + 1, jnp.ones((2,) * 13, int), op="add", reason="at most 12 axes")

    def spread(x):
        return lax.pad(x, 0, [(0, 0, 1)] + [(0, 0, 0)] * 11)

    left_to_xla(spread, jnp.ones((2,) * 12, int), op="pad", reason="more than 12 axes")


def test_a_long_run_with_the_same_constants_compiles():
    def fn(x):
        for _ in range(12):
            x = jnp.where(x > 0.5, x - 1, x * 1.5 + 0.1)
        return x

    on_engine(fn, normal(8, 4))
