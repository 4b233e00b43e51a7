"""Between the optimizer's state in a run and the one that plain optax holds."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short

from ._optimizer import Optimizer
from ._read import current_opt_state
from ._state import TrainerState


def checkpoint_of(state: TrainerState, tx: Any) -> Any:
    opt_state, skeleton = current_opt_state(state), state._plan.skeleton
    if not skeleton.buffers:
        return opt_state
    trained = state._stale[: len(skeleton.names)]
    optimizer = Optimizer(tx, skeleton, trained)
    if not optimizer.has_spare or not _same_structure(opt_state, optimizer.fresh):
        return opt_state
    spare = list(map(jnp.copy, state._carried[len(skeleton.is_buffer) :]))
    spare = spare or optimizer.initial_spare(trained, state._carried)
    return optimizer.merge(jax.tree.leaves(opt_state), spare)


def _same_structure(one: Any, other: Any) -> bool:
    return jax.tree.structure(one) == jax.tree.structure(other)  # type: ignore[operator]


def resume(opt_state: Any, optimizer: Optimizer) -> tuple[list[Any], list[Any]]:
    """The leaves of `opt_state` that the run uses, and those that belong to buffers."""
    if not optimizer.has_spare or _same_structure(opt_state, optimizer.fresh):
        return _matching(opt_state, optimizer.fresh), []
    _matching(opt_state, optimizer.checkpoint)
    return optimizer.split(opt_state)


def _matching(opt_state: Any, fresh: Any) -> list[Any]:
    """The leaves of `opt_state`, if it is a state of this optimizer for these parameters."""
    found, structure = jax.tree.flatten_with_path(opt_state)
    faults = [f"is {structure}, where the optimizer has {jax.tree.structure(fresh)}"]
    if structure == jax.tree.structure(fresh):  # type: ignore[operator]
        faults = [
            f"has {jax.typeof(leaf).str_short()} at {jax.tree_util.keystr(path)}, where the "
            f"optimizer has {wanted.dtype}{list(wanted.shape)}"
            for (path, leaf), wanted in zip(found, jax.tree.leaves(fresh), strict=True)
            if (jnp.shape(leaf), jax.typeof(leaf).dtype) != (wanted.shape, wanted.dtype)
        ]
    if faults:
        raise GraphError(
            f"The opt_state passed at {short(current_line())} {faults[0]}. Pass one from the same "
            "optimizer and parameters. With Orbax, restore it into tx.init(params) as the target."
        )
    return [leaf for _, leaf in found]
