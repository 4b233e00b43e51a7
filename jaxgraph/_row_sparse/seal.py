"""Keeps row ids out of the arithmetic that optimizers do on every leaf of a pytree.

As an integer leaf, ids would be scaled by the learning rate and counted in the gradient norm
without any error. PRNG keys are the one kind of array that passes through jit, vmap and Orbax
and yet refuses all arithmetic, so the ids travel as keys.
"""

import enum
import inspect
import traceback
from typing import Any, NoReturn

import jax
import jax.extend.random
import jax.numpy as jnp
from jax import Array


def _not_random(*_: Any) -> NoReturn:
    raise TypeError("The ids of a RowSparse are not random keys.")


# Orbax stores a key's data under the name of its kind, so that must be one that JAX knows.
_IDS = jax.extend.random.define_prng_impl(
    name="threefry2x32",
    tag="RowSparse ids: use its own operators or optim.lazy",
    key_shape=(2,),
    seed=_not_random,
    split=_not_random,
    random_bits=_not_random,
    fold_in=_not_random,
)


@jax.jit
def seal(ids: Array) -> Array:
    words = ids.astype(jnp.uint32)
    return jax.random.wrap_key_data(jnp.stack([words, jnp.zeros_like(words)], -1), impl=_IDS)


def unseal(leaf: Any) -> Array:
    if not _is_key(leaf):
        raise TypeError(
            "This RowSparse lost its ids: a function was mapped over its leaves. Use its "
            "operators or .apply(f), or pass is_leaf=lambda x: isinstance(x, RowSparse)."
        )
    return _first_words(leaf)


def reseal(leaf: Any) -> Any:
    """Give ids that a checkpoint restored as ordinary keys their own type back."""
    if _is_key(leaf) and not isinstance(leaf, jax.core.Tracer) and leaf.dtype.name == "key<fry>":
        return jax.random.wrap_key_data(jax.random.key_data(leaf), impl=_IDS)
    return leaf


def refuse_optax() -> None:
    """Explain the fault when optax takes a RowSparse apart; it would soon fail obscurely."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_qualname.startswith("masked.<locals>.maybe_mask_values"):
            return  # Optax only compares structures there, on the way to one part of a partition.
        if module.startswith("optax."):
            raise TypeError(
                f"A RowSparse reached optax's {frame.f_code.co_qualname}, which would do "
                "arithmetic on its row ids. Use sparse.Trainer for the dense result, wrap the "
                "whole optimizer in optim.lazy for lazy updates, or call .todense() first."
            )
        if module == "equinox._update":
            raise TypeError(
                "eqx.apply_updates takes a RowSparse apart, and cannot add it to a table. Use "
                "optax.apply_updates: arrays, rest = eqx.partition(model, eqx.is_inexact_array); "
                "model = eqx.combine(optax.apply_updates(arrays, updates), rest)."
            )
        if not module.startswith(("jax.", "jaxgraph._row_sparse.")):
            return
        frame = frame.f_back


def is_label(leaf: Any) -> bool:
    """Whether a function that labels or masks gradients for optax has mapped a leaf to this.

    Optax would take such a RowSparse apart. As one label, it hands the whole to one optimizer.
    """
    if not isinstance(leaf, str | int | enum.Enum):
        return False
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    modules = (str(frame.f_globals.get("__name__")) for frame in frames)
    outside = [x for x in modules if not x.startswith(("jax.", "jaxgraph._row_sparse."))]
    nearest = next((x for x in outside if x.startswith(("optax.", "jaxgraph."))), "")
    return nearest in ("optax.transforms._combining", "optax.transforms._masking")


@jax.jit
def _first_words(keys: Array) -> Array:
    return jax.random.key_data(keys)[..., 0].astype(jnp.int32)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
