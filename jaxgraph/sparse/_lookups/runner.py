"""Running a graph with some rows in place of its tables and of their gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal, Var

from jaxgraph._analysis import index
from jaxgraph._core import Graph, Node
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.meshes import SHARDINGS, as_jit_places, replay_as_typed, replay_here
from jaxgraph._jax.subjaxprs import scan_counts
from jaxgraph._jax.types import Value, dtype_of, shape_of, size_of

from .._mesh import automatic_values
from .addresses import (
    PUTS_SUBARRAYS,
    SCATTERS,
    TAKES_SUBARRAYS,
    Identify,
    IndexedWindows,
    RowIds,
    subarrays_of,
    writes_rows,
)
from .by_row import RESHAPING, regrouped_rank, row_count, run_on_rows
from .reads import Reads, is_holder
from .sums import ADDITIONS, Sums

# Gives the rows for each pair of a table and ids. The flag is true inside a loop, branch or call.
Fetch = Callable[[Sequence[tuple[Var, RowIds]], bool], Sequence[Array]]


class RowTerms(NamedTuple):
    """Some terms of a sum of rows."""

    ids: RowIds
    rows: Array
    counts: Array
    """False for a row that is to be left out."""


class _RowView(NamedTuple):
    table: Var
    locate: Callable[[RowIds], RowIds] = lambda ids: ids
    convert: Callable[[Array], Array] = lambda rows: rows

    def then(
        self,
        locate: Callable[[RowIds], RowIds] = lambda ids: ids,
        convert: Callable[[Array], Array] = lambda rows: rows,
    ) -> _RowView:
        return _RowView(
            self.table, lambda ids: self.locate(locate(ids)), lambda x: convert(self.convert(x))
        )


class Runner:
    """One run of a graph or body. A lookup's result is there only after the next `serve`."""

    def __init__(
        self,
        graph: Graph,
        values: Values,
        reads: Reads,
        sums: Sums,
        fetch: Fetch,
        identify: Identify,
    ) -> None:
        self.graph, self.values, self._reads, self._sums = graph, values, reads, sums
        self._fetch, self._identify, self._is_nested = fetch, identify, False
        self._views: dict[Value, _RowView] = {}
        self._terms: dict[Var, list[RowTerms]] = {}
        self._waiting: list[tuple[Var, _RowView, RowIds]] = []

    def terms(self, value: Value) -> list[RowTerms]:
        """The terms of one of the `Sums`."""
        return self._terms.get(value, []) if isinstance(value, Var) else []

    def run(self, node: Node | None) -> None:
        """Run a node, or with None serve the lookups that wait."""
        if node is None:
            return self.serve()
        is_summed = any(var in self._sums.ranks for var in node.outputs)
        if is_holder(node) and (is_summed or node in self._reads.readers):
            self._hold(node)
        elif node in self._reads.readers:
            self._read(node)
        elif is_summed:
            self._terms[node.outputs[0]] = self._sum(node, self._sums.ranks[node.outputs[0]])
        elif not self._is_unread_zero(node):
            self.values.run([node], lambda node, operands: replay_as_typed(node.eqn, operands))
        return None

    def serve(self) -> None:
        waiting, self._waiting = self._waiting, []
        asked = [(view.table, view.locate(ids)) for _, view, ids in waiting]
        for (var, view, _), rows in zip(waiting, self._fetch(asked, self._is_nested), strict=True):
            self.values.write([var], [view.convert(rows).reshape(shape_of(var))])

    def _is_unread_zero(self, node: Node) -> bool:
        """Outside jit, nothing else would spare making a table of zeros."""
        if len(node.outputs) != 1 or node.outputs[0] not in self._sums.zeros:
            return False
        facts, (zeros,) = index(self.graph), node.outputs
        users = facts.live_users(zeros)
        return zeros not in facts.returned and all(self._starts_sum(x, zeros) for x in users)

    def _starts_sum(self, node: Node, zeros: Var) -> bool:
        places = [place for place, x in enumerate(node.inputs) if x is zeros]
        if node.op == "scan":
            fixed, carried = scan_counts(node.eqn)
            results = [
                node.outputs[x - fixed] if 0 <= x - fixed < carried else None for x in places
            ]
            return all(x in self._sums.ranks for x in results)
        is_base = writes_rows(node.op) and places == [0]
        return is_base and node.outputs[0] in self._sums.ranks

    def _view_of(self, var: Any) -> _RowView:
        return self._views.get(var) or _RowView(var)

    def _read(self, node: Node) -> None:
        place, rank = next(iter(self._reads.readers[node].items()))
        var, values, first = node.inputs[place], self.values, node.outputs[0]
        view = self._view_of(var)
        if node.op == "gather":
            windows, (indices,) = IndexedWindows(node, rank), values.arrays(node.inputs[1:])
            view = view.then(convert=lambda rows: windows.gathered(rows, indices))
            self._waiting.append((first, view, windows.ids(indices, self._identify)))
        elif node.op in TAKES_SUBARRAYS:
            for subarray, part in zip(subarrays_of(node) or (), node.outputs, strict=True):
                self._views[part] = view.then(
                    functools.partial(
                        subarray.locate, rank=rank, values=values, identify=self._identify
                    ),
                    functools.partial(subarray.narrowed, rank=rank, values=values),
                )
                if part in self._reads.fetched:
                    every = RowIds.every(row_count(part, subarray.part_rank(rank)))
                    self._waiting.append((part, self._views[part], every))
        elif (regrouped := regrouped_rank(node, var, rank, first)) is not None:
            row_shape = shape_of(first)[regrouped:]
            self._views[first] = view.then(convert=lambda rows: rows.reshape(len(rows), *row_shape))
        else:

            def convert(rows: Array) -> Array:
                operands = [rows if x is var else values[x] for x in node.inputs]
                return run_on_rows(node, operands, [var], rank, len(rows))[0]  # type: ignore[no-any-return]

            self._views[first] = view.then(convert=convert)

    def _sum(self, node: Node, rank: int) -> list[RowTerms]:
        inputs, (result,) = node.inputs, node.outputs
        if node.op in SCATTERS:
            windows, (indices, updates) = IndexedWindows(node, rank), self.values.arrays(inputs[1:])
            term = RowTerms(
                windows.ids(indices, self._identify), *windows.scattered(updates, indices)
            )
            return [*self.terms(inputs[0]), term]
        if node.op in PUTS_SUBARRAYS:
            return self._placed(node, rank)
        terms = [term for value in inputs for term in self.terms(value)]
        if node.op in ADDITIONS or node.op in SHARDINGS:
            return terms
        if node.op == "reduce_sum":
            rows = row_count(result, rank)
            return [x._replace(ids=RowIds(x.ids.array % rows, object())) for x in terms]

        def changed(rows: Array) -> Any:
            if node.op in RESHAPING:
                return rows.reshape(len(rows), *shape_of(result)[rank:])
            factors = (self.values.arrays([x])[0] for x in inputs if size_of(x) <= 1)
            operands = [rows if size_of(x) > 1 else next(factors).reshape(()) for x in inputs]
            return replay_here(node.eqn, operands)[0]

        return [term._replace(rows=changed(term.rows)) for term in terms]

    def _placed(self, node: Node, rank: int) -> list[RowTerms]:
        placed = []
        for subarray in subarrays_of(node) or ():
            part, terms = subarray.part, self.terms(subarray.part)
            if isinstance(part, Literal) or not (
                part in self._sums.ranks or part in self._sums.zeros
            ):
                count = row_count(part, subarray.part_rank(rank))
                rows = self.values.arrays([part])[0].reshape(count, *subarray.shape[rank:])
                terms = [RowTerms(RowIds.every(count), rows, jnp.ones(count, bool))]
            for ids, rows, counts in terms:
                ids = subarray.locate(ids, rank, self.values, self._identify)
                placed.append(RowTerms(ids, subarray.widened(rows, rank, self.values), counts))
        return placed

    def _hold(self, node: Node) -> None:
        lent = self._reads.readers.get(node, {})
        operands = [None if n in lent else x for n, x in enumerate(self.values.arrays(node.inputs))]
        views = {place: self._view_of(node.inputs[place]) for place in lent}
        if node.op == "scan":
            results = self._scan(node, operands, views)
        elif node.op == "cond":
            views = {place - 1: view for place, view in views.items()}
            run = functools.partial(self._body, node, inputs=operands[1:], views=views)
            results = lax.switch(operands[0], [functools.partial(run, x) for x in node.bodies])
        elif node.op == "jit":
            operands = as_jit_places(operands, node.params["in_shardings"])
            results = self._body(node, node.bodies[0], operands, views)
        elif node.params.get("differentiated"):
            results = self._body(node, node.bodies[0], behind_barrier(node, operands), views)
        else:
            run = functools.partial(self._body, node, node.bodies[0], operands, views)
            results = jax.checkpoint(run, policy=node.params.get("policy"))()  # type: ignore[attr-defined]
        for var, result in zip(node.outputs, results, strict=True):
            if var in self._sums.ranks:
                earlier = self._terms.get(var, []) if node.op == "scan" else []
                self._terms[var] = [*earlier, RowTerms(RowIds(result[0], object()), *result[1:])]
            else:
                self.values.write([var], [result])

    def _body(
        self, node: Node, body: Graph, inputs: Sequence[Any], views: dict[int, _RowView]
    ) -> list[Any]:
        """The body's results. One that is a sum comes as ids, rows and counts of a fixed length."""
        values = automatic_values(body, inputs)
        inner = Runner(body, values, self._reads, self._sums, self._fetch, _unmatched)
        inner._is_nested = True
        inner._views = {body.inputs[place]: view for place, view in views.items()}
        for each in index(body).live:
            inner.run(each)
            if inner._waiting:
                inner.serve()
        results = []
        for var, value in zip(node.outputs, body.outputs, strict=True):
            if var not in self._sums.ranks:
                results += values.arrays([value])
                continue
            length = self._sums.counts[var] if node.op == "cond" else 0
            rank = self._sums.ranks[var] - (len(shape_of(var)) - len(shape_of(value)))
            results.append(joined(inner.terms(value), value, rank, length))
        return results

    def _scan(self, node: Node, operands: list[Any], views: dict[int, _RowView]) -> list[Any]:
        (body,), (fixed, carried) = node.bodies, scan_counts(node.eqn)
        ranks, length = self._sums.ranks, node.params["length"]
        totals = [place for place in range(carried) if node.outputs[place] in ranks]

        def at_turn(number: Array, place: int) -> _RowView:
            rows = row_count(body.inputs[place], self._reads.views[body.inputs[place]])
            return views[place].then(lambda ids: RowIds(number * rows + ids.array, object()))

        def turn(carry: list[Any], sliced: tuple[Array, list[Any]]) -> tuple[list[Any], Any]:
            number, xs = sliced
            here = {n: view if n < fixed else at_turn(number, n) for n, view in views.items()}
            results = self._body(node, body, [*operands[:fixed], *carry, *xs], here)
            for place, var in enumerate(node.outputs):
                if var in ranks and place >= carried:
                    ids, *rest = results[place]
                    results[place] = ids + number * (row_count(var, ranks[var]) // length), *rest
            carry = [None if n in totals else x for n, x in enumerate(results[:carried])]
            return carry, ([results[place] for place in totals], results[carried:])

        carry = [None if n in totals else operands[fixed + n] for n in range(carried)]
        xs = jnp.arange(length, dtype=jnp.int32), operands[fixed + carried :]
        settings = {key: node.params[key] for key in ("length", "reverse", "unroll")}
        carry, (stacked, ys) = lax.scan(turn, carry, xs, **settings)
        results = [*carry, *ys]
        for place, term in zip(totals, stacked, strict=True):
            results[place] = term
            self._terms[node.outputs[place]] = self.terms(node.inputs[fixed + place])
        return [
            [lax.collapse(x, 0, 2) for x in result] if var in ranks else result
            for var, result in zip(node.outputs, results, strict=True)
        ]


def joined(
    terms: Sequence[RowTerms], value: Value, rank: int, length: int = 0
) -> tuple[Array, Array, Array]:
    """The ids, rows and counts of all the terms of `value`, padded to at least `length`."""
    missing = max(length - sum(len(x.counts) for x in terms), 0)
    parts = [(x.ids.array, x.rows, x.counts) for x in terms]
    if missing or not parts:
        zeros = jnp.zeros((missing, *shape_of(value)[rank:]), dtype_of(value))
        parts.append((jnp.zeros(missing, jnp.int32), zeros, jnp.zeros(missing, bool)))
    ids, rows, counts = map(jnp.concatenate, zip(*parts, strict=True))
    return ids, rows, counts


def behind_barrier(checkpoint: Node, operands: Sequence[Any]) -> list[Any]:
    """The operands as JAX gives them to a checkpoint's body, which XLA is to compute again."""
    if checkpoint.params["prevent_cse"] is False:
        return list(operands)
    return list(lax.optimization_barrier(list(operands)))


def _unmatched(_: Value) -> Hashable:
    return object()
