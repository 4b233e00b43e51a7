"""Making values wait for others, so that XLA neither merges a repeat nor runs it early."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jaxgraph._jax.fence import unknown_count
from jaxgraph._jax.types import varying_axes


def has_barriers(platform: str) -> bool:
    """On a CPU, JAX 0.10 drops them before they have served."""
    return platform != "cpu" or jax.__version_info__ >= (0, 11)


def can_wait(values: Sequence[Var], first: Sequence[Var]) -> list[Var]:
    """Inside `shard_map`, one that is the same on every device must stay so."""
    axes = frozenset().union(*(varying_axes(x.aval) for x in first))
    return [x for x in values if first and axes <= varying_axes(x.aval)]


def held_back(values: Sequence[Any], first: Sequence[Any]) -> list[Any]:
    """The values, in a form that XLA cannot have before `first`, with no barrier."""
    always = unknown_count(first) >= 0

    def held(x: Any) -> Any:
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return x if is_key else lax.select(always, x, lax.full_like(x, 0))

    return list(map(held, values))
