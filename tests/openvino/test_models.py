"""Models as their libraries write them: each must become one region."""

import itertools

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from flax import linen

import jaxgraph as jg

from .checks import normal, on_engine

KEY = jax.random.key(0)
IMAGES = normal(2, 16, 16, 3)
IDS = np.int32([[3, 9, 1, 4, 0, 0], [7, 7, 2, 19, 5, 8]])


def randomised(init, *args):
    """Random values for what `init` makes, whose own would be slow to compile. They would also
    start biases at zero and scales at one, and so hide a rule that drops them."""
    seeds = itertools.count()

    def fill(x):
        if not isinstance(x, jax.ShapeDtypeStruct):
            return x
        noise = np.asarray(normal(*x.shape, seed=next(seeds)))
        return jax.device_put(noise * x.size**-0.25 if x.ndim > 1 else 0.3 + 0.2 * abs(noise))

    return jax.tree.map(fill, eqx.filter_eval_shape(init, *args))


def linen_vision():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.Conv(8, (3, 3), 2)(x)
            x = linen.relu(linen.BatchNorm(use_running_average=True)(x))
            x = linen.max_pool(x, (3, 3), (2, 2), "SAME")
            y = linen.Conv(8, (3, 3), feature_group_count=8, kernel_dilation=2)(x)
            y = linen.GroupNorm(2)(y) * linen.sigmoid(linen.Dense(8)(y.mean((1, 2), keepdims=True)))
            x = linen.ConvTranspose(4, (3, 3), (2, 2))(jnp.concatenate([x, linen.silu(y)], -1))
            x = linen.Conv(4, (3, 3), padding="CIRCULAR")(x)
            x = jax.image.resize(linen.avg_pool(x, (2, 2), (2, 2)), (2, 6, 6, 4), "bilinear")
            return linen.Dense(5)(x.reshape(2, -1))

    params = randomised(Net().init, KEY, IMAGES)
    return lambda x: Net().apply(params, x), IMAGES


def linen_transformer():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, ids):
            embed = linen.Embed(20, 16)
            mask = linen.combine_masks(
                linen.make_causal_mask(ids), linen.make_attention_mask(ids > 0, ids > 0)
            )
            x = embed(ids)
            x += linen.MultiHeadDotProductAttention(4)(linen.LayerNorm()(x), mask=mask)
            x += linen.remat(linen.Dense)(16)(linen.gelu(linen.Dense(32)(linen.RMSNorm()(x))))
            return linen.log_softmax(embed.attend(x))

    params = randomised(Net().init, KEY, IDS)
    return lambda ids: Net().apply(params, ids), IDS


def nnx_transformer():
    from flax import nnx

    rngs = nnx.Rngs(0)
    embed, norm = nnx.Embed(20, 16, rngs=rngs), nnx.LayerNorm(16, rngs=rngs)
    attention = nnx.MultiHeadAttention(4, 16, decode=False, rngs=rngs)

    def net(ids):
        x = embed(ids)
        x = norm(x + attention(x, mask=nnx.make_causal_mask(ids)))
        angles = jnp.arange(6)[:, None, None] * 100.0 ** (-jnp.arange(4) / 4)
        q = x.reshape(2, 6, 4, 4) * jnp.cos(angles)
        lengths = (ids > 0).sum(1)
        return jax.nn.dot_product_attention(
            q, q[:, :, :2], q[:, :, 2:], is_causal=True, key_value_seq_lengths=lengths
        )

    return net, IDS


def equinox_vision():
    nn = eqx.nn
    layers = lambda: [  # noqa: E731
        *(nn.Conv2d(3, 8, 3, 2, 1, key=KEY), nn.GroupNorm(2, 8), nn.Lambda(jax.nn.hard_swish)),
        *(
            nn.MaxPool2d(3, 2, 1),
            nn.Conv2d(8, 8, 3, padding=1, groups=4, key=KEY),
            nn.Lambda(nn.PReLU()),
        ),
        *(nn.ConvTranspose2d(8, 4, 2, 2, key=KEY), nn.AvgPool2d(2, 2), nn.AdaptiveAvgPool2d(3)),
        *(nn.Lambda(jnp.ravel), nn.Linear(36, 5, key=KEY)),
    ]
    return jax.vmap(nn.Sequential(randomised(layers))), IMAGES.transpose(0, 3, 1, 2)


