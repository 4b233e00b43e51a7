"""Calling a function on a trainer's state, at the cost of the rows that it looks up."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Var
from jax.sharding import PartitionSpec

from jaxgraph._core import Graph
from jaxgraph._jax.equations import assemble
from jaxgraph._jax.meshes import as_automatic
from jaxgraph._jax.tracing import trace_context

from ._batch import Batch, Fixed
from ._lookups import Reads, RowIds, Runner, StepGraph, Sums, follow_all, in_order, node_tasks
from ._mesh import MeshPlacement, automatic_values
from ._origin import exact_outline
from ._state import TrainerPlan, TrainerState
from ._store import leaves_by_position
from ._traced import Traced, trace_on_state, type_of


@dataclass(frozen=True)
class _Evaluation:
    """A static argument of jit that is equal for functions that compute the same."""

    outline: Hashable
    jaxpr: ClosedJaxpr = field(compare=False)
    """Its last inputs are the arrays that the function closes over."""


def evaluate(fn: Fixed, state: TrainerState, batch: Batch) -> Any:
    arrays, structure = jax.tree.flatten(batch)
    types = tuple(state._types()), structure, tuple(map(type_of, arrays))
    here = state._plan.placement.beside(state, batch)
    program, traced = _traced(fn, state._plan, here, *types, trace_context())
    return traced.result.fill(_run(program, state, [*arrays, *traced.jaxpr.consts]))


@functools.lru_cache(maxsize=32)
def _traced(
    fn: Fixed,
    plan: TrainerPlan,
    here: MeshPlacement,
    types: Any,
    structure: Any,
    arrays: Any,
    _: Any,
) -> tuple[_Evaluation, Traced]:
    def run(arrays: list[Any], batch: Batch) -> Any:
        return batch.bind(fn.value)(plan.origin.recipe.model(plan.form.layout.fill(arrays)))

    held = [position for group in plan.groups for position in group.positions]
    traced = trace_on_state(run, types, structure.unflatten(arrays), here, held)
    jaxpr = traced.jaxpr.jaxpr
    inputs = [*jaxpr.invars, *jaxpr.constvars]
    opened = assemble({}, inputs, jaxpr.eqns, jaxpr.outvars, is_high=jaxpr.is_high)
    return _Evaluation(exact_outline(opened), opened), traced


# Without its unused arguments, a program that reads no rows would not know its devices.
@functools.partial(jax.jit, static_argnums=0, keep_unused=True)
def _run(program: _Evaluation, state: TrainerState, others: list[Any]) -> list[Any]:
    here = state._plan.placement.beside(state, others)
    with here.automatic(), jax.numpy_dtype_promotion("standard"):
        step = StepGraph(Graph.from_jaxpr(program.jaxpr), len(state._dense))
        arrays, stores = jax.tree.map(as_automatic, state._dense), state._stores(here)
        held, reads, whole = leaves_by_position(stores), Reads(), set()
        for position, (store, table, _) in held.items():
            found = follow_all(step.graph, step.before[position], len(store.group.leads[table]))
            if found is None:
                whole.add(position)
            else:
                reads.include(found)
        for store in stores:
            for position, array in store.whole(whole).items():
                arrays[position] = array

        def fetch(asked: Sequence[tuple[Var, RowIds]], _: bool) -> list[Array]:
            lists, found = defaultdict(list), {}
            for number, (var, ids) in enumerate(asked):
                store, table, leaf = held[step.positions[var]]
                found[number] = store.no_rows(leaf)
                if len(ids.array):
                    lists[store.group].append((number, leaf, store.placed(table, ids.array)))
            for store in (store for store in stores if store.group in lists):
                numbers, leaves, places = zip(*lists[store.group], strict=True)
                rows = store.open(places, set(leaves))[1]
                found.update(zip(numbers, map(dict.__getitem__, rows, leaves), strict=True))
            return list(found.values())

        values = automatic_values(step.graph, [*arrays, *others])
        runner = Runner(step.graph, values, reads, Sums(), fetch, step.identify)
        for node in in_order(step.graph, node_tasks(step.graph, reads)):
            runner.run(node)
        return here.hand_over(values.arrays(step.graph.outputs), PartitionSpec())  # type: ignore[no-any-return]
