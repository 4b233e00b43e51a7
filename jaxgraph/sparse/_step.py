"""Running a step's graph with its sparse tables in stores."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from jaxgraph._core import Node
from jaxgraph._jax.fence import unknown_count
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.types import dtype_of, shape_of
from jaxgraph._row_sparse import per_row

from ._lookups import Reads, RowIds, Runner, StepGraph, Sums, Task, in_order, node_tasks
from ._mesh import automatic_values
from ._optimizer import RowWise, Shard, ShardStep, SomeRows, TablePlan, Touched, reduce
from ._store import Group, Opened, Store


class GroupPlan(NamedTuple):
    group: Group
    plan: TablePlan
    members: Sequence[RowWise]

    def needs_rows(self, node: Node) -> bool:
        """Whether one of the plan's reductions must wait for the touched rows."""
        table = self.plan.rowwise
        resting = {table.before[leaf] for leaf in self.group.layout.resting}
        return not table.sources(node.inputs).isdisjoint({*table.grads, *resting})

    def twins(self, node: Node) -> list[Node]:
        """Each member's own copy of one of the plan's reductions."""
        number = self.plan.rowwise.reductions.index(node)
        return [table.reductions[number] for table in self.members]


class _GroupWork(NamedTuple):
    """Work for a group: one of its reductions, or with None the gathering of its gradients."""

    group: int
    reduction: Node | None


def order_of(step: StepGraph, groups: Sequence[GroupPlan]) -> list[Any]:
    """The nodes to run as they are, the lookups and the groups' stages. Raises `Deadlock`."""
    stages, reads = [], Reads()
    skipped: set[Node] = set()
    withheld: set[Var] = set()
    for number, group in enumerate(groups):
        grads = [grad for table in group.members for grad in table.grads]
        touch, earlier = _GroupWork(number, None), list[Hashable]()
        stages.append(Task(touch, [step.index.producers[x] for x in grads], [touch, *grads]))
        for node in group.plan.reductions:
            twins, stage = group.twins(node), _GroupWork(number, node)
            needs = [*twins, *earlier, *[touch] * group.needs_rows(node)]
            stages.append(Task(stage, needs, [stage, *(x.outputs[0] for x in twins)]))
            skipped.update(twins)
            withheld.update(x.outputs[0] for x in twins)
            earlier = [stage]
        withheld.update(grads)
        for table in group.members:
            reads.include(table.reads)
            computed = table.owned.difference(table.before, table.grads)
            skipped.update(step.index.producers[var] for var in computed)
        skipped.difference_update(group.plan.rowwise.nodes_behind(group.plan.whole_reads))
    tasks = node_tasks(step.graph, reads, lambda var: var not in withheld)
    return [work for work in in_order(step.graph, [*tasks, *stages]) if work not in skipped]


def run_step(
    step: StepGraph, inputs: Sequence[Any], groups: Sequence[GroupPlan], stores: Sequence[Store]
) -> tuple[list[Any], list[Store]]:
    """The graph's results and the new stores. What those hold is None among inputs and results."""
    graph = step.graph if groups else step.original
    values, reads, sums = automatic_values(graph, inputs), Reads(), Sums()
    runs = [_GroupStep(*pair, values) for pair in zip(groups, stores, strict=True)]
    owners = {}
    for run in runs:
        for number, table in enumerate(run.members):
            reads.include(table.reads)
            sums.include(table.sums)
            owners.update(dict.fromkeys(table.owned, (run, number)))

    def fetch(asked: Sequence[tuple[Var, RowIds]], is_nested: bool) -> list[Array]:
        lists = defaultdict(list)
        for var, ids in asked:
            lists[owners[var][0]].append((owners[var][1], var, ids))
        found = {run: iter(run.fetch(wanted, is_nested)) for run, wanted in lists.items()}
        return [next(found[owners[var][0]]) for var, _ in asked]

    runner = Runner(graph, values, reads, sums, fetch, step.identify)
    for work in order_of(step, groups) if groups else graph.nodes:
        if not isinstance(work, _GroupWork):
            runner.run(work)
        elif work.reduction:
            runs[work.group].reduce(work.reduction)
        else:
            runs[work.group].touch(runner)
    held = {position for group in groups for position in group.group.positions}
    results = [None if n in held else values.arrays([x])[0] for n, x in enumerate(graph.outputs)]
    return results, [run.finish() for run in runs]


