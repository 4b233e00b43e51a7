"""Attention's gradient with each kind of mask that goes to cuDNN, beside XLA's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

import jaxgraph as jg

from .rows import Program, Row, Setting, Trial, sample
from .steps import TOLERANCE

FULL, TINY = (4, 2048, 8, 64), (2, 16, 2, 8)
attend = jax.nn.dot_product_attention
KINDS: dict[str, Callable[..., Array]] = {
    "padding as data": lambda q, k, v, keep, _: attend(q, k, v, mask=keep[:, None, None]),
    "learned bias": lambda q, k, v, _, bias: attend(q, k, v, bias[None]),
    "window, grouped heads": lambda q, k, v, *_: attend(
        q, k[:, :, ::2], v[:, :, ::2], is_causal=True, local_window_size=(q.shape[1] // 4, 0)
    ),
}


def inputs(shape: tuple[int, int, int, int]) -> tuple[Array, ...]:
    (batch, tokens, heads, _), keys = shape, jax.random.split(jax.random.key(0), 3)
    q, k, v, cotangent = jax.random.normal(keys[0], (4, *shape), "bfloat16")
    keep = np.arange(tokens) < jax.random.randint(keys[1], (batch, 1), tokens // 2, tokens)
    bias = jax.random.normal(keys[2], (heads, tokens, tokens), "bfloat16")
    return q, k, v, keep, bias, cotangent


def with_gradients(model: Callable[..., Array], *args: Array) -> dict[str, Array]:
    q, k, v, keep, bias, cotangent = args
    output, back = jax.vjp(lambda q, k, v, bias: model(q, k, v, keep, bias), q, k, v, bias)
    return {"output": output, **dict(zip(("q", "k", "v", "bias"), back(cotangent), strict=True))}


def start(shape: tuple[int, int, int, int], compiled: Any) -> Trial:
    run = partial(compiled, *inputs(shape))
    return Trial({name: np.asarray(sample(x), np.float32) for name, x in run().items()}, run)


def rows(setting: Setting) -> Iterator[Row]:
    shape = FULL if setting.is_full else TINY
    shapes = jax.eval_shape(partial(inputs, shape))
    for kind in KINDS if setting.is_full else list(KINDS)[:1]:
        plain = partial(with_gradients, KINDS[kind])
        for name, fn in {
            "plain": plain,
            '"attention"': jg.optimize_for(plain, "attention"),
        }.items():
            yield Row(
                f"Attention, {kind}",
                name,
                partial(start, shape),
                partial(Program, fn, shapes),
                tolerance=TOLERANCE,
                needs_cudnn=fn is not plain and setting.platform == "gpu",
            )
