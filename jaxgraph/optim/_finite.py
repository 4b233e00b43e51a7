"""Numbers that are not finite: replaced in a gradient, and refused in a setting."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short


def remove_not_finite(scaler: ArrayLike = 1.0) -> optax.GradientTransformation:
    """Replace each gradient tensor that holds a NaN or infinity by `(1 - scaler) * parameter`.

    Put it before the optimizer. With plain SGD at rate 1, such a parameter is then multiplied by
    `scaler`. Unlike `optax.apply_if_finite`, it treats each tensor alone and keeps no state.

    >>> tx = remove_not_finite(0.75)
    >>> params = [jnp.array([4.0, 8.0]), jnp.array([1.0])]
    >>> grads = [jnp.array([jnp.nan, 3.0]), jnp.array([5.0])]
    >>> [x.tolist() for x in tx.update(grads, tx.init(params), params)[0]]
    [[1.0, 2.0], [5.0]]
    """
    check_finite("scaler", scaler, "Pass the part of a parameter to keep, such as 0.9.")

    def replace(grad: jax.Array, param: jax.Array) -> jax.Array:
        stand_in = jnp.asarray((1 - scaler) * param, jnp.result_type(grad))
        return jnp.where(jnp.isfinite(grad).all(), grad, stand_in)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise ValueError(
                "remove_not_finite needs the parameters. Call tx.update(grads, state, params)."
            )
        return jax.tree.map(replace, updates, params), state

    return optax.GradientTransformation(optax.init_empty_state, update)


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
