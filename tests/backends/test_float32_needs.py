"""What both ways to bfloat16 keep in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph.partition.backends._openvino.engine import has_bfloat16

from .checks import conv, named, normal, notes

X, W, HEAD = normal(32, 8), normal(8, 8) * 10, normal(8, 8, seed=1)
TABLE = jnp.asarray(normal(500, 8))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvps(lambda t, *_: t)


def carried(x):
    """The matmul reaches the sine only on the next turn."""
    return lax.scan(lambda h, _: (x @ W, jnp.sin(h)), x, length=2)[1][1]


def through_a_ref(x):
    angles = jax.new_ref(jnp.zeros_like(x))

    def turn(*_):
        wave = jnp.sin(angles[...])
        angles[...] = x @ W
        return None, wave

    return lax.scan(turn, None, length=2)[1][1]


FEATURES = {
    "angle": lambda x: jnp.sin(x @ W),
    "two matmuls back": lambda x: jnp.cos(jnp.tanh(x @ HEAD) @ W),
    "imaginary angle": lambda x: jnp.exp(1j * (x @ W)).real,
    "imaginary power": lambda x: (jnp.e ** (1j * (x @ W))).real,
    "through a Ref": through_a_ref,
    "remainder": lambda x: jnp.mod(x @ W, 3.0),
    "index": lambda x: TABLE[abs(x @ W * 4).astype(jnp.int32)],
    "unsigned": lambda x: (abs(x @ W) * 2).astype(jnp.uint8) % 3 * 1.0,
    "custom derivative": lambda x: straight_through(x @ W * 4) % 2,
    "into a branch": lambda x: lax.cond(x[0, 0] < 9, jnp.sin, jnp.tanh, x @ W),
    "out of a checkpoint": lambda x: jnp.sin(jax.checkpoint(lambda x: x @ W)(x)),
    "carried": carried,
    "while": lambda x: jnp.sin(lax.while_loop(lambda h: h.max() < 9, lambda h: h @ W, x)),
}
WAYS = {"bfloat16": {}, "openvino": {"precision": "bf16"}}


@pytest.mark.parametrize("backend", WAYS)
@pytest.mark.parametrize("name", FEATURES)
def test_what_feeds_an_angle_a_rounding_or_an_index_is_not_rounded(name, backend):
    def fn(x):
        return FEATURES[name](x) @ HEAD

    fast = jg.optimize_for(fn, backend, **WAYS[backend])
    error = jg.verify(jax.jit(fn), jax.jit(fast), X, rtol=2e-2)
    assert fast.graph(X).regions
    if backend == "bfloat16" or has_bfloat16():
        assert error > 1e-4, "the last matmul is rounded"
        assert "needs float32" in notes(fast.graph(X))


def test_the_need_reaches_into_a_region():
    kernel = normal(4, 4, 3, 3)

    def fn(x):
        return jnp.sin(conv(x, kernel) * 9), conv(x, -kernel)

    x, fast = normal(1, 4, 6, 6), jg.optimize_for(fn, ["channels_last", "bfloat16"])
    assert "has 1 region inside channels_last_0" in notes(fast.graph(x))
    jg.verify(lambda x: fn(x)[0], lambda x: fast(x)[0], x)


def test_an_argmax_or_a_constant_angle_costs_no_rounding():
    def fn(x):
        return jnp.argmax((x * jnp.cos(jnp.arange(8.0))) @ W, -1)

    assert len(named("dot_general", jg.optimize_for(fn, "bfloat16"), X)) == 1
    assert jg.optimize_for(fn, "bfloat16").graph(X).regions


def test_openvino_keeps_one_region_where_all_must_be_float32():
    fast = jg.optimize_for(FEATURES["two matmuls back"], "openvino", precision="bf16")
    assert len(fast.graph(X).nodes) == len(fast.graph(X).regions) == 1
    jg.verify(FEATURES["two matmuls back"], fast, X)


def test_openvino_keeps_the_highest_precision():
    def fn(x):
        return jnp.matmul(x, W, precision="highest"), x @ HEAD

    fast = jg.optimize_for(fn, "openvino", precision="bf16")
    np.testing.assert_allclose(fast(X)[0], fn(X)[0], atol=1e-4)
    assert len(fast.graph(X).regions) == 1 + has_bfloat16()


def test_a_cpu_without_bfloat16_computes_in_float32(monkeypatch):
    monkeypatch.setattr("jaxgraph.partition.backends._openvino.has_bfloat16", lambda: False)
    fast = jg.optimize_for(lambda x: x @ W, "openvino", precision="bf16")
    jg.verify(lambda x: x @ W, fast, X, rtol=1e-5)
    assert fast.graph(X).regions and "computes in float32 here" in notes(fast.graph(X))
