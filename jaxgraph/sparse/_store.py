"""A sparse table as whole arrays. Each shard is a table of its own, with its own ledger."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgraph._core import Node
from jaxgraph._jax.interpreter import Values
from jaxgraph._row_sparse import split_like

from ._loss import Reads
from ._mesh import Route, Shards, find_route
from ._optimizer import (
    HistoryLayout,
    Ledger,
    TablePlan,
    TableStep,
    Touched,
    all_rows,
    combine_shards,
    new_ledger,
    read_touched,
)

# A shard must have room for all ids, and expects only its part of them. It works through them in
# pieces, this many for that part, and stops at the last id.
_PIECES = 4


class Opened(NamedTuple):
    """Each device's route and up-to-date rows for one batch."""

    route: Route
    rows: list[Array]


@dataclass(frozen=True)
class Store:
    layout: HistoryLayout
    shards: Shards
    ledger: Ledger
    leaves: list[Array]

    @classmethod
    def new(cls, layout: HistoryLayout, shards: Shards, leaves: list[Array]) -> "Store":
        def local(leaves: list[Array]) -> Ledger:
            return new_ledger(layout, leaves).stacked()

        ledger = shards.on_each(local, shards.by_row, shards.by_row)(leaves)
        return cls(layout, shards, ledger, leaves)

    @property
    def pieces(self) -> int:
        return 1 if self.shards.count == 1 else _PIECES * self.shards.count

    def whole(self, wanted: Sequence[int]) -> list[Array]:
        """New arrays that hold these leaves up to date, sharded as they are here."""
        return self._on_each(partial(all_rows, self.layout, wanted=wanted), self.shards.by_row)

    def open(self, ids: Sequence[Array]) -> tuple[Opened, list[Array]]:
        """Read the rows in several lists of ids. Also gives the table's rows for each list."""
        shards, total = self.shards, len(self.leaves[0])

        def local(ledger: Ledger, leaves: list[Array], ids: list[Array]) -> Any:
            route = find_route(shards, jnp.concatenate(ids), total)
            rows, owned = read_touched(self.layout, ledger, leaves, route.owned, self.pieces)
            route = route._replace(owned=owned)
            return Opened(route, rows), split_like(route.deliver(shards, rows[0]), ids)

        # Each list is divided by itself, as the batch that it comes from is.
        lists = [shards.padded(x, total) for x in ids if x.size]
        lists = lists or [jnp.full(shards.devices, total, jnp.int32)]
        opened, found = self._on_each(local, shards.by_device, by_device=[lists])
        supply = iter(found)
        return opened, [(next(supply) if x.size else found[0])[: x.size] for x in ids]

    def look_up(self, ids: Array) -> Array:
        return self.open([ids])[1][0]

    def touched(self, opened: Opened, reads: Sequence[Reads], grads: Sequence[Array]) -> Touched:
        """The opened rows with their gradients, given a gradient for each id that was read."""
        shards, dtype = self.shards, self.leaves[0].dtype

        def local(route: Route, counts: list[Array], grads: list[Array]) -> Array:
            total = route.collect(shards, jnp.concatenate(grads), jnp.concatenate(counts))
            return total.astype(dtype)

        is_used = [x.ids.size > 0 for x in reads]
        if not any(is_used):
            return Touched(opened.route.owned, opened.rows, jnp.zeros_like(opened.rows[0]))
        counts = [shards.padded(x.has_gradient, False) for x in itertools.compress(reads, is_used)]
        grads = [shards.padded(x, 0) for x in itertools.compress(grads, is_used)]
        collect = shards.on_each(local, shards.by_device, shards.by_device)
        return Touched(opened.route.owned, opened.rows, collect(opened.route, counts, grads))

    def all_touched(self, grad: Array) -> Touched:
        """Every row, with a gradient as large as the table."""

        def local(ledger: Ledger, leaves: list[Array], grad: Array) -> Touched:
            ids = jnp.arange(len(grad), dtype=jnp.int32)
            rows, ids = read_touched(self.layout, ledger, leaves, ids, 1)
            return Touched(ids, rows, grad)

        return self._on_each(local, self.shards.by_device, by_row=[grad])

    def _on_each(
        self,
        local: Callable[..., Any],
        outputs: Any,
        by_row: Sequence[Any] = (),
        by_device: Sequence[Any] = (),
    ) -> Any:
        """Call `local(ledger, leaves, *by_row, *by_device)` on each device's parts of those."""

        def run(by_row: Sequence[Any], by_device: Sequence[Any]) -> Any:
            return local(by_row[0].unstacked(), *by_row[1:], *by_device)

        run = self.shards.on_each(run, (self.shards.by_row, self.shards.by_device), outputs)
        return run([self.ledger, self.leaves, *by_row], by_device)


@dataclass(frozen=True)
class StoreStep:
    """One optimizer step on every shard of a table."""

    plan: TablePlan
    store: Store
    touched: Touched
    shared: Values

    def reduce(self, node: Node) -> Array:
        """A reduction over the rows of all shards."""
        parts = self._on_each(lambda step: step.reduce(node)[None])
        return combine_shards(node, self.store.shards.everywhere(parts))

    def finish(self) -> tuple[list[Array], Ledger]:
        """The table's leaves and ledger after the step."""

        def local(step: TableStep) -> tuple[list[Array], Ledger]:
            leaves, ledger = step.finish()
            return leaves, ledger.stacked()

        return self._on_each(local)

    def _on_each(self, act: Callable[[TableStep], Any]) -> Any:
        outside, store = self.plan.rowwise.outside, self.store

        def local(ledger: Ledger, leaves: list[Array], parts: list[Array], touched: Touched) -> Any:
            by_row = dict(zip(outside, parts, strict=True))
            return act(
                TableStep(self.plan, ledger, leaves, touched, store.pieces, self.shared, by_row)
            )

        parts = self.shared.arrays(outside)
        return store._on_each(local, store.shards.by_row, [parts], [self.touched])
