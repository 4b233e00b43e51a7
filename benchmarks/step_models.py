"""Train steps of other shapes than a decoder's, each as its step and what makes its arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from . import decoder, recomputation


class TrainStep(NamedTuple):
    step: decoder.Step
    init: Callable[[], tuple[Any, Any]]

    def shapes(self) -> tuple[Any, Any]:
        return jax.eval_shape(self.init)


def of_loss(loss: Callable[[Any, Any], Array], make: Callable[[], tuple[Any, Any]]) -> TrainStep:
    def init() -> tuple[Any, Any]:
        params, batch = make()
        return (params, decoder.TX.init(params)), batch

    return TrainStep(decoder.step_of(loss), init)


def of_case(case: Callable[..., recomputation.Case], *sizes: int) -> TrainStep:
    losses = []

    def make() -> tuple[Any, Any]:
        loss, params, batch = case(*sizes)
        losses.append(loss)
        return params, batch

    jax.eval_shape(make)
    return of_loss(lambda params, batch: losses[0](lambda block: block, params, batch), make)


def unet(batch: int = 8, size: int = 128, width: int = 16) -> TrainStep:
    """Four levels, with two normalised convolutions on the way down and two on the way up."""
    widths = [width * 2**level for level in range(4)]

    def conv(x: Array, w: Array) -> Array:
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))

    def block(x: Array, weights: list[Array]) -> Array:
        for w in weights:
            x = jax.nn.silu(jax.nn.standardize(conv(x, w), (1, 2)))
        return x

    def loss(params: Any, images: Array) -> Array:
        x, skips = images, []
        for weights in params["down"][:-1]:
            skips.append(x := block(x, weights))
            x = x.reshape(len(x), x.shape[1] // 2, 2, -1, 2, x.shape[-1]).mean((2, 4))
        x = block(x, params["down"][-1])
        for weights in params["up"]:
            x = block(jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skips.pop()], -1), weights)
        return optax.l2_loss(conv(x, params["out"]), images).mean()

    def pair(inputs: int, outputs: int) -> list[Array]:
        return [recomputation.weights(3, 3, n, outputs) for n in (inputs, outputs)]

    def make() -> tuple[Any, Any]:
        params = {
            "down": list(map(pair, [3, *widths], widths)),
            "up": [pair(3 * n, n) for n in reversed(widths[:-1])],
            "out": recomputation.weights(1, 1, width, 3),
        }
        return params, jax.random.normal(jax.random.key(0), (batch, size, size, 3))

    return of_loss(loss, make)


def of_decoder(model: decoder.Model, **edits: Any) -> TrainStep:
    return TrainStep(decoder.plain(model, **edits), lambda: decoder.init(model, jax.random.key(0)))


def scanned_flax(model: decoder.Model) -> TrainStep:
    step, start = decoder.scanned_flax(model)
    return TrainStep(step, lambda: start(jax.random.key(0)))
