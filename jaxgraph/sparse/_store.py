"""Sparse tables as whole arrays. Each shard is a table of its own, with its own ledger."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgraph._jax.fence import is_on_cpu
from jaxgraph._row_sparse import distinct, per_row, put_rows, split_like

from ._mesh import Route, Shards, find_route
from ._optimizer import (
    HistoryLayout,
    Ledger,
    Shard,
    Tables,
    Touched,
    new_ledger,
)

# A shard must have room for all ids, and expects only its part of them. It works through them in
# pieces, this many for that part, and stops at the last id.
_PIECES = 4
# So many ids are compared with each other in one kernel, where a sort takes several. The second
# is for a CPU.
_MOST_COMPARED = 8192, 128


@dataclass(frozen=True)
class Group:
    """Tables that a step treats alike. They are stored end to end, and so compile once."""

    members: tuple[tuple[int, ...], ...]
    """For each table, where its leaves lie among the arrays of the state."""
    leads: tuple[tuple[int, ...], ...]
    """For each table, the sizes of the axes that number its rows."""
    layout: HistoryLayout
    room: int
    """How many rows of a shard can be listed as pending."""

    @property
    def positions(self) -> list[int]:
        return [position for member in self.members for position in member]


class Opened(NamedTuple):
    """Each device's route and up-to-date rows for one batch."""

    route: Route
    rows: list[Array]


