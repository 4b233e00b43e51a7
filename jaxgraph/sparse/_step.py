"""Planning a training run, and the computation of one step."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short
from jaxgraph._row_sparse import distinct, sum_rows

from ._loss import TracedLoss
from ._optimizer import TablePlan, TableStep, TracedUpdate, all_rows, read_rows, run_update
from ._parameters import Skeleton
from ._report import write_report
from ._state import Plan, TrainerState
from ._walk import Unproved, Values


def make_plan(
    loss: TracedLoss,
    tx: optax.GradientTransformation,
    line: str,
    skeleton: Skeleton,
    trained: Sequence[Any],
    opt_state: Any,
) -> Plan:
    """Choose the sparse tables. `line` is where the user handed over the optimizer."""
    update = TracedUpdate(tx, skeleton, trained, opt_state, loss.loss_type, loss.tables)
    obstacles, plans = dict(loss.obstacles), {}
    for table in loss.tables:
        try:
            plans[table] = TablePlan(update, table)
        except Unproved as obstacle:
            named = obstacle.reason.replace("the optimizer", f"the optimizer given at {line}", 1)
            obstacles[table] = Unproved(named, obstacle.node)
    for (one, first), (other, second) in itertools.combinations(list(plans.items()), 2):
        if not first.rowwise.owned.isdisjoint(second.rowwise.owned):
            reason = "it shares optimizer state with another table. Give each table its own."
            obstacles |= dict.fromkeys((one, other), Unproved(reason))
    plans = {table: plan for table, plan in plans.items() if table not in obstacles}
    report = write_report(skeleton.names, list(plans), obstacles)
    layouts = tuple(plan.layout for plan in plans.values())
    return Plan(skeleton, jax.tree.structure(opt_state), layouts, report)


def take_step(
    loss_fn: Callable[[Any], Any],
    has_aux: bool,
    tx: optax.GradientTransformation,
    state: TrainerState,
) -> tuple[TrainerState, Any]:
    plan, held = state._plan, list(state._stale)
    count = len(plan.skeleton.names)
    loss = TracedLoss(loss_fn, has_aux, plan.skeleton, held[:count], state._carried)
    update, plans = _plan_again(loss, tx, state)
    stores = {
        layout.positions[0]: (layout, ledger, [held[position] for position in layout.positions])
        for layout, ledger in zip(plan.layouts, state._ledgers, strict=True)
    }

    # A batch of another form may use a table in ways that the first batch did not.
    whole = [table for table in stores if table in loss.other_uses]
    for table in whole:
        note = write_report(plan.skeleton.names, [], {table: loss.other_uses[table]})
        warnings.warn(f"For batches like this one, {note}", stacklevel=2)
        (held[table],) = all_rows(*stores[table], [0])
    looked_up = [table for table in stores if table not in whole]
    on_rows = loss.on_rows(looked_up, held[:count], lambda t, ids: read_rows(*stores[t], ids)[0][0])

    ids, rows, grad_slots, operands = {}, {}, {}, {}
    for table in stores:
        total = len(held[table])
        if table in whole:
            ids[table] = jnp.arange(total, dtype=jnp.int32)
            rows[table], ids[table] = read_rows(*stores[table], ids[table])
            continue
        reads = on_rows.reads(table)
        ids[table], slots = distinct(reads.ids, total)
        if not reads.ids.size:
            ids[table] = jnp.full(1, total, jnp.int32)
        rows[table], ids[table] = read_rows(*stores[table], ids[table])
        operands[table] = rows[table][0].at[slots].get(mode="clip")
        grad_slots[table] = jnp.where(reads.has_gradient, slots, len(ids[table]))
    result, grads = on_rows.value_and_grad(operands)
    for table, slots in grad_slots.items():
        grads[table] = sum_rows(grads[table], slots, len(ids[table])).astype(held[table].dtype)

    value: Array = result[0] if has_aux else result
    shared = Values(update.graph, [*(grads[number] for number in range(count)), *held, value])
    steps = {
        table: TableStep(
            plans[table], ledger, leaves, ids[table], rows[table], grads[table], shared
        )
        for table, (_, ledger, leaves) in stores.items()
    }
    run_update(update, shared, steps)
    new_held, ledgers = shared.arrays(update.graph.outputs), []
    for step in steps.values():
        leaves, ledger = step.finish()
        ledgers.append(ledger)
        for position, leaf in zip(step.plan.layout.positions, leaves, strict=True):
            new_held[position] = leaf
    plan = dataclasses.replace(plan, opt_structure=update.new_structure)
    return TrainerState(new_held, state._carried, ledgers, plan), result


def _plan_again(
    loss: TracedLoss, tx: optax.GradientTransformation, state: TrainerState
) -> tuple[TracedUpdate, dict[int, TablePlan]]:
    """Repeat what `make_plan` proved. A state keeps only the outcome, which can be hashed."""
    plan, count, cause = state._plan, len(state._plan.skeleton.names), None
    trained, opt_state = state._stale[:count], plan.opt_structure.unflatten(state._stale[count:])
    try:
        update = TracedUpdate(tx, plan.skeleton, trained, opt_state, loss.loss_type, plan.tables)
        plans = {table: TablePlan(update, table) for table in plan.tables}
        if tuple(found.layout for found in plans.values()) == plan.layouts:
            return update, plans
    except (GraphError, Unproved) as error:
        cause = error
    raise GraphError(
        f"The state passed at {short(current_line())} was made for another optimizer. Start "
        "this one with trainer.init(old.params(state), *batch, opt_state=old.opt_state(state))."
    ) from cause
