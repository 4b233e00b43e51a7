"""The attention layers of JAX and of five libraries, with masks, bias and grouped heads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.backends.checks import normal

from .checks import B, D, H, S, T, check

WIDTH = 8
X, MEMORY = normal(B, T, WIDTH), normal(B, S, WIDTH)
IS_TOKEN = np.arange(T) < np.array([[T], [6]])
IS_KEY = np.arange(S) < np.array([[S], [0]])


def filled(shapes):
    """Random parameters, without compiling an initializer."""
    return jax.tree.map(lambda x: normal(*x.shape) / 2, shapes)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "mask": IS_KEY[:, None, None], "return_residual": True},
        {"local_window_size": (3, 2), "query_seq_lengths": np.int32([T, 4])},
    ],
    ids=["causal", "window"],
)
def test_dot_product_attention_with_grouped_heads(options):
    def model(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, **options)

    check(model, normal(B, T, 2 * H, D), normal(B, S, H, D), normal(B, S, H, D, seed=1))


def test_dot_product_attention_with_bias_in_bfloat16():
    q, k, bias = (normal(*s).astype(jnp.bfloat16) for s in ((B, T, H, D), (B, S, 1, D), (H, T, S)))
    check(jax.nn.dot_product_attention, q, k, k, bias, may_hold=H * T * S)


def test_linen_layers_that_share_a_mask():
    from flax import linen

    class Decoder(linen.Module):
        @linen.compact
        def __call__(self, x):
            padding = linen.make_attention_mask(jnp.asarray(IS_TOKEN), IS_TOKEN)
            mask = linen.combine_masks(linen.make_causal_mask(x[..., 0]), padding)
            for _ in range(2):
                x += linen.MultiHeadDotProductAttention(2, use_bias=False)(x, mask=mask)
            return x

    params = filled(jax.eval_shape(Decoder().init, jax.random.key(0), X))
    check(Decoder().apply, params, X, regions=2, having=(T, T))


def test_nnx():
    from flax import nnx

    layer = nnx.eval_shape(
        lambda: nnx.MultiHeadAttention(2, WIDTH, use_bias=False, decode=False, rngs=nnx.Rngs(0))
    )
    structure, state = nnx.split(layer)

    def model(state, x):
        return nnx.merge(structure, state)(x, mask=nnx.make_causal_mask(x[..., 0]))

    check(model, filled(state), X, having=(T, T))


def test_equinox():
    import equinox as eqx

    layer = eqx.filter_eval_shape(eqx.nn.MultiheadAttention, 2, WIDTH, key=jax.random.key(0))
    shapes, static = eqx.partition(layer, lambda x: isinstance(x, jax.ShapeDtypeStruct))

    def model(params, x, memory):
        attend, mask = eqx.combine(params, static), jnp.tri(T, S, dtype=bool)
        return jax.vmap(lambda x, m: attend(x, m, m, mask=mask))(x, memory)

    check(model, filled(shapes), X, MEMORY)


def test_haiku():
    import haiku as hk

    @hk.without_apply_rng
    @hk.transform
    def model(x, memory):
        layer = hk.MultiHeadAttention(H, D, w_init=jnp.zeros, value_size=5, with_bias=False)
        return layer(x, memory, memory, mask=IS_KEY[:, None, None])

    params = filled(jax.eval_shape(model.init, jax.random.key(0), X, MEMORY))
    check(model.apply, params, X, MEMORY)


@pytest.mark.parametrize("kind", ["plain", "grouped", "with scores"])
def test_keras(kind):
    import keras

    settings = {"use_bias": False, "kernel_initializer": "zeros"}
    if kind == "grouped":
        layer = keras.layers.GroupQueryAttention(D, 4, 2, **settings)
    else:
        layer = keras.layers.MultiHeadAttention(H, D, **settings)
    layer.build(X.shape, MEMORY.shape)
    with_scores = kind == "with scores"  # Keras then writes the attention out itself.

    def model(params, x, memory):
        y, _ = layer.stateless_call(
            params, [], x, memory, use_causal_mask=True, return_attention_scores=with_scores
        )
        return y[0] if with_scores else y

    check(model, [normal(*v.shape) / 2 for v in layer.trainable_variables], X, MEMORY)
