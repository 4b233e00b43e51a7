"""JAX's random bits as a function of each position, so that a block can draw just its own."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgraph._analysis.folding import apart
from jaxgraph._jax.types import dtype_of, shape_of


def has_bits_by_position(eqn: JaxprEqn) -> bool:
    """True of JAX's default generator, where each number is a hash of its key and its position."""
    with eqn.ctx.manager:
        is_partitionable = jax.threefry_partitionable.value
    shape = eqn.params["shape"]
    return bool(
        is_partitionable
        and dtype_of(eqn.invars[0]).name == "key<fry>"
        and eqn.params.get("num_streams", 1) == 1
        and all(type(size) is int for size in shape_of(eqn.outvars[0]))
        and shape
        and max(math.prod(shape[:-1]), shape[-1]) < 2**32
        and _agrees_with_jax()
    )


def bits_by_position(eqn: JaxprEqn, keys: Any) -> Any:
    return _bits(keys, eqn.params["shape"], dtype_of(eqn.outvars[0]))


def _bits(keys: Any, shape: Sequence[int], dtype: Any) -> Any:
    full, lead = (*keys.shape, *shape), keys.ndim
    *outer, column = (lax.broadcasted_iota(np.uint32, full, d) for d in range(lead, len(full)))
    row = jnp.zeros_like(column)
    for position, size in zip(outer, shape, strict=False):
        row = row * np.uint32(size) + position
    if math.prod(shape) <= 2**32:
        counter = jnp.zeros_like(column), row * np.uint32(shape[-1]) + column
    else:
        counter = long_position(row, shape[-1], column)
    data = jax.random.key_data(keys)
    high, low = _threefry(
        [lax.expand_dims(data[..., i], range(lead, len(full))) for i in (0, 1)], counter
    )
    if dtype.itemsize == 8:
        return high.astype(dtype) << np.uint64(32) | low.astype(dtype)
    return (high ^ low).astype(dtype)


def _threefry(key: Sequence[Any], counter: Sequence[Any]) -> tuple[Any, Any]:
    """Threefry-2x32 with 20 rounds, of Salmon et al. (2011).

    On a CPU, JAX's own is a loop that stores every round. This one fuses into one kernel.
    """
    words = [*key, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)]
    a, b = counter[0] + words[0], counter[1] + words[1]
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a += b
            b = a ^ (b << turn | b >> 32 - turn)
        a, b = a + words[group % 3], b + (words[(group + 1) % 3] + np.uint32(group))
    return a, b


def long_position(row: Any, length: int, column: Any) -> tuple[Any, Any]:
    """The high and the low half of `row * length + column`, with no 64-bit numbers."""
    (a, b), (c, d) = (row >> 16, row & 0xFFFF), map(np.uint32, divmod(length, 2**16))
    middle = a * d + (b * d >> 16)
    high = a * c + (middle >> 16) + (b * c + (middle & 0xFFFF) >> 16)
    low = row * np.uint32(length) + column
    return high + (low < column), low


@functools.cache
def _agrees_with_jax() -> bool:
    """JAX does not promise how it numbers positions, and other bits would be silently wrong."""

    def compare() -> Any:
        key = jax.random.key(7, impl="threefry2x32")
        with jax.threefry_partitionable(True):
            drawn = [jax.random.bits(key, (2, 3), dtype) for dtype in (np.uint8, np.uint32)]
        return jnp.stack([(x == _bits(key, (2, 3), x.dtype)).all() for x in drawn]).all()

    return apart(lambda: bool(jax.jit(compare)()))
