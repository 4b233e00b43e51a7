"""Training with any optax optimizer, at the cost of the rows touched."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgraph._core.signature import Layout, is_array_or_number
from jaxgraph._core.trace import check_callable
from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short

from ._dot import as_jit_argument, is_scipy
from ._loss import TracedLoss
from ._optimizer import all_rows, new_ledger
from ._parameters import Skeleton, abstract, as_dense
from ._report import Report
from ._state import TrainerState
from ._step import make_plan, take_step


class Trainer:
    """Trains `loss_fn(params, *batch)` with the optax transform `tx`, to the dense result.

    A table that is only looked up costs the rows touched, if `tx` can be proved to allow that.
    All else is trained densely, and `report` says why.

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

        def step(state: TrainerState, batch: _Batch) -> tuple[TrainerState, Any]:
            return take_step(batch.bind(loss_fn), has_aux, tx, state)

        self._step = jax.jit(step, donate_argnums=0)

    def init(
        self, params: Any, /, *batch: Any, opt_state: Any = None, **named: Any
    ) -> TrainerState:
        """The state for a run from `params`, which are copied. The batch shows only its types.

        `opt_state` resumes a run, from `Trainer.opt_state` or from plain optax.
        """
        skeleton, trained, carried = Skeleton.split(params)
        stand_ins = list(map(abstract, trained))
        fresh = jax.eval_shape(self._tx.init, skeleton.trainable(stand_ins))
        given = None if opt_state is None else _matching(opt_state, fresh)
        plans = []

        def find_plan(trained: list[Array], batch: _Batch) -> None:
            loss = TracedLoss(batch.bind(self._loss_fn), self._has_aux, skeleton, trained, carried)
            plans.append(make_plan(loss, self._tx, self._line, skeleton, trained, fresh))

        def build(trained: list[Any], carried: list[Any], given: Any) -> TrainerState:
            trained = [as_dense(x).astype(x.dtype) for x in trained]
            if given is None:
                given = jax.tree.leaves(self._tx.init(skeleton.trainable(trained)))
            held, carried = jax.tree.map(jnp.copy, ([*trained, *given], carried))
            ledgers = [
                new_ledger(layout, [held[position] for position in layout.positions])
                for layout in plans[0].layouts
            ]
            return TrainerState(held, carried, ledgers, plans[0])

        jax.eval_shape(find_plan, stand_ins, _Batch.of(batch, named))
        return jax.jit(build)(trained, carried, given)

    def step(self, state: TrainerState, /, *batch: Any, **named: Any) -> tuple[TrainerState, Any]:
        """The next state, and what `loss_fn` returned. It is compiled, and uses `state` up."""
        return self._step(_usable(state), _Batch.of(batch, named))

    def params(self, state: TrainerState) -> Any:
        """A copy of the parameters, as plain optax would hold them now. This reads every row."""
        skeleton = _usable(state)._plan.skeleton
        trained = _current(state, range(len(skeleton.names)))
        return skeleton.model(trained, jax.tree.map(jnp.copy, state._carried))

    def opt_state(self, state: TrainerState) -> Any:
        """A copy of the optimizer's state, as plain optax would hold it now."""
        plan = _usable(state)._plan
        leaves = _current(state, range(len(plan.skeleton.names), len(state._stale)))
        return plan.opt_structure.unflatten(leaves)

    def report(self, state: TrainerState) -> Report:
        """Which tables are sparse (`.sparse`), and why others are not (`.notes`). Print it."""
        report = _usable(state)._plan.report
        passes = sum(int(ledger.passes.sum()) for ledger in state._ledgers)
        return dataclasses.replace(report, whole_passes=passes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Batch:
    """A batch as an argument of jit. Numbers are traced; bools, strings and the like are fixed."""

    arrays: list[Any]
    form: "_Form" = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: dict[str, Any]) -> "_Batch":
        batch = jax.tree.map(lambda x: as_jit_argument(x) if is_scipy(x) else x, (args, kwargs))
        layout, arrays = Layout.split(batch, is_array_or_number)
        return cls(arrays, _Form(layout.key(), layout))

    def bind(self, loss_fn: Callable[..., Any]) -> Callable[[Any], Any]:
        def loss(params: Any) -> Any:
            args, kwargs = self.form.layout.fill(self.arrays)
            return loss_fn(params, *args, **kwargs)

        return loss


@dataclasses.dataclass(frozen=True)
class _Form:
    key: Hashable
    layout: Layout = dataclasses.field(compare=False)


@functools.partial(jax.jit, static_argnums=1)
def _current(state: TrainerState, positions: range) -> list[Array]:
    held = {position: jnp.copy(state._stale[position]) for position in positions}
    for layout, ledger in zip(state._plan.layouts, state._ledgers, strict=True):
        leaves = [state._stale[position] for position in layout.positions]
        wanted = {position: i for i, position in enumerate(layout.positions) if position in held}
        held.update(zip(wanted, all_rows(layout, ledger, leaves, [*wanted.values()]), strict=True))
    return list(held.values())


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
