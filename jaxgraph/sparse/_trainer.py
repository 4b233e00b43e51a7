"""Training with any optax optimizer, at the cost of the rows touched."""

import dataclasses
from collections.abc import Callable
from itertools import repeat
from typing import Any, TypeVar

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
from ._loss import TracedLoss
from ._mesh import find_placement, move
from ._optimizer import Optimizer, TracedUpdate, initial_state
from ._origin import Example, Origin, digest, type_of
from ._parameters import Skeleton, abstract, as_dense, stored_array, typed_like
from ._read import checkpoint_of, current_opt_state, current_params, evaluate, find_table, rows_at
from ._report import TableReport
from ._state import TrainerPlan, TrainerState
from ._step import foreign_state, make_plan, take_step
from ._store import Store
from ._trace import trace_loss, trace_on_state

T = TypeVar("T")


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
        self._origin: Origin | None = None  # Set by the first `init`.
        self._equals: set[Origin] = set()  # Other trainers that were found to compute the same.

        def step(state: TrainerState, batch: Batch) -> tuple[TrainerState, Any]:
            loss, placement = trace_on_state(loss_fn, has_aux, state, batch)
            with placement.automatic():
                skeleton = state._plan.skeleton
                trained = state._stale[: len(skeleton.names)]
                fitted = Optimizer(tx, skeleton, trained).tx if skeleton.buffers else tx
                return take_step(loss, fitted, state, placement)

        self._step = jax.jit(step, donate_argnums=0)

    def init(
        self, params: Any, /, *batch: Any, opt_state: Any = None, **named: Any
    ) -> TrainerState:
        """The state for a run from `params`, which are copied. The batch shows only its types.

        `opt_state` resumes a run, from `Trainer.opt_state` or from plain optax. Another trainer's
        state may be passed as `params`, as `opt_state` or as both, and stays usable.
        """
        if isinstance(params, TrainerState):
            params = current_params(_usable(params))
        if isinstance(opt_state, TrainerState):
            opt_state = current_opt_state(_usable(opt_state))
        skeleton, trained, carried = Skeleton.split(params)
        placement, mesh = find_placement(skeleton.names, list(map(stored_array, trained)))
        optimizer = Optimizer(self._tx, skeleton, trained)
        given, spare = (None, []) if opt_state is None else optimizer.resume(opt_state)
        types = list(map(typed_like, trained)), list(map(typed_like, carried))
        batch_types = jax.tree.map(type_of, Batch.of(batch, named))
        plan = self._plan(Example(skeleton, placement, *types, batch_types), optimizer)
        carried += spare

        def build(trained: list[Any], carried: list[Any], given: Any) -> TrainerState:
            placement = plan.placement.beside(trained, given)
            with placement.automatic():
                trained, given = jax.tree.map(as_automatic, (trained, given))
                trained = [as_dense(x).astype(x.dtype) for x in trained]
                if given is None:
                    fresh = initial_state(optimizer.tx, skeleton.trainable(trained))
                    given = jax.tree.leaves(fresh)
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

    def _plan(self, example: Example, optimizer: Optimizer) -> TrainerPlan:
        def plan(loss: TracedLoss, trained: list[Array]) -> TrainerPlan:
            skeleton, fresh = example.skeleton, optimizer.fresh
            update = _trace_update(optimizer, skeleton, trained, loss)
            if self._origin is None:
                digests = digest(loss.jaxpr), _digest_of(optimizer, skeleton, trained, update)
                self._origin = Origin(*digests, example, self._tx)
            arguments = self._line, skeleton, trained, fresh, example.placement
            return make_plan(loss, update, self._origin, *arguments)

        return self._with_loss(example, plan)

    def _with_loss(self, example: Example, use: Callable[[TracedLoss, list[Array]], T]) -> T:
        """Call `use` with the loss and the trained arrays, as traced for `example`."""
        results = []

        def run(trained: list[Array], carried: list[Array], batch: Batch) -> None:
            here, skeleton = example.placement.beside(batch), example.skeleton
            loss = trace_loss(self._loss_fn, self._has_aux, skeleton, here, trained, carried, batch)
            with here.automatic():
                results.append(use(loss, trained))

        jax.eval_shape(run, example.trained, example.carried, example.batch)
        return results[0]

    def _own(self, state: Any) -> TrainerState:
        """`state`, if this trainer made it or computes the same as the one that did."""
        origin = _usable(state)._plan.origin
        # One optimizer object that is given to several trainers may take turns on their losses.
        if origin.tx is self._tx or origin == self._origin or origin in self._equals:
            return state
        skeleton = origin.example.skeleton

        def compare(loss: TracedLoss, trained: list[Array]) -> str | None:
            if digest(loss.jaxpr) != origin.loss:
                return "loss"
            optimizer = Optimizer(self._tx, skeleton, trained)
            update = _trace_update(optimizer, skeleton, trained, loss)
            is_same = _digest_of(optimizer, skeleton, trained, update) == origin.optimizer
            return None if is_same else "optimizer or other settings"

        try:
            difference = self._with_loss(origin.example, compare)
        except Exception as error:  # Code that is meant for another model can fail in any way.
            raise foreign_state("loss or optimizer") from error
        if difference:
            raise foreign_state(difference)
        self._equals.add(origin)
        return state

    def step(self, state: TrainerState, /, *batch: Any, **named: Any) -> tuple[TrainerState, Any]:
        """The next state, and what `loss_fn` returned. It is compiled, and uses `state` up."""
        return self._step(self._own(state), Batch.of(batch, named))

    def params(self, state: TrainerState) -> Any:
        """A copy of the parameters, as plain optax would hold them now. This reads every row."""
        return current_params(self._own(state))

    def opt_state(self, state: TrainerState) -> Any:
        """A copy of the optimizer's state, as plain optax would hold it now."""
        return checkpoint_of(self._own(state), self._tx)

    def rows(self, state: TrainerState, ids: Any, table: Any = None) -> Array:
        """The up-to-date rows `ids` of a table, at the cost of those rows and on every device.

        Ids may have any shape, and repeat. As in `jnp.take`, a negative id counts from the end,
        and one that is out of range gives NaN. `table` is a path as `report` prints it, a key in
        that path, or a function that picks the table from the parameters. It can be left out if
        only one is sparse.
        """
        position = find_table(self._own(state)._plan, table)
        return rows_at(state, position, as_ids(ids, len(state._stale[position])))

    def evaluate(
        self, state: TrainerState, fn: Callable[..., Any], /, *batch: Any, **named: Any
    ) -> Any:
        """`fn(trainer.params(state), *batch)`, at the cost of the rows that it looks up.

        It is compiled once for each `fn`, so pass the same function each time.
        """
        check_callable(fn)
        return evaluate(Fixed.of(fn), self._own(state), Batch.of(batch, named))

    def report(self, state: TrainerState) -> TableReport:
        """Which tables are sparse (`.sparse`), and why others are not (`.notes`). Print it."""
        report = self._own(state)._plan.report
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


def _trace_update(
    optimizer: Optimizer, skeleton: Skeleton, trained: list[Array], loss: TracedLoss
) -> TracedUpdate:
    fresh = optimizer.fresh
    return TracedUpdate(optimizer.tx, skeleton, trained, fresh, loss.loss_type, loss.tables)


def _digest_of(
    optimizer: Optimizer, skeleton: Skeleton, trained: list[Array], update: TracedUpdate
) -> str:
    # Settings that are injected into the state show only in `init`.
    init = jax.make_jaxpr(lambda xs: initial_state(optimizer.tx, skeleton.trainable(xs)))
    return digest(init(list(map(abstract, trained))), update.graph.jaxpr)
