"""Making a trainer's first state from the plain loop's, and taking it one step on."""

import dataclasses
import warnings
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxgraph._core import Graph
from jaxgraph._core.signature import Template, is_array
from jaxgraph._errors import GraphError
from jaxgraph._jax.meshes import as_automatic
from jaxgraph._jax.source import current_line, short

from ._batch import Batch, Fixed
from ._choice import TableChoice, prove_again
from ._from_step import Start, StepRecipe
from ._lookups import Deadlock, StepGraph
from ._mesh import move
from ._origin import Origin
from ._report import Remark, Unproved, write_report
from ._state import TrainerPlan, TrainerState
from ._step import GroupPlan, order_of, run_step
from ._store import Store
from ._traced import Traced, type_of

# A table of this many numbers is worth a line in the log if a step visits all of it.
_LARGE = 2**20


def first_state(
    recipe: StepRecipe, given: Any, opt_state: Any, args: Sequence[Any], named: dict[str, Any]
) -> tuple[TrainerState, list[str]]:
    """The state, and a warning for each large table of which every step visits every row."""
    try:
        start, batch, traced = _first_trace(recipe, given, opt_state, args, named)
    except Exception as error:  # A library may refuse a state with an error of any class.
        if not isinstance(error, GraphError):
            recipe.blame_arguments(error, given)
        raise
    here, names = start.placement.beside(batch), recipe.names(start.form.fill(start.types))
    with here.automatic(), _own_promotion():
        step = _step_graph(traced, start.form, len(names))
        choice = TableChoice(step, start.placement, start.types, names)

    held = {position for group in choice.groups for position in group.group.positions}
    tables = [position for position in step.candidates.positions if position in held]
    obstacles = {n: recipe.explained(x) for n, x in sorted(choice.obstacles.items())}
    swept = {
        x.members[0].positions[0]: _swept_remark(x, names) for x in choice.groups if x.plan.is_swept
    }
    report = write_report(names, tables, obstacles, (*start.remarks, *swept.values()))
    report = dataclasses.replace(report, _has_frozen=choice.has_frozen)
    slow = dict(zip(obstacles, report.notes, strict=True)) | swept
    origin = Origin(recipe, start.form, start.types, jax.tree.map(type_of, batch))
    form, groups = (
        Fixed(start.form.key(closures=False), start.form),
        (x.group for x in choice.groups),
    )
    plan = TrainerPlan(form, tuple(names), tuple(groups), choice.placement, origin, report)

    def build(given: list[Any]) -> TrainerState:
        here = plan.placement.beside(given)
        with here.automatic():
            arrays = start.fill(jax.tree.map(as_automatic, given))
            arrays = list(map(here.pin, map(jnp.copy, arrays), plan.placement.specs))
            with _own_promotion():
                stores = [Store.new(x, here.shards(x.members[0][0]), arrays) for x in plan.groups]
                return TrainerState._of(arrays, stores, plan, here)

    given = start.given
    if start.mesh is not None:
        given = list(map(move, given, repeat(start.mesh), plan.placement.specs))
    return jax.jit(build)(given), [str(x) for n, x in slow.items() if start.types[n].size >= _LARGE]


def next_state(recipe: StepRecipe, state: TrainerState, batch: Batch) -> Any:
    """What the step returns, with a trainer's state in place of the plain one."""
    plan, here = state._plan, state._plan.placement.beside(state, batch)
    held = [position for group in plan.groups for position in group.positions]
    traced = recipe.trace(plan.form.layout, state._types(), batch, here, held)
    with here.automatic(), _own_promotion():
        step = _step_graph(traced, plan.form.layout, len(plan.names))
        arrays, stores = jax.tree.map(as_automatic, state._dense), state._stores(here)
        proved = _proved_again(recipe, step, plan, stores)
        lost = [number for number in range(len(stores)) if number not in proved]
        for number in lost:
            for position, array in stores[number].whole(held).items():
                arrays[position] = array
        inputs = [*arrays, *jax.tree.leaves(batch)]
        results, stepped = run_step(step, inputs, [*proved.values()], [stores[n] for n in proved])
        for number, store in zip(proved, stepped, strict=True):
            stores[number] = store
        for number in lost:
            old = stores[number]
            fresh = Store.new(old.group, old.shards, results)
            ledger = fresh.ledger._replace(passes=old.ledger.passes + 1)
            stores[number] = dataclasses.replace(fresh, ledger=ledger)

        plain, rest = traced.result.fill(results)
        if not step.after:
            plan = _restructured(recipe, plan, plain)
        new = TrainerState._of(results[: len(plan.names)], stores, plan, here)
        return recipe.packed(new, here.hand_over(rest, PartitionSpec()))


