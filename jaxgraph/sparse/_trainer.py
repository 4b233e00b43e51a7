"""Training at the cost of the rows touched, to the result of the plain loop."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
import optax
from jax import Array

from jaxgraph._core.trace import check_callable
from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short
from jaxgraph._row_sparse import as_ids

from . import _read
from ._batch import Batch, Fixed, is_plain
from ._compiled import CompiledStep
from ._evaluate import evaluate
from ._from_loss import OptaxRecipe
from ._from_step import Start, StepRecipe
from ._origin import Origin
from ._report import TableReport
from ._run import first_state
from ._state import TrainerPlan, TrainerState


class Trainer:
    """Trains `loss_fn(params, *batch)` with the optax transform `tx`, to the dense result.

    A table that is only looked up costs the rows touched, if `tx` can be proved to allow that and
    it is faster. All else is trained densely, and `report` says why. A table that is sharded by
    rows stays so, with its optimizer state, and only the touched rows cross devices.
    `Trainer.from_step` does the same for a step of your own.

    >>> trainer = Trainer(lambda table, ids: table[ids].sum(), optax.sgd(1.0, momentum=0.5))
    >>> state = trainer.init(jnp.zeros(1_000_000), 0)
    >>> for row in [0, 1, 0]:
    ...     state, loss = trainer.step(state, row)
    >>> trainer.rows(state, [0, 1, 2]).tolist()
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
        self._adopt(OptaxRecipe(loss_fn, tx, has_aux))

    @classmethod
    def from_step(cls, step: Callable[..., Any]) -> Self:
        """A trainer for `step(state, *batch) -> (state, *rest)`, which stays as it is.

        The tables, their gradients and their updates are found in the step's graph, so it may use
        any library or none, and may be jitted. The results are those of calling it in a loop.

        >>> def step(table, ids):
        ...     loss, grad = jax.value_and_grad(lambda t: t[ids].sum())(table)
        ...     return table - 0.5 * grad, loss
        >>> trainer = Trainer.from_step(step)
        >>> state = trainer.init(jnp.ones(1_000_000), jnp.array([1, 2]))
        >>> state, loss = trainer.step(state, jnp.array([2, 2]))
        >>> trainer.train_state(state)[:3].tolist()
        [1.0, 1.0, 0.0]
        """
        check_callable(step)
        trainer = cls.__new__(cls)
        trainer._adopt(StepRecipe(step))
        return trainer

    def _adopt(self, recipe: StepRecipe) -> None:
        self._recipe = recipe
        self._equals: set[Origin] = set()  # Other trainers that were found to compute the same.
        self._logged: set[str] = set()
        self._checked: TrainerPlan | None = None  # That of the last state that was stepped.
        self._step = CompiledStep(recipe)

    def init(
        self, params: Any, /, *batch: Any, opt_state: Any = None, **named: Any
    ) -> TrainerState:
        """The state for a run from `params`, which are copied. The batch shows only its types.

        After `from_step`, `params` is the state that the step takes. Otherwise `opt_state` resumes
        a run, from `Trainer.opt_state` or from plain optax. Another trainer's state may be passed
        as `params`, as `opt_state` or as both, and stays usable.
        """
        if isinstance(params, TrainerState):
            is_optax = isinstance(self._recipe, OptaxRecipe)
            params = _read.part(_usable(params), "params" if is_optax else None)
        if isinstance(opt_state, TrainerState):
            opt_state = _read.part(_usable(opt_state), "opt_state")
        state, large = first_state(self._recipe, params, opt_state, batch, named)
        for message in (x for x in large if x not in self._logged):
            self._logged.add(message)
            logging.getLogger("jaxgraph").warning("%s", message)
        return state

    def step(self, state: TrainerState, /, *batch: Any, **named: Any) -> Any:
        """The next state, and what the loss or the step returned. It uses `state` up."""
        # A small model's step takes microseconds, so the usual call goes straight to jit.
        if getattr(state, "_plan", self) is not self._checked:
            self._checked = self._own(state)._plan
        fixes_numbers = state._plan.origin.batch.has_fixed_numbers
        if named or fixes_numbers or not is_plain(batch):
            batch = (Batch.of(batch, named, fixes_numbers),)
        try:
            return self._step(state, batch)
        except (RuntimeError, ValueError):
            _usable(state)
            raise

    def train_state(self, state: TrainerState) -> Any:
        """A copy of what the plain loop would hold now. This reads every row.

        For a trainer that was given a loss, it is the pair of `params` and `opt_state`.
        """
        return _read.part(self._own(state), None)

    def params(self, state: TrainerState) -> Any:
        """A copy of the parameters, as plain optax would hold them now. This reads every row."""
        return _read.part(self._own(state), "params")

    def opt_state(self, state: TrainerState) -> Any:
        """A copy of the optimizer's state, as plain optax would hold it now."""
        return _read.part(self._own(state), "opt_state")

    def get(self, state: TrainerState, name: Any) -> Array:
        """A copy of one array of the state, such as `"learning_rate"`. It reads no other.

        `name` is the array's path, a key in that path, or a function that picks it.
        """
        position = _read.find_array(self._own(state)._plan, name, "name")
        return _read.current(state, (position,))[0]

    def set(self, state: TrainerState, name: Any, value: Any) -> TrainerState:
        """The state with a new value for one array that is no sparse table's. Nothing is copied.

        `name` is as in `get`. The two states share their other arrays, so a step uses both up.
        """
        return _read.replaced(state, _read.find_array(self._own(state)._plan, name, "name"), value)

    def rows(self, state: TrainerState, ids: Any, table: Any = None) -> Array:
        """The up-to-date rows `ids` of a table, at the cost of those rows and on every device.

        Ids may have any shape, and repeat. As in `jnp.take`, a negative id counts from the end,
        and one that is out of range gives NaN. `table` is a path as `report` prints it, a key in
        that path, or a function that picks the table from the parameters. It can be left out if
        there is only one table.
        """
        position = _read.find_array(self._own(state)._plan, table, "table")
        return _read.rows_at(state, position, as_ids(ids, state._types()[position].shape[0]))

    def evaluate(
        self, state: TrainerState, fn: Callable[..., Any], /, *batch: Any, **named: Any
    ) -> Any:
        """`fn(trainer.params(state), *batch)`, at the cost of the rows that it looks up.

        After `from_step`, `fn` takes `trainer.train_state(state)` instead. Functions that compute
        the same share one compilation.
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
                for part in stored.ledger.passes.addressable_shards
            )
            for stored in state._stored
        )
        return dataclasses.replace(report, whole_passes=passes)

    def _own(self, state: Any) -> TrainerState:
        """`state`, if this trainer made it or computes the same as the one that did."""
        plan = _usable(state)._plan
        origin = plan.origin
        if self._recipe.shares_state_with(origin.recipe) or origin in self._equals:
            return state  # type: ignore[no-any-return]
        start = Start(origin.form, origin.types, plan.placement.beside(origin.batch), None, [])
        ours, theirs = (x.outlines(start, origin.batch) for x in (self._recipe, origin.recipe))
        try:
            pairs = zip(ours, theirs, strict=True)
            difference = next((mine[0] for mine, other in pairs if mine != other), None)
        except Exception as error:  # Code that is meant for another model can fail in any way.
            raise self._foreign(None) from error
        if difference:
            raise self._foreign(difference)
        self._equals.add(origin)
        return state  # type: ignore[no-any-return]

    def _foreign(self, difference: str | None) -> GraphError:
        cure = "state = trainer.init(state, *batch)."
        if isinstance(self._recipe, OptaxRecipe):
            difference = difference or "loss or optimizer"
            cure = (
                "state = trainer.init(state, *batch, opt_state=state). Leave out opt_state to "
                "start the optimizer afresh."
            )
        return GraphError(
            f"The state passed at {short(current_line())} was made by a trainer with another "
            f"{difference or 'step'}, and is untouched. To go on from it with this trainer, "
            f"call {cure}"
        )


def _usable(state: Any) -> TrainerState:
    if not isinstance(state, TrainerState):
        raise GraphError(
            f"{short(current_line())} passes a {type(state).__name__} where the state belongs. "
            "It comes from state = trainer.init(params, *batch), and then from "
            "state, loss = trainer.step(state, *batch)."
        )
    first = state._stored[0].stale_rows[0] if state._stored else state._dense[0]
    if not isinstance(first, jax.core.Tracer) and isinstance(first, Array) and first.is_deleted():
        raise GraphError(
            f"The state passed at {short(current_line())} was used up by an earlier step, which "
            "updates it in place. Keep the new one: state, loss = trainer.step(state, *batch)."
        )
    return state
