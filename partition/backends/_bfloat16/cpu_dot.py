"""A bfloat16 product in the one form that XLA's kernel for the CPU takes.

The kernel needs the left operand's summed axes last. Older JAX chooses it first, then folds
neighbouring transposes into the product, and fails when that runs. It drops a barrier too early
for one to help.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_FOLDS_TOO_LATE = jax.__version_info__ < (0, 12, 2)


def cpu_dot(left: Any, right: Any, numbers: Any, left_is_joined: bool) -> Any:
    """No transpose crosses a join of arrays, so patches are spared the mask, which slows them."""
    if not _FOLDS_TOO_LATE:
        return lax.dot_general(left, right, numbers, preferred_element_type=jnp.float32)
    (summed, right_summed), (batch, right_batch) = numbers
    axes = tuple(range(left.ndim))
    free = [axis for axis in axes if axis not in (*summed, *batch)]
    if (order := (*batch, *free, *summed)) != axes or not left_is_joined:
        left = _held_in_order(lax.transpose(left, order))
    numbers = (axes[len(batch) + len(free) :], right_summed), (axes[: len(batch)], right_batch)
    return _unchanged(lax.dot_general(left, right, numbers, preferred_element_type=jnp.float32))


def _unchanged(x: Any) -> Any:
    """The same numbers, through an operation that a later transpose does not cross."""
    kind = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, exponent_bits=kind.nexp, mantissa_bits=kind.nmant)


def _held_in_order(x: Any) -> Any:
    """The same numbers, through a mask that an earlier transpose does not cross.

    It would cross one that varies along a single axis. An update of `x` stops it too, but keeps
    the loop that makes `x` from being vectorized.
    """
    places = sum(lax.broadcasted_iota(jnp.uint32, x.shape, axis) for axis in range(x.ndim))
    return jnp.where(jnp.uint32(2**32 - 1) != places, x, 0)
