"""Carrying rows from the devices that own them to those that look them up, and gradients back.

All of this runs on each device, inside `Shards.on_each`. A device asks for the rows of its part
of the batch. They travel in rounds of one all-to-all, with messages wide enough for ids that are
spread evenly. Ids that crowd on one shard take more rounds, so none is ever dropped.
"""

import math
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgraph._row_sparse import distinct, per_row, sum_rows

from .shards import Shards

# A message has room for the mean number of ids, and this many standard deviations.
_DEVIATIONS = 4


class Direct(NamedTuple):
    """The route on a single device."""

    owned: Array
    """The distinct rows asked of this shard, rising from its first, and then empty slots."""
    slots: Array

    def deliver(self, _: Shards, rows: Array) -> Array:
        """The row for each id that this device asked for, given the rows of `owned`."""
        return rows.at[self.slots].get(mode="clip")

    def collect(self, _: Shards, grads: Array) -> Array:
        """For each row of `owned`, the sum of the gradients from all devices."""
        return sum_rows(grads, self.slots, len(self.owned))


class Exchange(NamedTuple):
    """The route between several devices, with the fields and methods of `Direct`."""

    owned: Array
    slots: Array
    """For each device, the slot in `owned` of each of its distinct ids."""
    starts: Array
    """For each device, where this shard's rows begin among its distinct ids."""
    owners: Array
    """The shard of each id that this device asked for."""
    turns: Array
    """The place of each of those in the queue for its shard."""
    longest: Array
    """The longest queue on any device."""

    def deliver(self, shards: Shards, rows: Array) -> Array:
        first = _index(shards.copy_axes) * shards.count
        width = self._width(shards)

        def one_round(number: Array, found: Array) -> Array:
            slots = lax.dynamic_slice_in_dim(self._slots_in(number, width), first, shards.count)
            received = _swap(shards, rows.at[slots].get(mode="clip"))
            arrived = received.at[self.owners, self.turns % width].get(mode="clip")
            return jnp.where(per_row(self.turns // width == number, found), arrived, found)

        nothing = jnp.zeros((len(self.turns), *rows.shape[1:]), rows.dtype)
        return lax.fori_loop(jnp.int32(0), self._rounds(width), one_round, nothing)

    def collect(self, shards: Shards, grads: Array) -> Array:
        width, row_shape = self._width(shards), grads.shape[1:]
        size = shards.count * width

        def add(total: Array, part: tuple[Array, Array]) -> tuple[Array, None]:
            return total.at[part[0]].add(part[1], mode="drop"), None

        def one_round(number: Array, total: Array) -> Array:
            is_due = self.turns // width == number
            places = jnp.where(is_due, self.owners * width + self.turns % width, size)
            message = sum_rows(grads, places, size).reshape(shards.count, width, *row_shape)
            received, slots = _swap(shards, message), self._slots_in(number, width)
            if shards.count == shards.devices:
                return add(total, (slots, received))[0]
            received = lax.all_gather(received, shards.copy_axes, tiled=True)
            # One sender at a time, so that the copies of a shard round alike on any hardware.
            return lax.scan(add, total, (slots, received))[0]

        nothing = jnp.zeros((len(self.owned), *row_shape), grads.dtype)
        return lax.fori_loop(jnp.int32(0), self._rounds(width), one_round, nothing)

    def _width(self, shards: Shards) -> int:
        mean = len(self.turns) / shards.count
        spread = math.sqrt(mean * (1 - 1 / shards.count))
        return min(len(self.turns), math.ceil(mean + _DEVIATIONS * spread))

    def _rounds(self, width: int) -> Array:
        return -(-self.longest[0] // width)

    def _slots_in(self, number: Array, width: int) -> Array:
        """For each device, the slots that a round serves. Past its queue, they get zeros."""
        places = self.starts[:, None] + number * width + jnp.arange(width, dtype=jnp.int32)[None]
        return jnp.take_along_axis(self.slots, places, 1, mode="fill", fill_value=len(self.owned))


Route: TypeAlias = Direct | Exchange


def find_route(shards: Shards, ids: Array, rows: int, compares: bool) -> Route:
    """The route for this device's `ids` in a table of `rows` rows. The id `rows` asks for none.

    If it `compares` all pairs of ids, a route on one device has its slots in no order.
    """
    if shards.devices == 1 and compares:
        places = jnp.arange(len(ids), dtype=jnp.int32)
        first = jnp.where(ids[:, None] == ids[None], places[None], len(ids)).min(1)
        return Direct(jnp.where(first == places, ids, rows), first)
    if shards.devices == 1:
        return Direct(*distinct(ids, rows))
    share = rows // shards.count
    asked, places = distinct(ids, rows)
    edges = jnp.arange(shards.count + 1, dtype=jnp.int32) * share
    bounds = jnp.searchsorted(asked, edges).astype(jnp.int32)
    message = jnp.concatenate([asked, jnp.diff(bounds).max(keepdims=True)])
    messages = lax.all_gather(message, (*shards.copy_axes, *shards.axes))

    local = messages[:, :-1] - _index(shards.axes) * share
    owned, slots = distinct(jnp.where((local >= 0) & (local < share), local, share).ravel(), share)
    starts = jax.vmap(jnp.searchsorted, (0, None))(local, 0).astype(jnp.int32)
    owners, longest = ids // share, messages[:, -1].max(keepdims=True)
    return Exchange(
        owned, slots.reshape(local.shape), starts, owners, places - bounds[owners], longest
    )


def _index(axes: tuple[str, ...]) -> Array:
    return lax.axis_index(axes) if axes else jnp.int32(0)


def _swap(shards: Shards, parts: Array) -> Array:
    """Send part i to shard i, and return the part that each shard sent here."""
    return lax.all_to_all(parts, shards.axes, 0, 0, tiled=True) if shards.count > 1 else parts
