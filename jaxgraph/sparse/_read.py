"""Reading up-to-date values out of a trainer's state."""

import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jaxgraph._errors import GraphError, did_you_mean
from jaxgraph._jax.meshes import as_automatic
from jaxgraph._jax.source import current_line, short
from jaxgraph._row_sparse import from_start, per_row

from ._batch import Batch, Fixed
from ._optimizer import Optimizer
from ._state import TrainerPlan, TrainerState
from ._step import open_rows
from ._trace import trace_on_state


@functools.partial(jax.jit, static_argnums=1)
def current(state: TrainerState, positions: range) -> list[Array]:
    """Copies of the held arrays at these positions."""
    placement = state._plan.placement.beside(state)
    with placement.automatic():
        held, stores = state._opened(placement)
        found = {position: jnp.copy(held[position]) for position in positions}
        for store in stores.values():
            wanted = {at: leaf for leaf, at in enumerate(store.layout.positions) if at in found}
            found.update(zip(wanted, store.whole([*wanted.values()]), strict=True))
        return [placement.hand_over(x, placement.specs[at]) for at, x in found.items()]


def current_params(state: TrainerState) -> Any:
    skeleton = state._plan.skeleton
    carried = list(map(jnp.copy, state._carried[: len(skeleton.is_buffer)]))
    return skeleton.model(current(state, range(len(skeleton.names))), carried)


def current_opt_state(state: TrainerState) -> Any:
    leaves = current(state, range(len(state._plan.skeleton.names), len(state._stale)))
    return state._plan.opt_structure.unflatten(leaves)


def checkpoint_of(state: TrainerState, tx: Any) -> Any:
    """The optimizer's state as plain optax holds it, with entries for the buffers too."""
    opt_state, skeleton = current_opt_state(state), state._plan.skeleton
    if not skeleton.buffers:
        return opt_state
    trained = state._stale[: len(skeleton.names)]
    optimizer = Optimizer(tx, skeleton, trained)
    if not optimizer.has_spare or not optimizer.lacks_spare(opt_state):
        return opt_state
    spare = list(map(jnp.copy, state._carried[len(skeleton.is_buffer) :]))
    spare = spare or optimizer.initial_spare(trained, state._carried)
    return optimizer.merge(jax.tree.leaves(opt_state), spare)


# Without its unused arguments, a program that reads no rows would not know its devices.
@functools.partial(jax.jit, static_argnums=1, keep_unused=True)
def rows_at(state: TrainerState, position: int, ids: Array) -> Array:
    placement = state._plan.placement.beside(state, ids)
    with placement.automatic():
        held, stores = state._opened(placement)
        table = held[position]
        flat = from_start(as_automatic(ids).ravel(), len(table))
        rows = stores[position].look_up(flat) if position in stores else table[flat]
        rows = jnp.where(per_row(flat < len(table), rows), rows, jnp.nan)
        return placement.hand_over(rows.reshape(ids.shape + table.shape[1:]), PartitionSpec())


@functools.partial(jax.jit, static_argnums=0, keep_unused=True)
def evaluate(fn: Fixed, state: TrainerState, batch: Batch) -> Any:
    def as_loss(*args: Any, **kwargs: Any) -> tuple[Array, Any]:
        return jnp.zeros(()), fn.value(*args, **kwargs)

    loss, placement = trace_on_state(as_loss, True, state, batch)
    with placement.automatic():
        held, stores = state._opened(placement)
        on_rows, _, rows = open_rows(loss, held[: len(state._plan.skeleton.names)], stores)
        return placement.hand_over(on_rows.value(rows)[1], PartitionSpec())


def find_table(plan: TrainerPlan, table: Any) -> int:
    """The position of the parameter that `table` stands for in `Trainer.rows`."""
    names = plan.skeleton.names
    if table is None:
        found = plan.tables or list(range(len(names)))
    elif callable(table):
        try:
            found = plan.skeleton.picked_by(table)
        except (AttributeError, LookupError, TypeError) as error:
            raise GraphError(
                f"The function given as table at {short(current_line())} raised {error!r}. It "
                f"must pick one of {list(names)} from the parameters, and compute nothing. To "
                "compute with rows, use trainer.evaluate."
            ) from error
    else:
        found = [n for n, name in enumerate(names) if name == table]
        found = found or [n for n, name in enumerate(names) if str(table) in _keys(name)]
    if len(found) == 1:
        return found[0]
    choices = [names[n] for n in found or plan.tables or range(len(names))]
    hint = "" if found else did_you_mean(str(table), {k for name in names for k in _keys(name)})
    raise GraphError(
        f"The call at {short(current_line())} has table={table!r}, which fits "
        f"{'several parameters' if found else 'no parameter'}. Name one of {choices}.{hint}"
    )


def _keys(name: str) -> list[str]:
    return [quoted or plain for quoted, plain in re.findall(r"\['(.*?)'\]|(\w+)", name)[1:]]
