"""Checking the numbers that a transform is built with."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short


def check_finite(name: str, value: Any, cure: str) -> None:
    """Refuse all but finite numbers. A traced value cannot be read, and passes."""
    if isinstance(value, jax.core.Tracer):
        return
    if isinstance(value, int | float | np.generic | np.ndarray | jax.Array):
        array = np.asarray(value)
        is_real = array.dtype.kind in "biu" or jnp.issubdtype(array.dtype, jnp.floating)
        if is_real and np.all(np.isfinite(array)):
            return
    raise GraphError(f"{name}={value!r} at {short(current_line())} is not a finite number. {cure}")
