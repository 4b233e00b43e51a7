"""Tables that lie end to end in one array, and reductions over the rows of each."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_REDUCE: dict[str, Callable[..., Array]] = {
    "reduce_sum": lax.reduce_sum,
    "reduce_max": lax.reduce_max,
    "reduce_min": lax.reduce_min,
    "reduce_and": lax.reduce_and,
    "reduce_or": lax.reduce_or,
}


class Tables(NamedTuple):
    sizes: tuple[int, ...]
    """The number of rows that each has in one shard."""

    @property
    def starts(self) -> list[int]:
        return [0, *np.cumsum(self.sizes[:-1], dtype=int).tolist()]

    def reduce(self, op: str, rows: Array, ids: Array, counts: Array | bool = True) -> Array:
        """For each table, the reduction of those `rows` that count, and whose `ids` lie in it."""
        starts = np.array(self.starts, np.int32)[:, None]
        ends = starts + np.array(self.sizes, np.int32)[:, None]
        belongs = (ids[None] >= starts) & (ids[None] < ends) & jnp.reshape(counts, (1, -1))
        belongs = lax.expand_dims(belongs, range(2, rows.ndim + 1))
        return reduce(op, jnp.where(belongs, rows[None], identity(op, rows)), (1,))


def reduce(op: str, array: Array, axes: tuple[int, ...]) -> Array:
    return _REDUCE[op](array, axes) if axes else array


def combine(op: str, first: Array, second: Array) -> Array:
    return reduce(op, jnp.stack([first, second]), (0,))


def identity(op: str, like: Array) -> Array:
    if like.dtype == bool:
        return jnp.array(op in ("reduce_and", "reduce_min"))
    is_float = jnp.issubdtype(like.dtype, jnp.inexact)
    limits = None if is_float else jnp.iinfo(like.dtype)
    least, most = (limits.min, limits.max) if limits else (-jnp.inf, jnp.inf)
    value = {"reduce_max": least, "reduce_min": most, "reduce_and": -1}.get(op, 0)
    return jnp.array(value).astype(like.dtype)
