"""The two ways to give a trainer its step: as a function, or as a loss and an optimizer."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxgraph._core.signature import Template, is_array
from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short

from ._batch import Batch
from ._mesh import MeshPlacement, find_placement
from ._optax import Optimizer, call_update, initial_state
from ._origin import outline
from ._parameters import Skeleton, abstract, as_dense, differentiated, stored_array, typed_like
from ._report import Remark, Unproved, buffer_remarks
from ._traced import Traced, trace_on_state, type_of


class Start(NamedTuple):
    """The plain loop's first state, which is made only inside the trainer's own jit."""

    form: Template
    types: list[Any]
    placement: MeshPlacement
    mesh: Mesh | None
    given: list[Any]
    """Its arrays as far as there are any, with None for those that `fill` makes."""
    fill: Callable[[list[Any]], list[Any]] = list
    remarks: tuple[Remark, ...] = ()


class StepRecipe:
    """A step on a state that is the user's own."""

    may_restructure = False

    def __init__(self, step: Callable[..., Any]) -> None:
        self.step = step

    def start(self, state: Any, opt_state: Any, batch: Batch) -> Start:
        if opt_state is not None:
            raise GraphError(
                f"The call at {short(current_line())} passes opt_state to a trainer that was made "
                "from a step. Put it into the state that the step takes."
            )
        _check_no_shared_variables(state)
        leaves, structure = jax.tree.flatten(state)
        is_traced, names = list(map(is_array, leaves)), _paths(state, "state")
        if not any(is_traced):
            raise GraphError(
                f"The state passed at {short(current_line())} holds no arrays. Pass what the step "
                "takes first, as a pytree, and the batch after it."
            )
        while True:  # A Python number, such as TrainState's first step, is an array if it changes.
            form, given = Template.of_leaves(structure, leaves, is_traced)
            taken = [name for name, flag in zip(names, is_traced, strict=True) if flag]
            placement, mesh = find_placement(taken, given)
            start = Start(form, list(map(type_of, given)), placement, mesh, given)
            numbers = [n for n, x in enumerate(leaves) if _is_number(x) and not is_traced[n]]
            if not numbers:
                return start
            traced = self.trace(form, start.types, batch, placement.beside(batch))
            new = _next_state(traced.result.fill(traced.jaxpr.out_avals), structure)[0]
            changed = {n for n in numbers if not _is_same(jax.tree.leaves(new)[n], leaves[n])}
            if not changed:
                return start
            is_traced = [flag or n in changed for n, flag in enumerate(is_traced)]

    def trace(
        self,
        form: Template,
        types: Sequence[Any],
        batch: Batch,
        placement: MeshPlacement,
        tables: Any = None,
    ) -> Traced:
        """The step, with the next state's arrays first among its results."""

        def run(arrays: list[Any], batch: Batch) -> Any:
            result = batch.bind(self.step)(form.fill(arrays))
            state, rest = result if self.may_restructure else _next_state(result, form.structure)
            if jax.tree.structure(state) == form.structure:  # type: ignore[operator]
                pairs = zip(jax.tree.leaves(state), jax.tree.leaves(form.fill(arrays)), strict=True)
                state = form.structure.unflatten(
                    jnp.asarray(new) if is_array(old) and _is_number(new) else new
                    for new, old in pairs
                )
            return state, rest

        return trace_on_state(run, types, batch, placement, tables)

    def packed(self, state: Any, rest: Any) -> Any:
        """What the step would return."""
        return state if rest is None else (state, *rest)

    def names(self, state: Any) -> list[str]:
        pairs = zip(_paths(state, "state"), jax.tree.leaves(state), strict=True)
        return [name for name, leaf in pairs if is_array(leaf)]

    def model(self, state: Any) -> Any:
        """What the functions given to `evaluate` and `rows` take."""
        return state

    def part(self, state: Any, name: str) -> Any:
        found = state.get(name) if isinstance(state, dict) else getattr(state, name, None)
        if found is None:
            raise GraphError(
                f"trainer.{name} at {short(current_line())} needs a state with a field {name!r}, "
                f"and this is a {type(state).__name__} with none. Use trainer.train_state(state)."
            )
        return found

    def read(self, name: str | None, select: Callable[[Callable[[Any], Any]], Any]) -> Any:
        """One part of the state, or all. `select` gives fresh copies of what a function picks."""
        return select(lambda state: self.part(state, name) if name else state)

    def explained(self, obstacle: Unproved) -> Unproved:
        return obstacle

    def shares_state_with(self, other: Any) -> bool:
        return other is self or (type(other) is type(self) and other.step == self.step)

    def outlines(self, start: Start, batch: Batch) -> Iterator[tuple[str, Hashable]]:
        """What it computes, part by part, each with its name in a message."""
        yield "step", outline(self.trace(start.form, start.types, batch, start.placement).jaxpr)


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
        return [*state.skeleton.names, *_paths(state.opt_state, "opt_state"), *carried]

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


def _next_state(result: Any, structure: Any) -> tuple[Any, tuple[Any, ...] | None]:
    """The next state, and the step's other results, or None if it returns the state alone."""
    is_sequence = isinstance(result, tuple | list) and len(result) > 0
    if is_sequence and jax.tree.structure(result[0]) == structure:
        return result[0], tuple(result[1:])
    if jax.tree.structure(result) == structure:
        return result, None
    places = (
        [n for n, x in enumerate(result) if jax.tree.structure(x) == structure]
        if is_sequence
        else []
    )
    found = jax.tree.structure(result[0] if is_sequence else result)
    fault = (
        f"returns the state as its result number {places[0]}. Wrap it so that the state comes first"
        if places
        else f"takes the state {_abridged(structure)} and returns {_abridged(found)} first. It "
        "must be step(state, *batch) -> (state, *rest), with the structure of the state unchanged"
    )
    raise GraphError(f"The step used at {short(current_line())} {fault}. The state is untouched.")


def _abridged(structure: Any) -> str:
    text = str(structure)
    return text if len(text) < 400 else f"{text[:400]}..."


def _check_no_shared_variables(state: Any) -> None:
    """As a pytree, an nnx module that holds one variable twice would train two copies of it."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return
    seen: dict[int, str] = {}
    for path, leaf in jax.tree.leaves_with_path(
        state, is_leaf=lambda x: isinstance(x, nnx.Variable)
    ):
        name = "state" + jax.tree_util.keystr(path)
        if isinstance(leaf, nnx.Variable) and seen.setdefault(id(leaf), name) != name:
            raise GraphError(
                f"In the state passed at {short(current_line())}, {seen[id(leaf)]} and {name} are "
                "one variable, and a pytree would hold two. Pass the state from nnx.split, and "
                "call nnx.merge inside the step."
            )


def _paths(tree: Any, root: str) -> list[str]:
    return [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def _is_number(leaf: Any) -> bool:
    return type(leaf) in (bool, int, float, complex)


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and bool(new == old))
