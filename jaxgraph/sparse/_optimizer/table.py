"""One optimizer step for a table: the touched rows always, and all rows when that is needed."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Var

from jaxgraph._core import Node
from jaxgraph._jax.fence import fenced
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.meshes import replay_here
from jaxgraph._row_sparse import per_row, put_rows

from . import history, scalars
from .catch_up import Ledger, healthy_rows, read_chunk
from .chunks import cut, is_new, over_chunks, over_pieces, paste
from .dynamics import Dynamics
from .layout import plan_layout
from .rowwise import RowWise, SomeRows
from .traced import TracedUpdate

_COMBINE: dict[str, Callable[[Array, Array], Array]] = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}


class TablePlan:
    """The proof that a table can be updated sparsely. Raises `Unproved` if there is none."""

    def __init__(self, update: TracedUpdate, table: int, shards: int) -> None:
        self.rowwise = RowWise(update, table)
        self.dynamics = Dynamics(self.rowwise)
        self.layout = plan_layout(self.rowwise, self.dynamics, shards)


class Touched(NamedTuple):
    ids: Array
    """Distinct and rising, with empty slots last."""
    rows: list[Array]
    """The leaves at those ids, up to date."""
    grad: Array


class TableStep:
    """A step for one shard of a table, which takes the touched rows in so many `pieces`."""

    def __init__(
        self,
        plan: TablePlan,
        ledger: Ledger,
        leaves: Sequence[Array],
        touched: Touched,
        pieces: int,
        shared: Values,
        outside: Mapping[Var, Array],
    ) -> None:
        self.plan, self._ledger, self._leaves = plan, ledger, list(leaves)
        self._touched, self._ids, self._count = touched, touched.ids, len(leaves[0])
        self._shared, self._on_rows = shared, partial(SomeRows, plan.rowwise, shared, outside)
        self._over_touched = partial(over_pieces, self._ids, self._count, pieces)
        # A row of zeros shows what this step's scalars do to all idle rows: 0 / NaN is not 0.
        zeros = [jnp.zeros((1, *x.shape[1:]), x.dtype) for x in leaves]
        self._probe = self._idle(jnp.zeros(1, jnp.int32), zeros)

    def reduce(self, node: Node) -> Array:
        """A reduction over the shard's rows. Every idle row contributes what the probe does."""
        (operand,), combine = node.inputs, _COMBINE[node.op]

        def add_piece(start: Array, size: int, total: Array) -> Array:
            ids, rows = self._piece(start, size)
            counts = (ids < self._count) & is_new(start, size)
            return combine(total, _reduce(node, rows[operand], counts))

        nothing = _reduce(node, self._probe[operand], jnp.zeros(1, bool))
        touched = self._over_touched(add_piece, nothing)
        idle_count = self._count - jnp.sum(self._ids < self._count)
        idle = _reduce(node, self._probe[operand], (idle_count > 0)[None])
        if node.op == "reduce_sum":
            idle *= idle_count.astype(idle.dtype)
        if not self.plan.rowwise.leaves_behind([operand]):
            return combine(touched, idle)

        # It reads the table or its state, so idle rows differ on a step that is not ordinary.
        def visit(start: Array, size: int, total: Array) -> Array:
            ids = start + jnp.arange(size, dtype=jnp.int32)
            rows = read_chunk(self.plan.layout, self._ledger, self._leaves, start, size)
            counts = self._is_idle(ids) & is_new(start, size)
            return combine(total, _reduce(node, self._idle(ids, rows)[operand], counts))

        is_ordinary = self._guards_hold(self.plan.dynamics.guards_before[node])
        total = over_chunks(self._count, visit, touched, only_if=~is_ordinary)
        return jnp.where(is_ordinary, combine(touched, idle), total)

    def finish(self) -> tuple[list[Array], Ledger]:
        """The table's leaves and ledger after the step."""
        layout, old = self.plan.layout, self._ledger
        is_ordinary = self._guards_hold(None)
        for value in self._probe.after_step():
            is_ordinary &= jnp.all(value == 0)
        if old.history is not None:
            window, holds = history.advance(layout, self.plan.dynamics, old.history, self._shared)
            is_ordinary &= holds

        def store_piece(start: Array, size: int, carry: Any) -> Any:
            (leaves, stamps, is_healthy), (ids, piece) = carry, self._piece(start, size)
            rows = piece.after_step()
            leaves = [put_rows(x, ids, new) for x, new in zip(leaves, rows, strict=True)]
            if record is not None:
                stamps = put_rows(stamps, ids, jnp.where(is_ordinary, record.clock + 1, 0))
            is_healthy &= jnp.all(healthy_rows(layout, rows) | (ids >= self._count))
            return leaves, stamps, is_healthy

        record = old.history
        stored = self._over_touched(store_piece, (self._leaves, old.stamps, jnp.array(True)))
        leaves, stamps, is_healthy, is_kept = over_chunks(
            self._count, self._step_idle_rows, (*stored, jnp.array(True)), only_if=~is_ordinary
        )
        if record is not None:
            record = history.commit(record, window, is_kept)
        return leaves, Ledger(stamps, record, is_healthy, old.passes + ~is_kept)

    def _step_idle_rows(self, start: Array, size: int, carry: Any) -> Any:
        """Bring a chunk up to date, and run the optimizer on it with a zero gradient."""
        leaves, stamps, is_healthy, _ = carry
        layout, ids = self.plan.layout, start + jnp.arange(size, dtype=jnp.int32)

        def step() -> tuple[list[Array], Array]:
            rows = read_chunk(layout, self._ledger._replace(stamps=stamps), leaves, start, size)
            is_due = self._is_idle(ids) & is_new(start, size)
            pairs = zip(self._idle(ids, rows).after_step(), leaves, strict=True)
            return [jnp.where(per_row(is_due, x), x, cut(y, start, size)) for x, y in pairs], start

        rows, place = fenced(step, start)
        leaves = [paste(leaf, new, place) for leaf, new in zip(leaves, rows, strict=True)]
        if stamps is not None:
            stamps = paste(stamps, jnp.zeros(size, stamps.dtype), place)
        return leaves, stamps, is_healthy & healthy_rows(layout, rows).all(), jnp.array(False)

    def _idle(self, ids: Array, rows: Sequence[Array]) -> SomeRows:
        return self._on_rows(ids, jnp.zeros_like(rows[0]), rows)

    def _piece(self, start: Array, size: int) -> tuple[Array, SomeRows]:
        ids, rows, grad = jax.tree.map(lambda x: cut(x, start, size), self._touched)
        return ids, self._on_rows(ids, grad, rows)

    def _is_idle(self, ids: Array) -> Array:
        return self._ids.at[jnp.searchsorted(self._ids, ids)].get(mode="clip") != ids

    def _guards_hold(self, count: int | None) -> Array:
        holds = self._ledger.is_healthy
        for scalar, assumed in self.plan.dynamics.guards[:count]:
            holds &= scalars.evaluate(scalar, self._shared) == assumed
        return holds


def combine_shards(node: Node, parts: Array) -> Array:
    """The result of a reduction, given those of the shards along the first axis."""
    return lax.reduce(parts, _identity(node.op, parts), _COMBINE[node.op], (0,))


def _reduce(node: Node, rows: Array, counts: Array) -> Array:
    """Apply a reduction to the rows that count."""
    return replay_here(
        node.eqn, [jnp.where(per_row(counts, rows), rows, _identity(node.op, rows))]
    )[0]


def _identity(op: str, like: Array) -> Array:
    if like.dtype == bool:
        return jnp.array(op in ("reduce_and", "reduce_min"))
    is_float = jnp.issubdtype(like.dtype, jnp.inexact)
    limits = None if is_float else jnp.iinfo(like.dtype)
    least, most = (limits.min, limits.max) if limits else (-jnp.inf, jnp.inf)
    value = {"reduce_max": least, "reduce_min": most, "reduce_and": -1}.get(op, 0)
    return jnp.array(value).astype(like.dtype)