def _first_trace(
    recipe: StepRecipe, given: Any, opt_state: Any, args: Sequence[Any], named: dict[str, Any]
) -> tuple[Start, Batch, Traced]:
    def attempt(batch: Batch) -> tuple[Start, Batch, Traced]:
        start = recipe.start(given, opt_state, batch)
        here = start.placement.beside(batch)
        return start, batch, recipe.trace(start.form, start.types, batch, here)

    try:
        return attempt(Batch.of(args, named))
    except (TypeError, ValueError) as error:
        # The step may need its Python numbers themselves, as with jit's static_argnums.
        fixed = Batch.of(args, named, fixes_numbers=True)
        if isinstance(error, GraphError) or not fixed.has_fixed_numbers:
            raise
        return attempt(fixed)


def _own_promotion() -> Any:
    """The trainer's own arithmetic mixes types, whatever the user's may do."""
    return jax.numpy_dtype_promotion("standard")


def _step_graph(traced: Traced, form: Template, count: int) -> StepGraph:
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in traced.jaxpr.out_avals]
    new, _ = Template.split(traced.result.fill(types)[0], is_array)
    is_kept = new.structure == form.structure  # type: ignore[operator]
    if is_kept:
        pairs = zip(
            jax.tree.leaves_with_path(form.fill(repeat(0))), new.leaves, form.leaves, strict=True
        )
        for (path, _), after, before in pairs:
            if after is not before and not (type(after) is type(before) and after == before):
                raise GraphError(
                    f"The step used at {short(current_line())} changes state"
                    f"{jax.tree_util.keystr(path)}, which is or becomes something other than an "
                    "array. Hold an array there, or keep it as it is. The state is untouched."
                )
    return StepGraph(Graph.from_jaxpr(traced.jaxpr), count, count if is_kept else 0)


def _proved_again(
    recipe: StepRecipe, step: StepGraph, plan: TrainerPlan, stores: list[Store]
) -> dict[int, GroupPlan]:
    """A state keeps only the outcome of the proof, and another batch may use a table otherwise."""
    proved: dict[int, GroupPlan] = {}
    for number, store in enumerate(stores):
        try:
            found = prove_again(step, store.group, store.shards.count)
            order_of(step, [*proved.values(), found])
            proved[number] = found
        except (Unproved, Deadlock) as error:
            why = (
                error
                if isinstance(error, Unproved)
                else Unproved("its rows are not known in time.")
            )
            first, *others = (member[0] for member in store.group.members)
            (note,) = write_report(plan.names, [], {first: recipe.explained(why)}).notes
            shared = f" That may come from, and holds for, {[plan.names[n] for n in others]} too."
            warnings.warn(f"For batches like this one, {note}{shared * bool(others)}", stacklevel=2)
    return proved


def _restructured(recipe: StepRecipe, plan: TrainerPlan, plain: Any) -> TrainerPlan:
    """An optimizer may build its state in its first step. No table is then sparse."""
    if plan.groups:
        raise GraphError(
            f"For the batch passed at {short(current_line())}, the step changes the structure of "
            "its state. Keep that fixed. The state is untouched."
        )
    form, names = Template.split(plain, is_array)[0], tuple(recipe.names(plain))
    specs = tuple(map(dict(zip(plan.names, plan.placement.specs, strict=True)).get, names))
    placement = dataclasses.replace(plan.placement, specs=specs)
    fixed = Fixed(form.key(closures=False), form)
    return dataclasses.replace(plan, form=fixed, names=names, placement=placement)


def _swept_remark(group: GroupPlan, names: list[str]) -> Remark:
    node = next(iter(group.plan.whole_reads.values()))
    reader = f"{node} reads all of it" if node else "the step returns all of it"
    why = f"{reader}, and the optimizer moves idle rows. Its gradient is still sparse."
    return Remark(names[group.members[0].positions[0]], "visited whole in each step", why)
