import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from .checks import left_to_xla, normal, on_engine

SIZES = np.float32([1e-20, 1e-6, 1e-3, 0.1, 0.124, 0.126, 0.5, 1, 1.5, 2.5, 4, 8.5, 30])
FINITE = np.concatenate([-SIZES, [0], SIZES], dtype=np.float32)
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 88.5, 1e30])
INTEGERS = np.int32([0, 1, -1, 7, -7, 2**24 + 1, -(2**24) - 1, 123456789, 2**31 - 1, -(2**31)])

ANY_FLOAT = [
    *(lax.abs, lax.neg, lax.sign, lax.floor, lax.ceil, lax.square, lax.is_finite, lax.round),
    *(lax.exp, lax.exp2, lax.expm1, lax.logistic, lax.tanh, lax.erf, lax.erfc, jnp.round),
    *(lax.sin, lax.cos, lax.tan, lax.atan, lax.sinh, lax.cosh, jax.nn.relu, jax.nn.relu6),
]
POSITIVE = [lax.log, lax.log1p, lax.sqrt, lax.rsqrt]
ACTIVATIONS = [
    *(jax.nn.gelu, jax.nn.silu, jax.nn.elu, jax.nn.selu, jax.nn.celu, jax.nn.softplus),
    *(jax.nn.leaky_relu, jax.nn.hard_swish, jax.nn.hard_tanh, jax.nn.mish, jax.nn.log_sigmoid),
    *(jax.nn.softmax, jax.nn.log_softmax, jax.nn.logsumexp, jax.nn.standardize, jax.nn.soft_sign),
    lambda x: jax.nn.gelu(x, approximate=False),
    lambda x: x * 0.5 * (1 + lax.erf(x / 2**0.5)),
]
COMPARISONS = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge]


def name(fn):
    return fn.__name__


def pairs(values):
    return values[:, None], values[None, :]


def each_close(fast, fn, *args):
    np.testing.assert_allclose(fast(*args), fn(*args), rtol=2e-5, atol=1e-37)


@pytest.mark.parametrize("fn", ANY_FLOAT + POSITIVE, ids=name)
def test_each_value_of_a_function_is_close_however_small(fn):
    x = SIZES if fn in POSITIVE else FINITE
    each_close(on_engine(fn, x), fn, x)


@pytest.mark.parametrize("fn", ANY_FLOAT + POSITIVE + ACTIVATIONS, ids=name)
def test_nan_and_infinity_behave_as_in_jax(fn):
    fast = on_engine(fn, np.float32([0.5, 2]))
    for value in SPECIAL[:-1]:
        x = np.float32([value, 2])
        np.testing.assert_allclose(fast(x), jax.jit(fn)(x), rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("fn", ACTIVATIONS, ids=name)
def test_activations(fn):
    on_engine(fn, normal(3, 17) * 3)


@pytest.mark.parametrize("fn", [lax.add, lax.sub, lax.mul, lax.div, lax.max, lax.min, *COMPARISONS])
def test_binary_floats(fn):
    on_engine(fn, normal(2, 1, 3), normal(1, 4, 3))
    on_engine(lambda x: (fn(x, 0.75), fn(0.75, x), fn(x, normal(3))), normal(3, seed=1))
    x, y = np.broadcast_arrays(*pairs(SPECIAL))
    each_close(on_engine(fn, x, y, fallback=None), fn, x, y)


@pytest.mark.parametrize("exponent", [-3, -1, 0, 1, 2, 5, 0.5, -1.5])
def test_powers(exponent):
    on_engine(lambda x: x**exponent + x, jnp.abs(normal(5)) + 0.5)
    on_engine(lambda x: x**exponent + x, FINITE[2:-2], fallback=None)
    on_engine(lax.pow, np.float32([-2, 3]), np.int32([3, -2]))


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_integers_are_exact_beyond_float32(precision):
    binary = [lax.add, lax.sub, lax.mul, lax.max, lax.min, *COMPARISONS]
    binary += [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor]
    unary = [lax.abs, lax.neg, lax.sign, lax.square, lax.bitwise_not, lambda x: x**3, jnp.sum]

    def fn(x, y):
        return [f(x, y) for f in binary], [f(x) for f in unary], jnp.cumsum(x), jnp.clip(x, -9, y)

    on_engine(fn, *pairs(INTEGERS), precision=precision)


INTEGER_STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * 3 - b,
    lambda a, b: a * b + (2**24 + 1),
    lambda a, b: jnp.where(a < b, a, b + 1),
    lambda a, b: jnp.clip(a, -5, 2**25 + 1),
    lambda a, b: jnp.maximum(a, 0),
    lambda a, b: (a == b + 1) * a,
    lambda a, b: jnp.where(a.astype(jnp.float32) > 0.5, b, a),
    lambda a, b: (a.astype(jnp.float32) * 0.5).astype(jnp.int32),
    lambda a, b: a // 7 + b % 5,
    lambda a, b: a - b.max(),
    lambda a, b: a.sum() + jnp.pad(b, (1, 0), constant_values=2**24 + 1)[:-1],
]


