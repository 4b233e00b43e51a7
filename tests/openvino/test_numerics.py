"""Places where the engine, left alone, gives another number than JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from .checks import left_to_xla, normal, on_engine

LOWEST = np.finfo(np.float32).min
MASK = np.tri(6, dtype=bool)


@pytest.mark.parametrize(
    ("shape", "axes"), [((1, 512, 512, 3), (1, 2)), ((3_000_017,), 0), ((1_000_000, 3), 0)]
)
def test_long_sums_do_not_drift(shape, axes):
    fast = on_engine(lambda x: x.mean(axes), np.full(shape, 0.9, np.float32), rtol=1e-4)
    np.testing.assert_allclose(fast(np.full(shape, 0.1, np.float32)), 0.1, rtol=3e-5)


def test_long_running_sums_stay_in_xla():
    left_to_xla(jnp.cumsum, np.ones(10_000, np.float32), op="cumsum", reason="drifts")


def test_division_is_correctly_rounded():
    x = np.arange(1, 1000, dtype=np.float32)
    on_engine(lambda x, y: ((x / y).astype(int), jnp.floor(3 * x / y)), x, x, rtol=0, atol=0)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: 0.5 * x * (1 + jnp.tanh(0.79 * (x + 0.0447 * x**3))),
        lambda x: x * jnp.minimum(jax.nn.relu(x + 3), 6) * 0.1666,
        lambda x: 0.5 * x * (1 + jax.lax.erf(x / 1.414)),
    ],
)
def test_a_formula_that_is_nearly_an_activation_is_kept(fn):
    on_engine(fn, normal(5, 40), rtol=2e-6)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jax.nn.softmax(x, where=MASK),
        lambda x: jax.nn.log_softmax(jnp.where(MASK, x, -jnp.inf)),
        lambda x: jax.nn.log_softmax(jnp.where(MASK, x, LOWEST)),
        lambda x: jnp.where(MASK, x, -jnp.inf).max(1),
        lambda x: jnp.where(x > 0, x > 0, MASK),
    ],
)
def test_masks_need_no_recomputing(fn):
    on_engine(fn, normal(6, 6))


def test_a_fully_masked_maximum_is_minus_infinity():
    on_engine(lambda x: jnp.where(~MASK, x, -jnp.inf).max(1), normal(6, 6), fallback=True)


def test_bf16_keeps_the_lowest_float_finite():
    def fn(x, keep):
        return jax.nn.softmax(x @ x.T + (1 - keep.astype(x.dtype)) * LOWEST) @ x

    on_engine(fn, normal(6, 6), np.tri(6, k=-1, dtype=np.int32), precision="bf16", rtol=3e-2)
