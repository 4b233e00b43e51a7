"""A rule binds the same operands however the model is batched, or says why it does not apply."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph as jg
from jaxgraph import partition

from .checks import check, firings, miss, normal, same

# Square, so that no shape gives a wrong binding away.
W, B, V = normal(3, 3), normal(3), normal(3, seed=1)
VECTOR, MATRIX = np.ones(2), np.ones((2, 2))


def mapped(fn, *axes):
    for in_axis, out_axis in axes:
        fn = jax.vmap(fn, (None, in_axis), out_axis)
    return fn


# The axes to map over, and the shape of the batch.
BATCHINGS = {
    "none": ([], (3,)),
    "rows": ([(0, 0)], (3, 3)),
    "one row": ([(0, 0)], (1, 3)),
    "columns": ([(1, 1)], (3, 3)),
    "sequences": ([(0, 0), (0, 0)], (2, 3, 3)),
    "time first": ([(0, 0), (1, 2)], (3, 3, 3)),
    "three deep": ([(0, 0)] * 3, (2, 4, 5, 3)),
}


def coarse(w):
    return jnp.round(w * 2) / 2


def assert_rewrites(model, rule, expected, batching):
    axes, shape = BATCHINGS[batching]
    x, fast = normal(*shape, seed=2), jg.transform(mapped(model, *axes), jg.rewrite(rule))
    assert firings(fast.graph(W, x), rule.name), fast.graph(W, x).report()
    jg.verify(jax.jit(mapped(expected, *axes)), jax.jit(fast), W, x)


@pytest.mark.parametrize("batching", BATCHINGS)
def test_a_product_binds_its_operands_as_they_are_written(batching):
    rule = jg.Rule("left", lambda a, b: a @ b, lambda a, b: coarse(a) @ b)
    assert_rewrites(
        lambda w, x: w @ jnp.tanh(w @ x) + x @ w,
        rule,
        lambda w, x: coarse(w) @ jnp.tanh(coarse(w) @ x) + coarse(x) @ w,
        batching,
    )


@pytest.mark.parametrize("batching", BATCHINGS)
def test_examples_and_a_bias_show_which_operand_is_the_matrix(batching):
    rule = jg.Rule(
        "dense",
        lambda x, w, b: x @ w + b,
        lambda x, w, b: x @ coarse(w) + b,
        example_args=(VECTOR, MATRIX, VECTOR),
    )
    assert_rewrites(lambda w, x: w @ x + B, rule, lambda w, x: coarse(w) @ x + B, batching)


@pytest.mark.parametrize("as_regions", [False, True])
def test_a_sequence_gives_the_same_inside_a_batch(as_regions):
    layer, batch = eqx.nn.Linear(8, 6, use_bias=False, key=jax.random.key(0)), normal(3, 5, 8)
    rule = jg.Rule("weights", lambda w, x: w @ x, lambda w, x: coarse(w) @ x)
    backend = partition.Backend("weights", partition.by_pattern(rule))
    apply = partition.split(backend) if as_regions else jg.rewrite(rule)
    for model, x in ((jax.vmap(layer), batch[0]), (jax.vmap(jax.vmap(layer)), batch)):
        np.testing.assert_allclose(
            jg.transform(model, apply)(x), x @ coarse(layer.weight).T, atol=1e-5
        )


def test_a_transposed_result_has_the_right_gradients():
    model = mapped(lambda w, x: jnp.tanh(w @ x), (0, 0), (0, 0))
    check(model, same(lambda a, b: jnp.tanh(a @ b)), normal(6, 4), normal(2, 5, 4))


def test_a_layer_that_a_batch_would_turn_round_is_declined():
    def layer(w, x):
        return w @ x + B

    rule = jg.Rule("dense", lambda x, w, b: x @ w + b, lambda x, w, b: x @ coarse(w) + b)
    assert "a batch would swap them" in miss(layer, rule, W, V)
    assert_rewrites(layer, rule, lambda w, x: coarse(w) @ x + B, "rows")
    assert "other way round" in jg.rewrite(rule)(jg.trace(mapped(layer, (0, 0)), W, W)).report()
    check(layer, same(lambda x, w, b: x @ w + b), W, V)


def test_a_product_in_the_other_order_is_declined_only_if_that_matters():
    examples = {"example_args": (VECTOR, MATRIX)}
    rule = jg.Rule("weights", lambda x, w: x @ w, lambda x, w: x @ coarse(w), **examples)
    assert "other way round" in miss(jnp.matmul, rule, W, V)
    check(jnp.matmul, same(lambda x, w: x @ w, **examples), W, V)


def test_an_einsum_that_reorders_its_operands_for_a_batch():
    def layer(w, x):
        return jnp.einsum("oi,...i->...o", w, x)

    rule = jg.Rule("weights", lambda x, w: x @ w, lambda x, w: x @ coarse(w))
    jg.verify(lambda w, x: layer(coarse(w), x), jg.transform(layer, jg.rewrite(rule)), W, W)
    assert "a batch would swap them" in miss(layer, rule, W, V)
    assert "a batch would swap them" in miss(mapped(layer, (0, 0)), rule, W, W)


@pytest.mark.parametrize("batching", ["none", "columns", "time first"])
def test_elementwise_operands_keep_their_order(batching):
    rule = jg.Rule("left", lambda a, b: a * b, lambda a, b: coarse(a) * b)
    assert_rewrites(lambda w, x: w[0] * x, rule, lambda w, x: coarse(w[0]) * x, batching)
