"""A backend of your own: run each dense layer and its tanh as one Pallas kernel."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

import jaxgraph as jg
from jaxgraph import partition


def kernel(x_ref, w_ref, b_ref, y_ref):
    y_ref[...] = jnp.tanh(x_ref[...] @ w_ref[...] + b_ref[...])


@jax.custom_vjp
def fused(x, w, b):
    y = jax.ShapeDtypeStruct((len(x), len(b)), x.dtype)
    return pl.pallas_call(kernel, y, interpret=jax.default_backend() == "cpu")(x, w, b)


def backward(saved, dy):
    x, w, y = saved
    dz = dy * (1 - y**2)
    return dz @ w.T, x.T @ dz, dz.sum(0)


fused.defvjp(lambda x, w, b: (y := fused(x, w, b), (x, w, y)), backward)

RULE = jg.Rule(
    "dense_tanh",
    lambda x, w, b: jnp.tanh(x @ w + b),
    fused,
    example_args=(jnp.ones((2, 3)), jnp.ones((3, 4)), jnp.ones(4)),
    condition=lambda x, w, b: x.dtype == w.dtype == b.dtype and b.shape == w.shape[1:],
)
BACKEND = partition.Backend("pallas", partition.by_pattern(RULE))
