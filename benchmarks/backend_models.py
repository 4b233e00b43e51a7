"""Models from four libraries and two pretrained ones, each as (model, params, *inputs)."""

import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .inference import minilm_case, resnet_case

Case = tuple[Callable[..., Any], Any, tuple[Any, ...]]
BATCH = 4


def noise(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)


def equinox_resnet18() -> Case:
    import equinox as eqx
    from equinox import nn

    keys = iter(jax.random.split(jax.random.key(0), 32))

    def conv_norm(inputs: int, outputs: int, size: int, stride: int) -> Any:
        conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, use_bias=False, key=next(keys))
        return nn.Sequential([conv, nn.GroupNorm(32, outputs)])

    stem, blocks, head = conv_norm(3, 64, 7, 2), [], nn.Linear(512, 1000, key=next(keys))
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    for before, width in itertools.pairwise(widths):
        stride = width // before
        shortcut = conv_norm(before, width, 1, stride) if stride > 1 else nn.Identity()
        blocks.append(
            (conv_norm(before, width, 3, stride), conv_norm(width, width, 3, 1), shortcut)
        )
    params, static = eqx.partition((stem, blocks, head), eqx.is_array)

    def one_image(params: Any, x: jax.Array) -> jax.Array:
        stem, blocks, head = eqx.combine(params, static)
        x = nn.MaxPool2d(3, 2, 1)(jax.nn.relu(stem(x)))
        for first, second, shortcut in blocks:
            x = jax.nn.relu(second(jax.nn.relu(first(x))) + shortcut(x))
        return head(x.mean((1, 2)))

    return jax.vmap(one_image, (None, 0)), params, (noise(BATCH, 3, 128, 128),)


def resnet50_channels_first() -> Case:
    """The pretrained ResNet-50 as PyTorch lays it out. `resnet50` shows what that layout costs."""

    def conv_norm(p: Any, x: jax.Array, stride: int = 1) -> jax.Array:
        y = lax.conv_with_general_padding(
            x, p["w"], (stride,) * 2, [(p["w"].shape[-1] // 2,) * 2] * 2, None, None
        )
        mean, var, scale, bias = (p[k][:, None, None] for k in ("mean", "var", "scale", "bias"))
        return (y - mean) * lax.rsqrt(var + 1e-5) * scale + bias

    def model(params: Any, x: jax.Array) -> jax.Array:
        x = jax.nn.relu(conv_norm(params["stem"], x, 2))
        padding = ((0, 0), (0, 0), (1, 1), (1, 1))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)
        for stage, blocks in enumerate(params["stages"]):
            for position, block in enumerate(blocks):
                stride = 2 if stage and not position else 1
                narrow, mix, widen = block["convs"]
                y = jax.nn.relu(conv_norm(mix, jax.nn.relu(conv_norm(narrow, x)), stride))
                x = conv_norm(block["shortcut"], x, stride) if "shortcut" in block else x
                x = jax.nn.relu(x + conv_norm(widen, y))
        return x.mean((2, 3)) @ params["head"]["w"] + params["head"]["b"]

    _, params, (images,) = resnet_case(1)
    params = jax.tree.map(lambda w: w.transpose(3, 2, 0, 1) if w.ndim == 4 else w, params)
    return model, params, (images.transpose(0, 3, 1, 2),)


def haiku_unet() -> Case:
    import haiku as hk

    def block(x: jax.Array, width: int) -> jax.Array:
        for _ in range(2):
            x = jax.nn.relu(hk.Conv2D(width, 3, data_format="NCHW")(x))
        return x

    def unet(x: jax.Array) -> jax.Array:
        skips = []
        for width in (16, 32, 64):
            skips.append(x := block(x, width))
            x = hk.max_pool(x, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        x = block(x, 128)
        for skip in reversed(skips):
            x = hk.Conv2DTranspose(skip.shape[1], 2, 2, data_format="NCHW")(x)
            x = block(jnp.concatenate([x, skip], 1), skip.shape[1])
        return hk.Conv2D(4, 1, data_format="NCHW")(x)

    model, images = hk.without_apply_rng(hk.transform(unet)), noise(BATCH, 3, 64, 64)
    return model.apply, jax.jit(model.init)(jax.random.key(0), images), (images,)


def keras_bottlenecks() -> Case:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)

    def conv_norm(x: Any, width: int, size: int, stride: int = 1) -> Any:
        x = keras.layers.Conv2D(width, size, stride, "same", data_format="channels_first")(x)
        return keras.layers.BatchNormalization(axis=1)(x)

    x = images = keras.Input((3, 96, 96))
    for width in (128, 256, 512):
        x = keras.ops.relu(conv_norm(x, width, 3 if x is images else 1, 2))
        for _ in range(2):
            y = keras.ops.relu(conv_norm(x, width // 4, 1))
            x = keras.ops.relu(x + conv_norm(keras.ops.relu(conv_norm(y, width // 4, 3)), width, 1))
    pooled = keras.layers.GlobalAveragePooling2D("channels_first")(x)
    net = keras.Model(images, keras.layers.Dense(100)(pooled))
    statistics = [variable.value for variable in net.non_trainable_variables]

    def model(params: Any, images: jax.Array) -> jax.Array:
        return net.stateless_call(params, statistics, images)[0]

    return model, [v.value for v in net.trainable_variables], (noise(BATCH, 3, 96, 96),)


def flax_decoder() -> Case:
    from flax import linen

    class Decoder(linen.Module):
        @linen.compact
        def __call__(self, ids: jax.Array) -> jax.Array:
            x, mask = linen.Embed(1000, 256)(ids), linen.make_causal_mask(ids)
            for _ in range(2):
                x += linen.MultiHeadDotProductAttention(4)(linen.LayerNorm()(x), mask=mask)
                x += linen.Dense(256)(linen.gelu(linen.Dense(1024)(linen.LayerNorm()(x))))
            return linen.Dense(1000)(linen.LayerNorm()(x))

    ids = jnp.asarray(np.random.default_rng(0).integers(0, 1000, (1, 2048)))
    return Decoder().apply, jax.jit(Decoder().init)(jax.random.key(0), ids), (ids,)


CASES: dict[str, Callable[[], Case]] = {
    "equinox": equinox_resnet18,
    "haiku": haiku_unet,
    "keras": keras_bottlenecks,
    "flax": flax_decoder,
    "resnet50": functools.partial(resnet_case, 1),
    "resnet50_nchw": resnet50_channels_first,
    "minilm": functools.partial(minilm_case, BATCH),
}