class _GroupStep:
    """One step of the tables in one store."""

    def __init__(self, group: GroupPlan, store: Store, values: Values) -> None:
        self._group, self._plan, self.members = group, group.plan, group.members
        self._store, self._values = store, values
        self._opened: list[tuple[dict[Hashable, Array], Opened]] = []
        self._touched: Touched | None = None
        self._used: Opened | None = None
        if group.plan.whole_reads:  # Such a table has a store of its own, and no stale rows.
            before = group.plan.rowwise.before
            values.write(before, map(jnp.reshape, store.arrays, map(shape_of, before)))

    def fetch(self, asked: Sequence[tuple[int, Var, RowIds]], is_nested: bool) -> list[Array]:
        """The rows of values that are computed row by row, each from one member's leaves."""
        lists: dict[Hashable, Array] = {}
        wanted: set[int] = set()
        for number, var, ids in asked:
            table = self.members[number]
            if len(ids.array) and (number, ids.key) not in lists:
                lists[number, ids.key] = self._store.placed(number, ids.array)
            wanted.update(map([*table.before, *table.grads].index, table.sources([var])))
        touched = (
            self._touched if max(wanted, default=0) >= len(self._plan.rowwise.before) else None
        )
        opened, found = self._store.open(list(lists.values()), sorted(wanted), touched)
        if not is_nested:
            self._opened.append((lists, opened))
        by_key = dict(zip(lists, found, strict=True))

        def rows(table: RowWise, key: Hashable, var: Var, ids: Array) -> Array:
            if not len(ids):
                return jnp.zeros((0, *shape_of(var)[table.rank :]), dtype_of(var))
            known = (([*table.before, *table.grads][n], x) for n, x in by_key[key].items())
            outside = {
                x: _by_row(self._values, table, x)
                for x in table.outside
                if self._values[x] is not None
            }
            return SomeRows(table, self._values, outside, ids, known)[var]

        return [rows(self.members[n], (n, ids.key), var, ids.array) for n, var, ids in asked]

    def touch(self, runner: Runner) -> None:
        """Sum each gradient by row. If earlier lookups had its ids, their rows serve again."""
        terms: list[dict[Hashable, Array]] = [{} for _ in self._plan.rowwise.grads]
        lists: dict[Hashable, Array] = {}
        for number, table in enumerate(self.members):
            for grad, by_key in zip(table.grads, terms, strict=True):
                for ids, rows, counts in (x for x in runner.terms(grad) if len(x.rows)):
                    key, wide = (number, ids.key), jnp.promote_types(rows.dtype, jnp.float32)
                    rows = jnp.where(per_row(counts, rows), rows, 0).astype(wide)
                    by_key[key] = by_key[key] + rows if key in by_key else rows
                    lists[key] = self._store.placed(number, ids.array)
        earlier = (x for x in self._opened if lists and lists.keys() <= x[0].keys())
        lists, self._used = next(earlier, None) or (
            lists,
            self._store.open([*lists.values()], ())[0],
        )

        def aligned(grad: Var, by_key: dict[Hashable, Array]) -> list[Array]:
            shape, dtype = shape_of(grad)[self._plan.rowwise.rank :], dtype_of(grad)
            sizes = {key: len(ids) for key, ids in lists.items()} or {None: 1}
            wide = jnp.promote_types(dtype, jnp.float32)
            return [
                by_key[k] if k in by_key else jnp.zeros((n, *shape), wide) for k, n in sizes.items()
            ]

        grads = self._plan.rowwise.grads
        touched = self._store.touched(self._used, list(map(aligned, grads, terms)))
        summed = [x.astype(dtype_of(grad)) for x, grad in zip(touched.grads, grads, strict=True)]
        self._touched = touched._replace(grads=summed)

    def reduce(self, node: Node) -> None:
        """A reduction over the rows of all shards, for every member."""
        touched = self._touched if self._group.needs_rows(node) else None
        parts = self._on_each(lambda step: step.reduce(node)[None], touched)
        totals = reduce(node.op, self._store.shards.everywhere(parts), (0,))
        for twin, total in zip(self._group.twins(node), totals, strict=True):
            self._values.write(twin.outputs, [total])

    def finish(self) -> Store:
        assert self._touched is not None
        touched = self._touched
        if readings := self._readings():
            # XLA copies a table unless all that reads it is ordered before the write.
            touched = touched._replace(ids=touched.ids + (unknown_count(readings) < 0))

        def local(step: ShardStep) -> Any:
            arrays, ledger = step.finish()
            return arrays, ledger.stacked()

        arrays, ledger = self._on_each(local, touched)
        return dataclasses.replace(self._store, arrays=arrays, ledger=ledger)

    def _readings(self) -> list[Array]:
        """A result of each read of the tables that the touched rows do not come from."""
        found = [x.rows[0] for _, x in self._opened if x is not self._used]
        nodes = [node for table in self.members for node in table.reads.readers if node.bodies]
        nodes += filter(None, self._plan.whole_reads.values())
        nodes += (x for x in self._plan.reductions if self._plan.rowwise.leaves_behind(x.inputs))
        for node in nodes:
            results = (x for x in self._values.read(node.outputs) if x is not None and x.size)
            found += [x for x in results if jnp.issubdtype(x.dtype, jnp.number)][:1]
        return found

    def _on_each(self, act: Any, touched: Touched | None) -> Any:
        table, store = self._plan.rowwise, self._store
        outside = [var for var in table.outside if self._values[var] is not None]

        def local(shard: Shard, parts: list[Array], touched: Touched | None) -> Any:
            by_row = dict(zip(outside, parts, strict=True))
            return act(ShardStep(self._plan, shard, touched, self._values, by_row))

        parts = [_by_row(self._values, table, var) for var in outside]
        return store.on_each(local, store.shards.by_row, [parts], [touched])


def _by_row(values: Values, table: RowWise, var: Var) -> Array:
    return jax.lax.collapse(values.arrays([var])[0], 0, table.rank)
