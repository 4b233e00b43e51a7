"""One optimizer step for a shard: the touched rows always, and all rows when that is needed."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Var

from jaxgraph._core import Node
from jaxgraph._jax.fence import fenced
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.types import dtype_of, shape_of
from jaxgraph._row_sparse import per_row, put_rows

from . import forms, history, scalars
from .catch_up import Ledger, healthy_rows, is_pending, read_chunk
from .chunks import cut, is_new, over_chunks, over_pieces, paste
from .gram import Gram, inner_products
from .layout import HistoryLayout
from .plan import TablePlan
from .rowwise import SomeRows
from .tables import Tables, combine, identity, reduce


class Touched(NamedTuple):
    ids: Array
    """Distinct and rising, with empty slots last."""
    rows: list[Array]
    """The leaves at those ids, up to date."""
    grads: list[Array]


class Shard(NamedTuple):
    """One device's part of some tables. It takes the touched rows in so many `pieces`."""

    layout: HistoryLayout
    tables: Tables
    ledger: Ledger
    leaves: list[Array]
    pieces: int


class _Stored(NamedTuple):
    leaves: list[Array]
    stamps: Array | None
    gram: Any
    is_healthy: Array


class ShardStep:
    def __init__(
        self,
        plan: TablePlan,
        shard: Shard,
        touched: Touched | None,
        shared: Values,
        outside: Mapping[Var, Array],
    ) -> None:
        zeros = [jnp.zeros((1, *x.shape[1:]), x.dtype) for x in shard.leaves]
        nothing = jnp.full(1, len(shard.leaves[0]), jnp.int32)
        touched = touched or Touched(nothing, zeros, zero_gradients(plan, 1))
        self._plan, self._shared, self._outside, self._touched = plan, shared, outside, touched
        self._layout, self._tables, self._ledger, self._leaves, pieces = shard
        self._ids, self._count = touched.ids, len(shard.leaves[0])
        self._over_touched = partial(over_pieces, self._ids, self._count, pieces)
        # A row of zeros shows what this step's scalars do to all idle rows: 0 / NaN is not 0.
        self._probe = self._idle(jnp.zeros(1, jnp.int32), zeros)

    def reduce(self, node: Node) -> Array:
        """A reduction over each table's rows. Every idle row contributes what the probe does."""
        (operand,), op, rowwise, tables = node.inputs, node.op, self._plan.rowwise, self._tables
        within = tuple(
            axis - rowwise.rank + 1 for axis in node.params["axes"] if axis >= rowwise.rank
        )

        def added(total: Array, rows: SomeRows, ids: Array, counts: Array) -> Array:
            return combine(
                op, total, tables.reduce(op, reduce(op, rows[operand], within), ids, counts)
            )

        def add_piece(start: Array, size: int, total: Array) -> Array:
            ids, rows = self._piece(start, size)
            return added(total, rows, ids, is_new(start, size))

        one = reduce(op, self._probe[operand], within)
        nothing = jnp.broadcast_to(identity(op, one), (len(tables.sizes), *one.shape[1:]))
        touched = self._over_touched(add_piece, nothing)
        taken = tables.reduce("reduce_sum", jnp.ones_like(self._ids), self._ids)
        others = per_row(np.array(tables.sizes, np.int32) - taken, nothing)
        idle = one * others.astype(one.dtype) if op == "reduce_sum" else one
        idle = jnp.where(others > 0, idle, nothing)
        if not rowwise.leaves_behind([operand]):
            return combine(op, touched, idle)
        if not forms.is_uniform(form := self._plan.reductions[node]):
            idle += self._idle_squares(form).astype(idle.dtype)

        # It reads the table or its state, so idle rows differ on a step that is not ordinary.
        def visit(start: Array, size: int, total: Array) -> Array:
            ids = start + jnp.arange(size, dtype=jnp.int32)
            rows = read_chunk(self._layout, self._ledger, self._leaves, start, size)
            return added(
                total, self._idle(ids, rows), ids, self._is_idle(ids) & is_new(start, size)
            )

        is_ordinary = self._guards_hold(self._plan.dynamics.guards_before[node])
        total = over_chunks(self._count, visit, touched, only_if=~is_ordinary)
        return jnp.where(is_ordinary, combine(op, touched, idle), total)

    def finish(self) -> tuple[list[Array], Ledger]:
        """The shard's leaves and ledger after the step."""
        layout, old, dynamics = self._layout, self._ledger, self._plan.dynamics
        if layout.is_swept:
            return self._sweep(), old._replace(passes=old.passes + 1)
        is_ordinary = self._guards_hold(None)
        for value in self._probe.after_step():
            is_ordinary &= jnp.all(value == 0)
        record, gram, pending, fits = old.history, None, None, jnp.array(True)
        if record is not None:
            window, holds = history.advance(layout, dynamics, record, self._shared)
            is_ordinary &= holds
        if old.gram is not None:
            changes = {
                key: scalars.evaluate(x, self._shared) for key, x in dynamics.changes.items()
            }
            gram, holds = old.gram.advanced(
                layout, changes, self._products(False), self._products(True)
            )
            is_ordinary &= holds

        def store_piece(start: Array, size: int, carry: Any) -> Any:
            (leaves, stamps, is_healthy, is_listed), (ids, piece) = carry, self._piece(start, size)
            rows = piece.after_step()
            leaves = self._written(leaves, ids, rows)
            if stamps is not None:
                stamps = put_rows(stamps, ids, jnp.where(is_ordinary, window.part.clock, 0))
            if is_listed is not None:
                is_listed = paste(is_listed, is_pending(layout, rows) & (ids < self._count), start)
            is_healthy &= jnp.all(healthy_rows(layout, rows) | (ids >= self._count))
            return leaves, stamps, is_healthy, is_listed

        is_listed = None if old.pending is None else jnp.zeros(len(self._ids), bool)
        leaves, stamps, is_healthy, is_listed = self._over_touched(
            store_piece, (self._leaves, old.stamps, jnp.array(True), is_listed)
        )
        if old.pending is not None:
            room = len(old.pending)
            places = jnp.where(is_listed, jnp.cumsum(is_listed, dtype=jnp.int32) - 1, room)
            pending = put_rows(jnp.full_like(old.pending, self._count), places, self._ids)
            fits = jnp.sum(is_listed) <= room
        stored = _Stored(leaves, stamps, Gram.empty(layout, self._tables), is_healthy)
        stored, is_kept = over_chunks(
            self._count, self._step_idle_rows, (stored, jnp.array(True)), only_if=~is_ordinary
        )
        if record is not None:
            record = history.commit(record, window, is_kept)
        gram = jax.tree.map(partial(jnp.where, is_kept), gram, stored.gram)
        is_healthy, passes = stored.is_healthy & fits, old.passes + ~is_kept
        return stored.leaves, Ledger(stored.stamps, record, gram, pending, is_healthy, passes)

    def _sweep(self) -> list[Array]:
        every = jnp.arange(self._count, dtype=jnp.int32)
        touched = self._piece(jnp.int32(0), len(self._ids))[1].after_step()
        return self._written(self._idle(every, self._leaves).after_step(), self._ids, touched)

    def _written(self, leaves: Sequence[Array], ids: Array, rows: Sequence[Array]) -> list[Array]:
        rowwise = self._plan.rowwise
        return [
            leaf if old is new else put_rows(leaf, ids, part)
            for leaf, part, old, new in zip(
                leaves, rows, rowwise.before, rowwise.after, strict=True
            )
        ]

    def _step_idle_rows(self, start: Array, size: int, carry: Any) -> Any:
        """Bring a chunk up to date, and run the optimizer on it with a zero gradient."""
        (leaves, stamps, gram, is_healthy), _ = carry
        layout, ids = self._layout, start + jnp.arange(size, dtype=jnp.int32)
        is_due = self._is_idle(ids) & is_new(start, size)

        def step() -> tuple[list[Array], Array]:
            rows = read_chunk(layout, self._ledger._replace(stamps=stamps), leaves, start, size)
            pairs = zip(self._idle(ids, rows).after_step(), leaves, strict=True)
            return [jnp.where(per_row(is_due, x), x, cut(y, start, size)) for x, y in pairs], start

        rows, place = fenced(step, start)
        leaves = [paste(leaf, new, place) for leaf, new in zip(leaves, rows, strict=True)]
        if stamps is not None:
            stamps = paste(stamps, jnp.zeros(size, stamps.dtype), place)
        is_healthy &= jnp.all(healthy_rows(layout, rows) & ~(is_due & is_pending(layout, rows)))
        gram = gram and gram.with_chunk(layout, self._tables, rows, start)
        return _Stored(leaves, stamps, gram, is_healthy), jnp.array(False)

    def _products(self, is_after: bool) -> Array:
        """The inner products of the squared leaves over the touched rows of each table."""
        values = self._plan.rowwise.after if is_after else self._plan.rowwise.before

        def add_piece(start: Array, size: int, total: Array) -> Array:
            ids, piece = self._piece(start, size)
            rows: Any = {leaf: piece[values[leaf]] for leaf in self._layout.squared}
            return total + inner_products(
                self._layout, self._tables, rows, ids, is_new(start, size)
            )

        assert self._ledger.gram is not None
        return self._over_touched(add_piece, jnp.zeros_like(self._ledger.gram.products.high))

    def _idle_squares(self, form: forms.Form) -> Array:
        assert self._ledger.gram is not None
        products, place = (
            self._ledger.gram.without(self._products(False)),
            self._layout.squared.index,
        )
        terms = [
            scalars.evaluate(x, self._shared) * products[:, place(term.leaf), place(term.second)]
            for term, x in form.items()
            if term != forms.CONSTANT
        ]
        return sum(terms[1:], terms[0])  # type: ignore[no-any-return]

    def _idle(self, ids: Array, rows: Sequence[Array]) -> SomeRows:
        return self._on_rows(Touched(ids, list(rows), zero_gradients(self._plan, len(ids))))

    def _piece(self, start: Array, size: int) -> tuple[Array, SomeRows]:
        piece = jax.tree.map(lambda x: cut(x, start, size), self._touched)
        return piece.ids, self._on_rows(piece)

    def _on_rows(self, some: Touched) -> SomeRows:
        rowwise = self._plan.rowwise
        known = zip((*rowwise.before, *rowwise.grads), (*some.rows, *some.grads), strict=True)
        return SomeRows(rowwise, self._shared, self._outside, some.ids, known)

    def _is_idle(self, ids: Array) -> Array:
        """For a run of consecutive ids. The touched among them are a run of `self._ids`."""
        size = min(len(ids), len(self._ids))
        near = cut(self._ids, jnp.sum(self._ids < ids[0], dtype=jnp.int32), size)
        return put_rows(
            jnp.ones(len(ids), bool), jnp.where(near < ids[0], len(ids), near - ids[0]), False
        )

    def _guards_hold(self, count: int | None) -> Array:
        holds = self._ledger.is_healthy
        for scalar, assumed in self._plan.dynamics.guards[:count]:
            holds &= scalars.evaluate(scalar, self._shared) == assumed
        return holds


def zero_gradients(plan: TablePlan, count: int) -> list[Array]:
    rank = plan.rowwise.rank
    return [jnp.zeros((count, *shape_of(x)[rank:]), dtype_of(x)) for x in plan.rowwise.grads]
