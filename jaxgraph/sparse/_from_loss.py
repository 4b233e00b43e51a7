"""Writing the usual step for a loss and an optax transform."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxgraph._core.signature import Template, is_array
from jaxgraph._jax.source import current_line, short

from ._batch import Batch
from ._from_step import Start, StepRecipe, leaf_paths
from ._mesh import find_placement
from ._optax import Optimizer, call_update, initial_state
from ._origin import outline
from ._parameters import Skeleton, abstract, as_dense, differentiated, stored_array, typed_like
from ._report import Unproved, buffer_remarks
from ._traced import trace_on_state


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _OptaxState:
    trained: list[Any]
    opt_state: Any
    carried: list[Any]
    """The model's other arrays, and then any state that a checkpoint had for its buffers."""
    skeleton: Skeleton = field(metadata={"static": True})


class OptaxRecipe(StepRecipe):
    """The usual step for a loss and an optax transform."""

    may_restructure = True

    def __init__(self, loss_fn: Callable[..., Any], tx: Any, has_aux: bool) -> None:
        super().__init__(self._step)
        self._loss_fn, self._tx, self._has_aux = loss_fn, tx, has_aux
        self._line = short(current_line())

    def _step(self, state: _OptaxState, /, *batch: Any, **named: Any) -> Any:
        skeleton = state.skeleton
        result, grads = differentiated(
            lambda model: self._loss_fn(model, *batch, **named), self._has_aux, skeleton
        )(state.trained, state.carried)
        tx = Optimizer(self._tx, skeleton, state.trained).tx if skeleton.buffers else self._tx
        params, value = skeleton.trainable(state.trained), result[0] if self._has_aux else result
        updates, opt_state = call_update(
            tx, skeleton.trainable(grads), state.opt_state, params, value
        )
        trained = jax.tree.leaves(optax.apply_updates(params, updates))
        opt_state = jax.tree.map(jnp.asarray, opt_state)
        return replace(state, trained=trained, opt_state=opt_state), (result,)

    def start(self, state: Any, opt_state: Any, batch: Batch) -> Start:
        skeleton, trained, carried = Skeleton.split(state)
        optimizer = Optimizer(self._tx, skeleton, trained)
        resumed, spare = (None, []) if opt_state is None else optimizer.resume(opt_state)
        carried, fresh = [*carried, *spare], jax.tree.leaves(optimizer.fresh)
        first = _OptaxState(
            list(map(typed_like, trained)),
            optimizer.fresh,
            list(map(typed_like, carried)),
            skeleton,
        )
        form, types = Template.split(first, is_array)
        placement, mesh = find_placement(skeleton.names, list(map(stored_array, trained)))
        placement = placement.with_state(
            skeleton.trainable(first.trained), optimizer.fresh, carried
        )
        types = list(map(placement.typed, types, placement.specs))

        def fill(given: list[Any]) -> list[Any]:
            params = [as_dense(x).astype(x.dtype) for x in given[: len(trained)]]
            leaves = given[len(trained) :][: len(fresh)]
            if resumed is None:
                leaves = jax.tree.leaves(initial_state(optimizer.tx, skeleton.trainable(params)))
            return [*params, *leaves, *given[len(trained) + len(fresh) :]]

        given = [*trained, *(resumed or [None] * len(fresh)), *carried]
        return Start(form, types, placement, mesh, given, fill, buffer_remarks(skeleton))

    def names(self, state: _OptaxState) -> list[str]:
        carried = [f"carried[{number}]" for number in range(len(state.carried))]
        return [*state.skeleton.names, *leaf_paths(state.opt_state, "opt_state"), *carried]

    def model(self, state: _OptaxState) -> Any:
        return state.skeleton.model(state.trained, state.carried)

    def read(self, name: str | None, select: Callable[[Callable[[Any], Any]], Any]) -> Any:
        if name is None:
            return self.read("params", select), self.read("opt_state", select)
        if name == "params":
            return select(self.model)
        opt_state, skeleton = select(lambda state: (state.opt_state, _Held(state.skeleton)))
        if not skeleton.value.buffers:
            return opt_state
        state = select(lambda state: replace(state, opt_state=None))
        return Optimizer(self._tx, state.skeleton, state.trained).checkpoint_of(
            opt_state, state.trained, state.carried
        )

    def explained(self, obstacle: Unproved) -> Unproved:
        named = f"the optimizer given at {self._line} "
        is_about_it = obstacle.reason.startswith("the optimizer ")
        return Unproved(
            obstacle.reason.replace("the optimizer ", named, is_about_it), obstacle.node
        )

    def blame_arguments(self, error: Exception, state: Any) -> None:
        """An error in a loss comes through as it does from `jax.grad`."""

    def shares_state_with(self, other: Any) -> bool:
        # One optimizer object that is given to several trainers may take turns on their losses.
        return isinstance(other, OptaxRecipe) and other._tx is self._tx

    def outlines(self, start: Start, batch: Batch) -> Iterator[tuple[str, Hashable]]:
        def loss(arrays: list[Any], batch: Batch) -> Any:
            return batch.bind(self._loss_fn)(self.model(start.form.fill(arrays)))

        yield "loss", outline(trace_on_state(loss, start.types, batch, start.placement).jaxpr)
        state = start.form.fill(start.types)
        tx = Optimizer(self._tx, state.skeleton, state.trained).tx
        # Settings that are injected into the state show only in `init`.
        init = jax.make_jaxpr(lambda xs: initial_state(tx, state.skeleton.trainable(xs)))
        yield "optimizer or other settings", outline(init(list(map(abstract, state.trained))))
        yield "optimizer or other settings", next(super().outlines(start, batch))[1]


@dataclass(frozen=True)
class _Held:
    """A leaf of a pytree, whatever it holds."""

    value: Any
