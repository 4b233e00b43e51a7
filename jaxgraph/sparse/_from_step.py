"""Starting and tracing a step of the user's own, on a state that is any pytree."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxgraph._core.signature import Template, is_array
from jaxgraph._errors import GraphError, GraphTypeError
from jaxgraph._jax.source import current_line, short

from ._batch import Batch
from ._mesh import MeshPlacement, find_placement
from ._origin import outline
from ._report import Remark, Unproved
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
        is_traced, names = list(map(is_array, leaves)), leaf_paths(state, "state")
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
        pairs = zip(leaf_paths(state, "state"), jax.tree.leaves(state), strict=True)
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

    def blame_arguments(self, error: Exception, state: Any) -> None:
        """Raise, for an `error` from the first call of the user's code."""
        kind = GraphTypeError if isinstance(error, TypeError) else GraphError
        raise kind(
            f"The step fails on the {type(state).__name__} and the batch passed at "
            f"{short(current_line())}, which are untouched. Pass what the step takes, with all "
            "that it changes in the first argument, and check that it runs under jax.jit. It "
            f"raised {type(error).__name__}: {error}"
        ) from error

    def shares_state_with(self, other: Any) -> bool:
        return other is self or (type(other) is type(self) and other.step == self.step)

    def outlines(self, start: Start, batch: Batch) -> Iterator[tuple[str, Hashable]]:
        """What it computes, part by part, each with its name in a message."""
        yield "step", outline(self.trace(start.form, start.types, batch, start.placement).jaxpr)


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


def leaf_paths(tree: Any, root: str) -> list[str]:
    return [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def _is_number(leaf: Any) -> bool:
    return type(leaf) in (bool, int, float, complex)


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) is type(old) and bool(new == old))
