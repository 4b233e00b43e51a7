"""One optimizer step for a shard: the touched rows always, and all rows when that is needed."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from jaxgraph._core import Node
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.types import dtype_of, shape_of
from jaxgraph._row_sparse import per_row, put_rows

from . import forms, history, scalars
from .catch_up import Ledger, Shard, is_healthy, is_pending, packed
from .chunks import cut, is_new, over_chunks, over_pieces, paste, read_once
from .gram import Gram, inner_products
from .plan import TablePlan
from .rowwise import SomeRows
from .tables import combine, identity, reduce


class Touched(NamedTuple):
    ids: Array
    """Distinct. If they are taken in several pieces, the empty slots come last."""
    rows: list[Array]
    """The leaves at those ids, up to date."""
    grads: list[Array]


class _SoFar(NamedTuple):
    arrays: list[Array]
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
        zeros, nothing = shard.zeros(1), jnp.full(1, shard.row_count, jnp.int32)
        touched = touched or Touched(nothing, zeros, zero_gradients(plan, 1))
        self._plan, self._shared, self._outside, self._touched = plan, shared, outside, touched
        self._shard, self._layout, self._tables, self._ledger = shard, *shard[:3]
        self._ids, self._count = touched.ids, shard.row_count
        self._over_touched = partial(
            over_pieces, self._ids, self._count, shard.pieces_for(self._ids)
        )
        self._over_all = partial(over_chunks, self._count, on_cpu=shard.on_cpu)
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
        others = per_row(jnp.array(tables.sizes, jnp.int32) - taken, nothing)
        idle = one * others.astype(one.dtype) if op == "reduce_sum" else one
        idle = jnp.where(others > 0, idle, nothing)
        if not rowwise.leaves_behind([operand]):
            return combine(op, touched, idle)
        if not forms.is_uniform(form := self._plan.reductions[node]):
            idle += self._idle_squares(form).astype(idle.dtype)

        # It reads the table or its state, so idle rows differ on a step that is not ordinary.
        def visit(start: Array, size: int, total: Array) -> Array:
            ids = start + jnp.arange(size, dtype=jnp.int32)
            rows = self._shard.chunk(start, size)
            return added(
                total, self._idle(ids, rows), ids, self._is_idle(ids) & is_new(start, size)
            )

        is_ordinary = self._guards_hold(self._plan.dynamics.guards_before[node])
        total = self._over_all(visit, touched, ~is_ordinary)
        return jnp.where(is_ordinary, combine(op, touched, idle), total)

    def finish(self) -> tuple[list[Array], Ledger]:
        """The shard's arrays and ledger after the step."""
        layout, old, dynamics = self._layout, self._ledger, self._plan.dynamics
        if layout.is_swept:
            return self._sweep(), old._replace(passes=old.passes + 1)
        is_ordinary = self._guards_hold(None)
        for value in self._probe.after_step():
            is_ordinary &= jnp.all(value == 0)
        record, gram, pending, fits = old.history, None, None, jnp.array(True)
        if record is not None:
            window, holds = history.advance(
                layout, dynamics, record, self._shared, self._shard.on_cpu
            )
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
            (arrays, healthy, is_listed), (ids, piece) = carry, self._piece(start, size)
            rows = piece.after_step()
            clock = 0 if record is None else jnp.where(is_ordinary, window.part.clock, 0)
            if is_listed is not None:
                is_listed = paste(is_listed, is_pending(layout, rows) & (ids < self._count), start)
            arrays = self._written(arrays, ids, packed(layout, rows, clock))
            return arrays, healthy & is_healthy(layout, rows), is_listed

        is_listed = None if old.pending is None else jnp.zeros(len(self._ids), bool)
        arrays, healthy, is_listed = self._over_touched(
            store_piece, (self._shard.arrays, jnp.array(True), is_listed)
        )
        if old.pending is not None and is_listed is not None:
            room = len(old.pending)
            places = jnp.where(is_listed, jnp.cumsum(is_listed, dtype=jnp.int32) - 1, room)
            pending = put_rows(jnp.full_like(old.pending, self._count), places, self._ids)
            fits = jnp.sum(is_listed) <= room
        stored = _SoFar(arrays, Gram.empty(layout, self._tables), healthy)
        stored, is_kept = self._over_all(
            self._step_idle_rows, (stored, jnp.array(True)), ~is_ordinary
        )
        if record is not None:
            record = history.commit(record, window, is_kept)
        gram = jax.tree.map(partial(jnp.where, is_kept), gram, stored.gram)
        ledger = Ledger(record, gram, pending, stored.is_healthy & fits, old.passes + ~is_kept)
        return stored.arrays, ledger

    def _sweep(self) -> list[Array]:
        every = self._idle(jnp.arange(self._count, dtype=jnp.int32), self._shard.arrays)
        touched = self._on_rows(self._touched).after_step()
        return self._written(every.after_step(), self._ids, touched)

    def _written(self, arrays: Sequence[Array], ids: Array, rows: Sequence[Array]) -> list[Array]:
        rowwise = self._plan.rowwise
        frozen = {n for n, var in enumerate(rowwise.before) if rowwise.after[n] is var}
        return [
            array if frozen.issuperset(leaves) else put_rows(array, ids, part)
            for array, part, leaves in zip(arrays, rows, self._layout.packing.bins, strict=True)
        ]

    def _step_idle_rows(self, start: Array, size: int, carry: Any) -> Any:
        """Bring a chunk up to date, and run the optimizer on it with a zero gradient."""
        (arrays, gram, healthy), _ = carry
        layout, ids = self._layout, start + jnp.arange(size, dtype=jnp.int32)
        is_due = self._is_idle(ids) & is_new(start, size)

        def step() -> tuple[list[Array], Array]:
            rows = self._idle(ids, self._shard._replace(arrays=arrays).chunk(start, size))
            pairs = zip(packed(layout, rows.after_step(), 0), arrays, strict=True)
            return [jnp.where(per_row(is_due, x), x, cut(y, start, size)) for x, y in pairs], start

        stored, place = read_once(step, start, self._shard.on_cpu)
        arrays = [paste(x, new, place) for x, new in zip(arrays, stored, strict=True)]
        rows = layout.packing.unpack(stored)
        healthy &= is_healthy(layout, rows) & ~jnp.any(is_due & is_pending(layout, rows))
        gram = gram and gram.with_chunk(layout, self._tables, rows, start)
        return _SoFar(arrays, gram, healthy), jnp.array(False)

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
        """For a run of consecutive ids."""
        places = jnp.where(self._ids < ids[0], len(ids), self._ids - ids[0])
        return put_rows(jnp.ones(len(ids), bool), places, False)

    def _guards_hold(self, count: int | None) -> Array:
        holds = self._ledger.is_healthy
        for scalar, assumed in self._plan.dynamics.guards[:count]:
            holds &= scalars.evaluate(scalar, self._shared) == assumed
        return holds


def zero_gradients(plan: TablePlan, count: int) -> list[Array]:
    rank = plan.rowwise.rank
    return [jnp.zeros((count, *shape_of(x)[rank:]), dtype_of(x)) for x in plan.rowwise.grads]
