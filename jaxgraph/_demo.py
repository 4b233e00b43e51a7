"""The network that the command line runs when it is given none."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax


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