def equinox_transformer():
    nn = eqx.nn
    embed, attention, norm, mlp = randomised(
        lambda: (
            nn.Embedding(20, 16, key=KEY),
            nn.MultiheadAttention(4, 16, key=KEY),
            nn.LayerNorm(16),
            nn.MLP(16, 16, 32, 1, jax.nn.gelu, key=KEY),
        )
    )

    def net(ids):
        x = nn.RotaryPositionalEmbedding(16)(jax.vmap(embed)(ids))
        x = jax.vmap(norm)(x + attention(x, x, x, mask=jnp.tri(6, dtype=bool)))
        return jax.vmap(mlp)(x)

    return jax.vmap(net), IDS


def haiku_vision():
    def net(x):
        x = hk.Conv2D(8, 3, 2)(x)
        x = hk.max_pool(jax.nn.relu6(hk.InstanceNorm(True, True)(x)), (3, 3, 1), (2, 2, 1), "SAME")
        x = hk.avg_pool(hk.DepthwiseConv2D(2, 3)(x), (1, 3, 3, 1), 1, "SAME")
        return hk.Linear(5)(hk.Flatten()(hk.Conv2DTranspose(4, 3, 2)(x)))

    model = hk.without_apply_rng(hk.transform(net))
    params = randomised(model.init, KEY, IMAGES)
    return lambda x: model.apply(params, x), IMAGES


def haiku_transformer():
    def net(ids):
        x = hk.LayerNorm(-1, True, True)(hk.Embed(20, 16)(ids))
        attention = hk.MultiHeadAttention(4, 4, w_init=hk.initializers.VarianceScaling())
        x += attention(x, x, x, mask=(ids > 0)[:, None, None, :])
        return hk.nets.MLP([32, 5])(hk.RMSNorm(-1)(x))

    model = hk.without_apply_rng(hk.transform(net))
    params = randomised(model.init, KEY, IDS)
    return lambda ids: model.apply(params, ids), IDS


def keras_vision():
    layers = keras.layers
    model = keras.Sequential(
        [
            *(keras.Input((16, 16, 3)), layers.Rescaling(0.5), layers.ZeroPadding2D()),
            *(layers.Conv2D(8, 3, 2), layers.BatchNormalization(), layers.ReLU(6.0)),
            *(layers.DepthwiseConv2D(3, padding="same"), layers.SeparableConv2D(8, 3)),
            *(layers.MaxPooling2D(), layers.UpSampling2D(), layers.AveragePooling2D(3, 1, "same")),
            *(layers.GlobalAveragePooling2D(), layers.Dense(5, "softmax")),
        ]
    )
    return model, IMAGES


def keras_transformer():
    layers = keras.layers
    ids = keras.Input((6,), dtype="int32")
    x = layers.Embedding(20, 16, mask_zero=True)(ids)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 4)(x, x, use_causal_mask=True))
    return keras.Model(ids, layers.Dense(5)(layers.Dense(32, "gelu")(x))), IDS


def hand_written_attention():
    table = normal(20, 16)

    def net(ids):
        x = table[ids]
        scores = jnp.where((ids > 0)[:, None, :], x @ x.mT / 4, -jnp.inf)
        return jax.nn.softmax(scores + jnp.triu(jnp.full((6, 6), -jnp.inf), 1)) @ x

    return net, IDS


@pytest.mark.parametrize(
    "build",
    [
        *(linen_vision, linen_transformer, nnx_transformer, equinox_vision, equinox_transformer),
        *(haiku_vision, haiku_transformer, keras_vision, keras_transformer, hand_written_attention),
    ],
)
def test_model_is_one_region(build):
    keras.utils.set_random_seed(0)
    fn, x = build()
    on_engine(lambda x: fn(x), x, rtol=1e-4, check=True)
    low = jg.optimize_for(lambda x: fn(x), "openvino", precision="bf16")
    assert low.graph(x).regions and "disagrees" not in low.graph(x).report()
    jg.verify(jax.jit(lambda x: fn(x)), low, x, rtol=3e-2)


def test_a_fully_masked_row_is_nan_as_in_jax():
    fn, ids = hand_written_attention()
    on_engine(fn, ids * np.int32([[0], [1]]), fallback=True)
