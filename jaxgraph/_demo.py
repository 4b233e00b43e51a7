"""The train step and the network that the command line runs when it is given no function."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax import lax


def small_train_step() -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A step of Adam on a language model with one layer, as one writes it first."""
    random, tx = np.random.default_rng(0), optax.adam(1e-3)
    words, width, heads = 16_000, 128, 4
    shapes = {"words": (words, width), "qkv": (3, width, width), "out": (width, width)}
    params = {name: random.normal(0, 0.05, x).astype(np.float32) for name, x in shapes.items()}

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        h = params["words"][tokens[:, :-1]]
        x = jax.nn.standardize(h)
        q, k, v = ((x @ w).reshape(*h.shape[:2], heads, -1) for w in params["qkv"])
        h += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(h.shape) @ params["out"]
        logits = jax.nn.standardize(h) @ params["words"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(params, tokens)
        updates, state = tx.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    return step, (params, tx.init(params), random.integers(0, words, (1, 2049), np.int32))


def small_resnet() -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A residual network with seeded random weights, which returns its five best scores."""
    random = np.random.default_rng(0)

    def weights(*shape: int) -> Any:
        return (random.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))).astype(np.float32)

    def layer(size: int, inputs: int, outputs: int, stride: int = 1) -> Callable[[Any], Any]:
        kernel, scale, bias = (
            weights(size, size, inputs, outputs),
            weights(outputs),
            weights(outputs),
        )
        layout = ("NHWC", "HWIO", "NHWC")
        return lambda x: (
            lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", None, None, layout)
            * (1 + scale / 4)
            + bias / 4
        )

    stem, head = layer(5, 3, 128, stride=2), weights(128, 100)
    blocks = [(layer(1, 128, 32), layer(3, 32, 32), layer(1, 32, 128)) for _ in range(4)]

    def network(images: jax.Array) -> jax.Array:
        x = jax.nn.relu(stem(images))
        for narrow, mix, widen in blocks:
            x = jax.nn.relu(x + widen(jax.nn.relu(mix(jax.nn.relu(narrow(x))))))
        return lax.top_k(x.mean((1, 2)) @ head, 5)[0]

    return network, (random.normal(size=(4, 96, 96, 3)).astype(np.float32),)