@settings(max_examples=25)
@given(st.lists(st.sampled_from(INTEGER_STEPS), min_size=2, max_size=5), st.booleans())
def test_fused_integer_chains_are_exact(steps, small):
    def fn(a, b):
        for step in steps:
            a, b = step(a, b), a
        return a, b

    x = INTEGERS % 1000 - 500 if small else INTEGERS
    on_engine(fn, x, x[::-1].copy(), fallback=None)


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("fn", [lax.div, lax.rem, jnp.floor_divide, jnp.mod], ids=name)
def test_integer_division(fn, precision):
    x = np.int32([0, 1, -1, 6, -7, 49, 3000, -(2**23) + 1, 2**23 - 1])
    on_engine(fn, x[:, None], np.int32([[1, -1, 3, -3, 7, 49, 1001]]), precision=precision)
    on_engine(lambda x: fn(x, 49), np.arange(-5000, 5000, dtype=np.int32), precision=precision)
    on_engine(fn, *pairs(INTEGERS), fallback=True, precision=precision)


def test_booleans():
    def fn(a, b):
        return a & b, a | b, a ^ b, ~a, a == b, a < b, a >= b, jnp.where(a, b, ~b)

    on_engine(fn, *pairs(np.array([False, True])))


def test_select_among_many():
    on_engine(lax.select_n, np.int32([0, 2, 1]), *(normal(3, seed=i) for i in range(3)))
    on_engine(lax.select_n, np.True_, normal(3), normal(3, seed=1))
    on_engine(lambda x: lax.select_n(np.array([True, True]), x, -x), normal(2))
    on_engine(lax.clamp, normal(4), normal(4, seed=1), normal(4, seed=2))


@pytest.mark.parametrize("target", ["float32", "int32", "bool"])
@pytest.mark.parametrize("source", ["float32", "bfloat16", "float16", "int32", "uint8", "bool"])
def test_conversions(source, target):
    x = jnp.array([-2.7, -0.5, 0, 0.4, 1, 2.5, 200]).astype(source)
    on_engine(lambda x: (y := x[::-1].astype(target), y.astype("float32")), x)


def test_a_float_beyond_int32_saturates():
    on_engine(lambda x: x.astype(jnp.int32), SPECIAL, fallback=True)


def test_inexact_types_stay_in_xla():
    left_to_xla(lambda x: x + x, np.uint8([200]), op="add", reason="uint8")
    left_to_xla(jnp.sin, jnp.ones(2, jnp.bfloat16), op="sin", reason="bfloat16")
    left_to_xla(lambda x: lax.rem(x, 0.1), normal(3), op="rem", reason="float32")
    left_to_xla(jnp.sin, jnp.ones(2, jnp.complex64), op="sin", reason="no type")
    left_to_xla(jnp.sin, jnp.ones((0, 2)), op="sin", reason="sizes above zero")
    left_to_xla(jnp.float16, normal(3), op="convert_element_type", reason="round to float16")
    with jax.enable_x64():
        left_to_xla(jnp.sin, np.ones(2), op="sin", reason="float64")
