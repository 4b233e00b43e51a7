"""Making XLA finish reading an array before it is updated in place."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

Result = TypeVar("Result")


def fenced(read: Callable[[], Result], count: Array) -> Result:
    """`read()`, as one step that fusion cannot split. `count` is any traced number from 0 up.

    XLA fuses a copy of a cheap read into each of its users. If one of those is not ordered before
    a write, it copies the whole array. JAX 0.10 drops `optimization_barrier` before fusion, so
    this is a branch that is always taken. Let every write depend on something that it returns.
    """
    traced = jax.jit(read)  # Traces once for both the types and the call.
    types = traced.eval_shape()

    def never() -> Result:
        return jax.tree.map(jnp.zeros_like, types)

    return lax.cond(count >= 0, traced, never)
