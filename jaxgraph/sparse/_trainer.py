"""Training with any optax optimizer, at the cost of the rows touched."""

import dataclasses
from collections.abc import Callable
from itertools import repeat
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxgraph._core.trace import check_callable
from jaxgraph._errors import GraphError
from jaxgraph._jax.meshes import as_automatic
from jaxgraph._jax.source import current_line, short
from jaxgraph._row_sparse import as_ids

from ._batch import Batch, Fixed
from ._mesh import Placement, find_placement, move
from ._optimizer import initial_state
from ._parameters import Skeleton, abstract, as_dense, stored_array, typed_like
from ._read import current, evaluate, find_table, rows_at
from ._report import Report
from ._state import Plan, TrainerState
from ._step import make_plan, take_step
from ._store import Store
from ._trace import trace_loss, trace_on_state


class Trainer:
    """Trains `loss_fn(params, *batch)` with the optax transform `tx`, to the dense result.

    A table that is only looked up costs the rows touched, if `tx` can be proved to allow that.
    All else is trained densely, and `report` says why. A table that is sharded by rows stays so,
    with its optimizer state, and only the touched rows cross devices.

    >>> trainer = Trainer(lambda table, ids: table[ids].sum(), optax.sgd(1.0, momentum=0.5))
    >>> state = trainer.init(jnp.zeros(1000), 0)
    >>> for row in [0, 1, 0]:
    ...     state, loss = trainer.step(state, row)
    >>> trainer.params(state)[:3].tolist()
    [-2.75, -1.5, 0.0]
    >>> trainer.report(state)
    params is sparse.
    """

    def __init__(
        self, loss_fn: Callable[..., Any], tx: optax.GradientTransformation, has_aux: bool = False
    ) -> None:
        check_callable(loss_fn)
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise GraphError(
                f"Trainer at {short(current_line())} needs an optax transform, and got {tx!r}. "
                "Call the optimizer with its settings, as in optax.adam(1e-3)."
            )
        self._loss_fn, self._tx, self._has_aux = loss_fn, tx, has_aux
        self._line = short(current_line())

        def step(state: TrainerState, batch: Batch) -> tuple[TrainerState, Any]:
            loss, placement = trace_on_state(loss_fn, has_aux, state, batch)
            with placement.automatic():
                return take_step(loss, tx, state, placement)

        self._step = jax.jit(step, donate_argnums=0)

    def init(
        self, params: Any, /, *batch: Any, opt_state: Any = None, **named: Any
    ) -> TrainerState:
        """The state for a run from `params`, which are copied. The batch shows only its types.

        `opt_state` resumes a run, from `Trainer.opt_state` or from plain optax.
        """
        skeleton, trained, carried = Skeleton.split(params)
        placement, mesh = find_placement(skeleton.names, list(map(stored_array, trained)))
        fresh = jax.eval_shape(self._tx.init, skeleton.trainable(list(map(abstract, trained))))
        given = None if opt_state is None else _matching(opt_state, fresh)
        plan = self._plan(skeleton, placement, trained, carried, fresh, Batch.of(batch, named))

        def build(trained: list[Any], carried: list[Any], given: Any) -> TrainerState:
            placement = plan.placement.beside(trained, given)
            with placement.automatic():
                trained, given = jax.tree.map(as_automatic, (trained, given))
                trained = [as_dense(x).astype(x.dtype) for x in trained]
                if given is None:
                    given = jax.tree.leaves(initial_state(self._tx, skeleton.trainable(trained)))
                held = list(map(placement.pin, map(jnp.copy, [*trained, *given]), placement.specs))
                ledgers = [
                    Store.new(x, placement.shards(table), [held[i] for i in x.positions]).ledger
                    for table, x in zip(plan.tables, plan.layouts, strict=True)
                ]
                return TrainerState._of(held, carried, ledgers, plan, placement)

        if mesh is not None:
            specs = plan.placement.specs
            trained = [move(x, mesh, spec) for x, spec in zip(trained, specs, strict=False)]
            given = given and list(map(move, given, repeat(mesh), specs[len(trained) :]))
            carried = [move(x, mesh, None) for x in carried]
        return jax.jit(lambda t, c, g: build(t, list(map(jnp.copy, c)), g))(trained, carried, given)

    def _plan(
        self,
        skeleton: Skeleton,
        placement: Placement,
        trained: list[Any],
        carried: list[Any],
        opt_state: Any,
        batch: Batch,
    ) -> Plan:
        plans = []

        def find(trained: list[Array], carried: list[Array], batch: Batch) -> None:
            here = placement.beside(batch)
            loss = trace_loss(self._loss_fn, self._has_aux, skeleton, here, trained, carried, batch)
            with here.automatic():
                plans.append(
                    make_plan(loss, self._tx, self._line, skeleton, trained, opt_state, placement)
                )

        jax.eval_shape(find, list(map(typed_like, trained)), list(map(typed_like, carried)), batch)
        return plans[0]

    def step(self, state: TrainerState, /, *batch: Any, **named: Any) -> tuple[TrainerState, Any]:
        """The next state, and what `loss_fn` returned. It is compiled, and uses `state` up."""
        return self._step(_usable(state), Batch.of(batch, named))

    def params(self, state: TrainerState) -> Any:
        """A copy of the parameters, as plain optax would hold them now. This reads every row."""
        skeleton = _usable(state)._plan.skeleton
        trained = current(state, range(len(skeleton.names)))
        return skeleton.model(trained, jax.tree.map(jnp.copy, state._carried))

    def opt_state(self, state: TrainerState) -> Any:
        """A copy of the optimizer's state, as plain optax would hold it now."""
        plan = _usable(state)._plan
        leaves = current(state, range(len(plan.skeleton.names), len(state._stale)))
        return plan.opt_structure.unflatten(leaves)

    def rows(self, state: TrainerState, ids: Any, table: Any = None) -> Array:
        """The up-to-date rows `ids` of a table, at the cost of those rows and on every device.

        Ids may have any shape, and repeat. As in `jnp.take`, a negative id counts from the end,
        and one that is out of range gives NaN. `table` is a path as `report` prints it, a key in
        that path, or a function that picks the table from the parameters. It can be left out if
        only one is sparse.
        """
        position = find_table(_usable(state)._plan, table)
        return rows_at(state, position, as_ids(ids, len(state._stale[position])))

    def evaluate(
        self, state: TrainerState, fn: Callable[..., Any], /, *batch: Any, **named: Any
    ) -> Any:
        """`fn(trainer.params(state), *batch)`, at the cost of the rows that it looks up.

        It is compiled once for each `fn`, so pass the same function each time.
        """
        check_callable(fn)
        return evaluate(Fixed.of(fn), _usable(state), Batch.of(batch, named))

    def report(self, state: TrainerState) -> Report:
        """Which tables are sparse (`.sparse`), and why others are not (`.notes`). Print it."""
        report = _usable(state)._plan.report
        # Shards count for themselves. Reading only local ones lets one process call this alone.
        passes = sum(
            max(
                int(np.asarray(part.data).max(-1).sum())
                for part in ledger.passes.addressable_shards
            )
            for ledger in state._ledgers
        )
        return dataclasses.replace(report, whole_passes=passes)


def _usable(state: Any) -> TrainerState:
    if not isinstance(state, TrainerState):
        raise GraphError(
            f"{short(current_line())} passes a {type(state).__name__} where the state belongs. "
            "It comes from state = trainer.init(params, *batch), and then from "
            "state, loss = trainer.step(state, *batch)."
        )
    first = state._stale[0]
    if isinstance(first, Array) and not isinstance(first, jax.core.Tracer) and first.is_deleted():
        raise GraphError(
            f"The state passed at {short(current_line())} was used up by an earlier step, which "
            "updates it in place. Keep the new one: state, loss = trainer.step(state, *batch)."
        )
    return state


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
