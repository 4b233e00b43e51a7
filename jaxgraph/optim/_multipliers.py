"""A multiplier of the learning rate, or of the weight decay, for each parameter."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short

from ._finite import check_finite
from ._matching import resolve


def scale_by_lr_mult(
    multipliers: Any = None, *, defaults: Any = None
) -> optax.GradientTransformation:
    """Multiply each parameter's update. Put it last in the chain; 0 freezes a parameter exactly.

    `multipliers` is a pytree prefix of the parameters, or a dict from patterns on their paths
    (`"encoder/*/kernel"`) to numbers. What it leaves unset comes from `defaults`, usually
    `graph.multipliers("lr_mult")`, or else is 1. An array in place of a number gives each layer
    of a stacked parameter its own.

    >>> tx = optax.chain(optax.sgd(1.0), scale_by_lr_mult({"enc*": 0.5}))
    >>> ones = {"encoder": jnp.ones(()), "head": jnp.ones(())}
    >>> jax.tree.map(float, tx.update(ones, tx.init(ones))[0])
    {'encoder': -0.5, 'head': -1.0}
    """
    where = f"scale_by_lr_mult at {short(current_line())}"

    def scaled(multiplier: Any, update: Any) -> Any:
        if np.ndim(multiplier):
            return _times(multiplier, update)
        if multiplier == 0:
            return jnp.zeros_like(update)  # a product would keep a NaN
        return update if multiplier == 1 else update * multiplier

    def init(params: Any) -> optax.EmptyState:
        resolve(params, multipliers, defaults, where)
        return optax.EmptyState()

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        return jax.tree.map(scaled, resolve(updates, multipliers, defaults, where), updates), state

    return optax.GradientTransformation(init, update)


def add_decayed_weights(
    weight_decay: float | Callable[[Any], Any] = 0.0,
    multipliers: Any = None,
    *,
    defaults: Any = None,
) -> optax.GradientTransformation:
    """Add `weight_decay * multiplier * parameter` to each update, as optax's namesake does.

    `weight_decay` may be a schedule. `multipliers` and `defaults` are as in `scale_by_lr_mult`.

    >>> tx = add_decayed_weights(0.5, {"bias": 0})
    >>> ones = {"bias": jnp.ones(()), "kernel": jnp.ones(())}
    >>> jax.tree.map(float, tx.update(ones, tx.init(ones), ones)[0])
    {'bias': 1.0, 'kernel': 1.5}
    """
    where = f"add_decayed_weights at {short(current_line())}"
    if not callable(weight_decay):
        cure = "Pass one such as 1e-4, or a schedule."
        check_finite("weight_decay", weight_decay, cure)

    def init(params: Any) -> Any:
        resolve(params, multipliers, defaults, where)
        if callable(weight_decay):
            return optax.ScaleByScheduleState(jnp.zeros((), jnp.int32))
        return optax.EmptyState()

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise GraphError(f"{where} needs the parameters. Call tx.update(grads, state, params).")
        rate = weight_decay
        if callable(rate):
            rate = rate(state.count)
            state = optax.ScaleByScheduleState(optax.safe_increment(state.count))

        def decayed(update: Any, multiplier: Any, param: Any) -> Any:
            if update is not None and np.ndim(multiplier):
                return update + jnp.asarray(rate, jnp.result_type(param)) * _times(
                    multiplier, param
                )
            if update is None or multiplier == 0:
                return update
            return update + jnp.asarray(rate * multiplier, jnp.result_type(param)) * param

        found = resolve(params, multipliers, defaults, where)
        return jax.tree.map(decayed, updates, found, params, is_leaf=lambda x: x is None), state

    return optax.GradientTransformation(init, update)


def _times(multipliers: Any, array: Any) -> Any:
    product = array * multipliers.astype(jnp.result_type(array))
    return product if multipliers.all() else jnp.where(multipliers == 0, 0, product)
