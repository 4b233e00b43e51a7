"""Keeping XLA from fusing or moving a step, and reading rows of a large array quickly."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .meshes import typed_sharding
from .tracing import default_platform

Result = TypeVar("Result")
_CACHED_BYTES = 2**22
# After this many lines of a row, the processor fetches ahead by itself.
_LINE_BYTES, _LINES = 64, 16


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


def unknown_count(arrays: Sequence[Any]) -> Any:
    """A number that depends on all the arrays. It is at least zero, which XLA cannot tell."""
    return sum(jnp.count_nonzero(jnp.ravel(x)[:2]) for x in arrays)


def unfused(compute: Callable[[], Result], unknown: Sequence[Array]) -> Result:
    """`compute()`, stored for its readers and not fused into each. `unknown` are any arguments."""
    if drops_barriers():
        return fenced(compute, unknown_count(unknown))
    return lax.optimization_barrier(compute())


def is_on_cpu(array: Any) -> bool:
    """Whether what is traced with `array` will run on a CPU, by its mesh if it has one."""
    device = typed_sharding(array).mesh.abstract_mesh.abstract_device
    return (device.platform if device else default_platform()) == "cpu"


def drops_barriers() -> bool:
    return jax.__version_info__ < (0, 11) and default_platform() == "cpu"


def prefetch(tables: Sequence[Array], ids: Array) -> Array:
    """Load the rows `ids` into the CPU's cache. Make the real read depend on the result, 0 or 1.

    XLA's gather waits for each row's cache misses in turn. Reading one number from each cache
    line lets the misses overlap, which makes the two reads together about twice as fast as one.
    """
    is_odd = jnp.zeros(len(ids), bool)
    for table in tables:
        is_cached = table.size * table.dtype.itemsize < _CACHED_BYTES
        if is_cached or table.ndim < 2 or not is_on_cpu(table):
            continue
        places = range(0, table.size // len(table), _LINE_BYTES // table.dtype.itemsize)
        for place in places[:_LINES]:
            index = (ids, *map(int, np.unravel_index(place, table.shape[1:])))
            is_odd ^= table.at[index].get(mode="clip") == 0
    return is_odd.any().astype(jnp.int32)
