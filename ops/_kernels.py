"""The arithmetic of corner pooling and its derivatives, on top of any scan.

An element *wins* when it becomes the running maximum. Each winner starts a run of outputs that
copy it, so the derivative is known from one bit for each element.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._scans import Monoid, Scan
from ._tiles import Arrays


def running_max(scan: Scan, x: Array, *, axis: int, reverse: bool) -> Array:
    """The maximum of each element and all earlier ones."""
    lowest = -jnp.inf if jnp.issubdtype(x.dtype, jnp.floating) else np.iinfo(x.dtype).min
    maximum = Monoid(_larger, _larger, (lowest,))
    return scan(maximum, (x,), axis=axis, reverse=reverse, exclusive=False)[0]


def spread(scan: Scan, tangent: Array, winners: Array, *, axis: int, reverse: bool) -> Array:
    """Copy each winner's tangent along its run."""
    return scan(_LATEST, (winners, tangent), axis=axis, reverse=reverse, exclusive=False)[1]


def collect(scan: Scan, cotangent: Array, winners: Array, *, axis: int, reverse: bool) -> Array:
    """Sum each run's cotangents into its winner: the transpose of `spread`."""
    wide = cotangent.astype(jnp.float64 if cotangent.dtype == jnp.float64 else jnp.float32)
    _, rest = scan(_RUN_SUM, (winners, wide), axis=axis, reverse=not reverse, exclusive=True)
    return jnp.where(winners, wide + rest, 0).astype(cotangent.dtype)


def _larger(earlier: Arrays, later: Arrays) -> Arrays:
    return (lax.max(earlier[0], later[0]),)


# The summaries below are pairs: whether a stretch holds a winner, and the value that leaves it.
# They select, where a mask could multiply, so that an infinity or NaN stays inside its own run.


def _keep_latest(earlier: Arrays, later: Arrays) -> Arrays:
    return earlier[0] | later[0], jnp.where(later[0], later[1], earlier[1])


def _add_until_winner(summary: Arrays, element: Arrays) -> Arrays:
    return summary[0] | element[0], jnp.where(element[0], 0, summary[1] + element[1])


def _add_or_restart(earlier: Arrays, later: Arrays) -> Arrays:
    return earlier[0] | later[0], jnp.where(later[0], later[1], earlier[1] + later[1])


_LATEST = Monoid(_keep_latest, _keep_latest, (False, 0))
_RUN_SUM = Monoid(_add_until_winner, _add_or_restart, (False, 0))
