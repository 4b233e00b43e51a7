"""Reading up-to-date values out of a trainer's state, and setting small ones."""

import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jaxgraph._display import abridge
from jaxgraph._errors import GraphError, did_you_mean
from jaxgraph._jax.meshes import as_automatic
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.types import as_array
from jaxgraph._row_sparse import from_start, per_row

from ._state import Mark, TrainerPlan, TrainerState
from ._store import leaves_by_position


@functools.partial(jax.jit, static_argnums=1)
def current(state: TrainerState, positions: tuple[int, ...]) -> list[Array]:
    """Up-to-date copies of the plain state's arrays at these positions."""
    here = state._plan.placement.beside(state)
    with here.automatic(), jax.numpy_dtype_promotion("standard"):
        found = {
            n: jnp.copy(as_automatic(x)) for n in positions if (x := state._dense[n]) is not None
        }
        for store in state._stores(here):
            found |= store.whole(set(positions))
        return [here.hand_over(found[n], here.specs[n]) for n in positions]


def part(state: TrainerState, name: str | None) -> Any:
    """A copy of the plain loop's "params" or "opt_state", or with None of all its state."""

    def select(pick: Any) -> Any:
        marked, positions = state._plan.positions_in(pick)
        found = dict(zip(positions, current(state, tuple(positions)), strict=True))
        return jax.tree.map(lambda x: found[x.position] if isinstance(x, Mark) else x, marked)

    return state._plan.origin.recipe.read(name, select)


def replaced(state: TrainerState, position: int, value: Any) -> TrainerState:
    old, name = state._dense[position], state._plan.names[position]
    if old is None:
        raise GraphError(
            f"trainer.set at {short(current_line())} cannot change {name}, which belongs to a "
            "sparse table. Edit trainer.train_state(state), and pass that to trainer.init."
        )
    try:
        kind = jnp.result_type(value)
        fits = jnp.shape(value) in ((), old.shape) and (
            kind == old.dtype
            or np.can_cast(kind, old.dtype, "same_kind")
            or jnp.issubdtype(old.dtype, jnp.floating)
        )
    except (TypeError, ValueError):
        fits = False
    if not fits:
        raise GraphError(
            f"trainer.set at {short(current_line())} got {value!r} for {name}, which is "
            f"{jax.typeof(old).str_short()}. Pass a number or an array of that type."
        )
    # The same type and devices as before, or the step would compile again.
    new = (
        jnp.copy(value)
        if kind == old.dtype and jnp.shape(value) == old.shape
        else jnp.full(old.shape, value, old.dtype)
    )
    new = as_array(new, jax.typeof(old))
    if not isinstance(old, jax.core.Tracer) and old.committed:
        new = jax.device_put(new, old.sharding)
    dense = [new if n == position else x for n, x in enumerate(state._dense)]
    return TrainerState(dense, state._stored, state._plan)


# Without its unused arguments, a program that reads no rows would not know its devices.
@functools.partial(jax.jit, static_argnums=1, keep_unused=True)
def rows_at(state: TrainerState, position: int, ids: Array) -> Array:
    here, shape = state._plan.placement.beside(state, ids), state._types()[position].shape
    with here.automatic(), jax.numpy_dtype_promotion("standard"):
        flat = from_start(as_automatic(ids).ravel(), shape[0])
        inside, held = jnp.minimum(flat, shape[0] - 1), leaves_by_position(state._stores(here))
        if position in held and flat.size:
            store, table, leaf = held[position]
            each = math.prod(store.group.leads[table][1:])
            within = (inside[:, None] * each + jnp.arange(each, dtype=jnp.int32)[None]).ravel()
            rows = store.open([store.placed(table, within)], [leaf])[1][0][leaf]
        elif position in held:
            rows = held[position][0].no_rows(held[position][2])
        else:
            rows = as_automatic(state._dense[position])[inside]
        rows = rows.reshape(len(flat), *shape[1:])
        rows = jnp.where(per_row(flat < shape[0], rows), rows, jnp.nan)
        return here.hand_over(rows.reshape(ids.shape + shape[1:]), PartitionSpec())  # type: ignore[no-any-return]


def find_array(plan: TrainerPlan, given: Any, argument: str) -> int:
    """The position of the array that `given` stands for, as the `argument` "table" or "name"."""
    names, model = plan.names, plan.origin.recipe.model
    tables = [n for n, name in enumerate(names) if name in plan.report._tables]
    usual = plan.positions_in(model)[1] if argument == "table" else list(range(len(names)))
    if given is None:
        sparse = [n for n in tables if names[n] in plan.report.sparse]
        found = (sparse or tables or usual) if argument == "table" else []
    elif callable(given):
        try:
            found = plan.positions_in(lambda state: given(model(state)))[1]
        except (AttributeError, LookupError, TypeError) as error:
            raise GraphError(
                f"The function given as {argument} at {short(current_line())} raised {error!r}. It "
                f"must pick one of {[names[n] for n in usual]}, and compute nothing. To compute "
                "with rows, use trainer.evaluate."
            ) from error
    else:
        keys = [[key for key in _keys(name) if key != "value"] or [""] for name in names]
        by_key = [n for n in usual if str(given) in keys[n]]
        closer = [
            n for n in by_key if (n in tables if argument == "table" else keys[n][-1] == str(given))
        ]
        found = [n for n, name in enumerate(names) if name == given] or closer or by_key
    if len(found) == 1:
        return found[0]
    choices = [names[n] for n in found or (tables if argument == "table" else ()) or usual]
    listed = ", ".join(abridge(choices, 12, "... {:,} more".format))
    hint = "" if found else did_you_mean(str(given), {k for name in names for k in _keys(name)})
    raise GraphError(
        f"The call at {short(current_line())} has {argument}={given!r}, which fits "
        f"{'several arrays' if found else 'no array'}.{hint} Name one of {listed}."
    )


def _keys(name: str) -> list[str]:
    return [quoted or plain for quoted, plain in re.findall(r"\['(.*?)'\]|(\w+)", name)[1:]]
