"""Planning a training run, and the computation of one step."""

import dataclasses
import itertools
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import optax
from jax import Array
from jax.sharding import PartitionSpec

from jaxgraph._core import Node
from jaxgraph._errors import GraphError
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.meshes import replay_as_typed
from jaxgraph._jax.source import current_line, short

from ._loss import RowLoss, TracedLoss
from ._mesh import MeshPlacement, automatic_values
from ._optimizer import TablePlan, TracedUpdate
from ._origin import Origin
from ._parameters import Skeleton
from ._report import Unproved, write_report
from ._state import TrainerPlan, TrainerState
from ._store import Opened, Store, StoreStep


def make_plan(
    loss: TracedLoss,
    update: TracedUpdate,
    origin: Origin,
    line: str,
    skeleton: Skeleton,
    trained: Sequence[Any],
    opt_state: Any,
    placement: MeshPlacement,
) -> TrainerPlan:
    """Choose the sparse tables. `line` is where the user handed over the optimizer."""
    obstacles, plans = dict(loss.obstacles), {}
    placement = placement.with_hidden_tables(loss.tables, trained, skeleton.names)
    for table in loss.tables:
        try:
            plans[table] = TablePlan(update, table, placement.shards(table).count)
        except Unproved as obstacle:
            named = obstacle.reason.replace("the optimizer", f"the optimizer given at {line}", 1)
            obstacles[table] = Unproved(named, obstacle.node)
    for (one, first), (other, second) in itertools.combinations(list(plans.items()), 2):
        if not first.rowwise.owned.isdisjoint(second.rowwise.owned):
            reason = "it shares optimizer state with another table. Give each table its own."
            obstacles |= dict.fromkeys((one, other), Unproved(reason))
    plans = {table: plan for table, plan in plans.items() if table not in obstacles}
    report = write_report(skeleton, list(plans), obstacles)
    layouts = tuple(plan.layout for plan in plans.values())
    for table in plans:
        placement.check_table(table, skeleton.names[table])
    owners = {position: layout.positions[0] for layout in layouts for position in layout.positions}
    placement = placement.with_state(skeleton.trainable(trained), opt_state, owners)
    return TrainerPlan(skeleton, jax.tree.structure(opt_state), layouts, placement, origin, report)


def take_step(
    loss: TracedLoss,
    tx: optax.GradientTransformation,
    state: TrainerState,
    placement: MeshPlacement,
) -> tuple[TrainerState, Any]:
    plan, count = state._plan, len(state._plan.skeleton.names)
    held, stores = state._opened(placement)
    update, plans = _plan_again(loss, tx, plan, held)
    # A batch of another form may use a table in ways that the first batch did not.
    for table in stores.keys() & loss.other_uses.keys():
        (note,) = write_report(plan.skeleton, [], {table: loss.other_uses[table]}).notes
        warnings.warn(f"For batches like this one, {note}", stacklevel=2)

    on_rows, opened, rows = open_rows(loss, held[:count], stores)
    result, grads = on_rows.value_and_grad(rows)
    dense = [
        None if n in opened else placement.pin(grads[n], placement.specs[n]) for n in range(count)
    ]
    shared = automatic_values(update.graph, [*dense, *held, jax.tree.leaves(result)[0]])
    steps = {}
    for table, store in stores.items():
        if table in opened:
            touched = store.touched(opened[table], on_rows.reads(table), grads[table])
        else:
            touched = store.all_touched(grads[table])
        steps[table] = StoreStep(plans[table], store, touched, shared)
    _run_update(update, shared, steps.values())

    new_held, ledgers = shared.arrays(update.graph.outputs), []
    for step in steps.values():
        leaves, ledger = step.finish()
        ledgers.append(ledger)
        for position, leaf in zip(step.plan.layout.positions, leaves, strict=True):
            new_held[position] = leaf
    if not update.keeps_structure:
        new_state = jax.tree.unflatten(update.new_structure, new_held[count:])
        placement = placement.with_state(plan.skeleton.trainable(held[:count]), new_state, {})
        specs = dataclasses.replace(plan.placement, specs=placement.specs)
        plan = dataclasses.replace(plan, opt_structure=update.new_structure, placement=specs)
    new = TrainerState._of(new_held, state._carried, ledgers, plan, placement)
    return new, placement.hand_over(result, PartitionSpec())


def open_rows(
    loss: TracedLoss, trained: Sequence[Array], stores: Mapping[int, Store]
) -> tuple[RowLoss, dict[int, Opened], dict[int, list[Array]]]:
    """Bring up to date what `loss` reads: the rows of the tables that it looks up, others whole."""
    whole = {n: store.whole([0])[0] for n, store in stores.items() if n in loss.other_uses}
    trained = [whole.get(number, x) for number, x in enumerate(trained)]
    looked_up = [table for table in stores if table not in whole]
    on_rows = loss.on_rows(looked_up, trained, lambda table, ids: stores[table].look_up(ids))
    opened, rows = {}, {}
    for table in looked_up:
        opened[table], rows[table] = stores[table].open([x.ids for x in on_rows.reads(table)])
    return on_rows, opened, rows


def _run_update(update: TracedUpdate, shared: Values, steps: Collection[StoreStep]) -> None:
    """Compute in `shared` all of the update that does not belong to the rows of a sparse table."""
    reducers = {node: step for step in steps for node in step.plan.rowwise.reductions}
    owned = set().union(*(step.plan.rowwise.owned for step in steps))

    def run(node: Node, operands: list[Any]) -> Sequence[Any] | None:
        if node in reducers:
            return [reducers[node].reduce(node)]
        return replay_as_typed(node.eqn, operands) if owned.isdisjoint(node.outputs) else None

    shared.run(update.index.live, run)


def _plan_again(
    loss: TracedLoss, tx: optax.GradientTransformation, plan: TrainerPlan, held: Sequence[Array]
) -> tuple[TracedUpdate, dict[int, TablePlan]]:
    """Repeat what `make_plan` proved. A state keeps only the outcome, which can be hashed."""
    count, cause = len(plan.skeleton.names), None
    trained, opt_state = held[:count], plan.opt_structure.unflatten(held[count:])
    try:
        update = TracedUpdate(tx, plan.skeleton, trained, opt_state, loss.loss_type, plan.tables)
        plans = {n: TablePlan(update, n, plan.placement.shards(n).count) for n in plan.tables}
        if tuple(found.layout for found in plans.values()) == plan.layouts:
            return update, plans
    except (GraphError, Unproved) as error:
        cause = error
    raise foreign_state("optimizer or other settings") from cause


def foreign_state(difference: str) -> GraphError:
    return GraphError(
        f"The state passed at {short(current_line())} was made by a trainer with another "
        f"{difference}, and is untouched. To go on from it with this trainer, call "
        "state = trainer.init(state, *batch, opt_state=state). Leave out opt_state to start the "
        "optimizer afresh."
    )