@dataclass(frozen=True)
class Store:
    group: Group
    shards: Shards
    ledger: Ledger
    arrays: list[Array]
    """The leaves of all the tables, as the layout packs them."""

    @classmethod
    def new(cls, group: Group, shards: Shards, arrays: Sequence[Any]) -> "Store":
        """From the arrays of the plain loop's state."""
        tables = _tables(group, shards)

        def local(members: list[list[Array]]) -> tuple[Ledger, list[Array]]:
            stored = group.layout.packing.joined(members)
            return new_ledger(group.layout, stored, tables, group.room).stacked(), stored

        members = [
            [jax.lax.collapse(arrays[position], 0, len(lead)) for position in member]
            for member, lead in zip(group.members, group.leads, strict=True)
        ]
        return cls(group, shards, *shards.on_each(local, shards.by_row, shards.by_row)(members))

    def whole(self, wanted: Collection[int]) -> dict[int, Array]:
        """New arrays, up to date, for those of these positions in the state that it holds."""
        group, tables = self.group, _tables(self.group, self.shards)
        places = {
            position: (table, leaf)
            for table, member in enumerate(group.members)
            for leaf, position in enumerate(member)
            if position in wanted
        }
        leaves = sorted({leaf for _, leaf in places.values()})

        def local(shard: Shard) -> dict[int, Array]:
            found = shard.whole(leaves)
            return {
                position: found[leaves.index(leaf)][tables.starts[table] :][: tables.sizes[table]]
                for position, (table, leaf) in places.items()
            }

        return {
            position: x.reshape(*group.leads[places[position][0]], *x.shape[1:])
            for position, x in self.on_each(local, self.shards.by_row).items()
        }

    def no_rows(self, leaf: int) -> Array:
        packing = self.group.layout.packing
        return jnp.zeros((0, *packing.shapes[leaf]), packing.dtypes[leaf])

    def placed(self, table: int, ids: Array) -> Array:
        """Where in the store these rows of one of its tables lie."""
        tables = _tables(self.group, self.shards)
        gap = sum(tables.sizes) - tables.sizes[table]
        if gap and self.shards.count > 1:
            ids = ids + ids // tables.sizes[table] * gap
        return ids + tables.starts[table] if tables.starts[table] else ids

    def open(
        self, ids: Sequence[Array], wanted: Collection[int], touched: Touched | None = None
    ) -> tuple[Opened, list[dict[int, Array]]]:
        """Read the rows in several lists of ids, and give the `wanted` leaves for each list.

        The gradients in `touched` count as further leaves.
        """
        shards, total = self.shards, len(self.arrays[0])

        def local(shard: Shard, ids: list[Array], touched: Touched | None) -> Any:
            asked = jnp.concatenate(ids)
            is_few = len(asked) <= _MOST_COMPARED[shard.on_cpu] and shard.pieces_for(asked) == 1
            route = find_route(shards, asked, total, compares=is_few)
            rows, owned = shard.read(route.owned)
            route = route._replace(owned=owned)
            every = [*rows, *(_gradients_at(touched, owned) if touched else ())]
            found = {leaf: split_like(route.deliver(shards, every[leaf]), ids) for leaf in wanted}
            return Opened(route, rows), found

        # Each list is divided by itself, as the batch that it comes from is.
        lists = [shards.padded(x, total) for x in ids] or [
            jnp.full(shards.devices, total, jnp.int32)
        ]
        opened, found = self.on_each(local, shards.by_device, by_device=[lists, touched])
        return opened, [{n: found[n][at][: len(x)] for n in wanted} for at, x in enumerate(ids)]

    def touched(self, opened: Opened, grads: Sequence[Sequence[Array]]) -> Touched:
        """The opened rows and the pending ones. Each gradient has a row for each id read."""
        shards = self.shards

        def local(shard: Shard, opened: Opened, grads: list[list[Array]]) -> Touched:
            route = opened.route
            sums = [route.collect(shards, jnp.concatenate(parts)) for parts in grads]
            if shard.ledger.pending is None:
                return Touched(route.owned, opened.rows, sums)
            listed = jnp.concatenate([route.owned, shard.ledger.pending])
            ids, slots = distinct(listed, shard.row_count)
            slots = jnp.where(listed < shard.row_count, slots, len(ids))[: len(route.owned)]
            sums = [put_rows(jnp.zeros((len(ids), *x.shape[1:]), x.dtype), slots, x) for x in sums]
            rows, ids = shard.read(ids)
            return Touched(ids, rows, sums)

        grads = [[shards.padded(x, 0) for x in parts] for parts in grads]
        return self.on_each(local, shards.by_device, by_device=[opened, grads])  # type: ignore[no-any-return]

    def on_each(
        self,
        local: Callable[..., Any],
        outputs: Any,
        by_row: Sequence[Any] = (),
        by_device: Sequence[Any] = (),
    ) -> Any:
        """Call `local(shard, *by_row, *by_device)` on each device's parts of those."""
        group, shards = self.group, self.shards
        on_cpu, pieces = is_on_cpu(self.arrays[0]), _PIECES * shards.count
        if shards.count == 1 and not group.layout.resting:
            pieces = 1
        shard = partial(Shard, group.layout, _tables(group, shards), pieces=pieces, on_cpu=on_cpu)

        def run(by_row: Sequence[Any], by_device: Sequence[Any]) -> Any:
            return local(shard(by_row[0].unstacked(), by_row[1]), *by_row[2:], *by_device)

        run = shards.on_each(run, (shards.by_row, shards.by_device), outputs)
        return run([self.ledger, self.arrays, *by_row], by_device)


def leaves_by_position(stores: Sequence[Store]) -> Mapping[int, tuple[Store, int, int]]:
    """For each array that they hold: its store, its table there, and which leaf it is."""
    return {
        position: (store, table, leaf)
        for store in stores
        for table, member in enumerate(store.group.members)
        for leaf, position in enumerate(member)
    }


def _tables(group: Group, shards: Shards) -> Tables:
    return Tables(tuple(math.prod(lead) // shards.count for lead in group.leads))


def _gradients_at(touched: Touched, ids: Array) -> list[Array]:
    order = jnp.argsort(touched.ids)
    slots = order.at[jnp.searchsorted(touched.ids[order], ids)].get(mode="clip")
    is_touched = touched.ids.at[slots].get(mode="clip") == ids
    found = (x.at[slots].get(mode="clip") for x in touched.grads)
    return [jnp.where(per_row(is_touched, x), x, 0) for x in found]
