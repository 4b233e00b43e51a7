"""Which rows a gather, a scatter or a slice names, and how its data lines up with them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from jaxgraph._core import Node
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.types import Value, shape_of
from jaxgraph._row_sparse import as_ids, per_row

Mode = lax.GatherScatterMode
TAKES_SUBARRAYS = frozenset({"slice", "dynamic_slice", "split", "unstack"})
PUTS_SUBARRAYS = frozenset({"pad", "dynamic_update_slice", "concatenate", "stack"})
# Writing distinct windows into zeros is the same as adding them.
SCATTERS = ("scatter-add", "scatter")
# Gives equal keys to values that are proved equal.
Identify = Callable[[Value], Hashable]


def writes_rows(op: str) -> bool:
    """Whether it gives its first operand with some parts changed."""
    return op.startswith("scatter") or op == "dynamic_update_slice"


class RowIds(NamedTuple):
    array: Array
    """Flat, and within range."""
    key: Hashable
    """Equal only for equal ids. It lets a gradient go back the way that its rows came."""

    @classmethod
    def every(cls, count: int) -> RowIds:
        return cls(jnp.arange(count, dtype=jnp.int32), count)


class IndexedWindows:
    """The windows that a gather reads from its first operand, or that a scatter adds to it."""

    def __init__(self, node: Node, rank: int) -> None:
        self._node, self._rank, self._shape = node, rank, shape_of(node.inputs[0])
        numbers = node.params["dimension_numbers"]
        self._data = shape_of(node.outputs[0] if node.op == "gather" else node.inputs[2])
        self._window_dims, dropped, self._indexed, batched, batches = map(tuple, numbers)
        self._batching = tuple(zip(batched, batches, strict=True))
        widths = (self._data[axis] for axis in self._window_dims)
        self.sizes = tuple(
            1 if axis in (*dropped, *batched) else next(widths) for axis in range(len(self._shape))
        )
        self._batch = shape_of(node.inputs[1])[:-1]
        self._windows = math.prod(self._batch)
        self.count = self._windows * math.prod(self.sizes[:rank])
        """The rows named, repeats included."""

    @staticmethod
    def handles(node: Node) -> bool:
        return node.op in ("gather", *SCATTERS) and node.params["mode"] != Mode.ONE_HOT

    def ids(self, indices: Any, identify: Identify) -> RowIds:
        starts, _ = self._starts(indices)
        lead, sizes = self._shape[: self._rank], self.sizes[: self._rank]
        first = sum(x * stride for x, stride in zip(starts, _strides(lead), strict=False))
        first = jnp.broadcast_to(jnp.asarray(first, jnp.int32), (self._windows,))
        if (size := math.prod(sizes)) > 1:
            within = _moved(jnp.arange(size, dtype=jnp.int32), sizes, lead, [1] * len(lead))
            first = (first[:, None] + within[None]).ravel()
        key = identify(self._node.inputs[1]), self._indexed, self._batching, lead, sizes
        return RowIds(first, key)

    def gathered(self, rows: Array, indices: Any) -> Array:
        """The gather's result, given the rows at `ids`."""
        if not math.prod(self._data):
            return jnp.zeros(self._data, rows.dtype)
        starts, is_inside = self._starts(indices)
        rows = rows.reshape(self._windows, -1, *rows.shape[1:])
        if (sizes := (rows.shape[1], *self.sizes[self._rank :])) != rows.shape[1:]:
            cut = jax.vmap(lambda x, corner: lax.dynamic_slice(x, list(corner), sizes))
            rows = cut(rows, self._corners(starts))  # type: ignore[no-untyped-call]
        if self._node.params["mode"] == Mode.FILL_OR_DROP:
            fill = jnp.asarray(self._node.params["fill_value"], rows.dtype)
            rows = jnp.where(per_row(is_inside, rows), rows, fill)
        in_order = rows.reshape([self._data[axis] for axis in self._order])
        return in_order.transpose(np.argsort(self._order))

    def scattered(self, updates: Array, indices: Any) -> tuple[Array, Array]:
        """What the scatter adds to each row at `ids`, and whether it does. JAX drops most
        windows that are out of range."""
        row_shape, each = self._shape[self._rank :], math.prod(self.sizes[: self._rank])
        starts, is_inside = self._starts(indices)
        rows = updates.transpose(self._order)
        rows = rows.reshape(self._windows, each, *self.sizes[self._rank :])
        if rows.shape[2:] != row_shape:
            zeros = jnp.zeros((each, *row_shape), rows.dtype)
            paste = jax.vmap(lambda x, corner: lax.dynamic_update_slice(zeros, x, list(corner)))
            rows = paste(rows, self._corners(starts))  # type: ignore[no-untyped-call]
        counts = jnp.repeat(is_inside | (self._node.params["mode"] == Mode.CLIP), each)
        return rows.reshape(self.count, *row_shape), counts

    @property
    def _order(self) -> list[int]:
        """The axes of the data: those that number the windows, and then those within one."""
        return sorted(range(len(self._data)), key=self._window_dims.__contains__)

    def _starts(self, indices: Any) -> tuple[list[Any], Array]:
        """Where each window starts along each axis, moved into range, and whether it was there."""
        indices = as_ids(indices, max(self._shape)).reshape(self._windows, len(self._indexed))
        starts: list[Any] = [0] * len(self._shape)
        is_inside = jnp.ones(self._windows, bool)
        for column, axis in enumerate(self._indexed):
            given = lax.index_in_dim(indices, column, 1, keepdims=False)
            last = np.int32(self._shape[axis] - self.sizes[axis])
            starts[axis] = lax.clamp(np.int32(0), given, last)
            is_inside &= starts[axis] == given
        for axis, dimension in self._batching:
            starts[axis] = lax.broadcasted_iota(jnp.int32, self._batch, dimension).ravel()
        return starts, is_inside

    def _corners(self, starts: Sequence[Any]) -> Array:
        columns = [jnp.asarray(x, jnp.int32) for x in (0, *starts[self._rank :])]
        return jnp.stack([jnp.broadcast_to(x, (self._windows,)) for x in columns], 1)


@dataclass(frozen=True)
class Subarray:
    """The place of one array in a larger one. `stack` and `unstack` have a `new_axis`."""

    part: Value
    whole: tuple[int, ...]
    starts: tuple[int | Value, ...]
    strides: tuple[int, ...]
    new_axis: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        own, axis = shape_of(self.part), self.new_axis
        return own if axis is None else (*own[:axis], 1, *own[axis:])

    def part_rank(self, rank: int) -> int:
        return rank - (self.new_axis is not None and self.new_axis < rank)

    def locate(self, ids: RowIds, rank: int, values: Values, identify: Identify) -> RowIds:
        """The rows of the whole that are these rows of the part."""
        lead, own, strides = self.whole[:rank], self.shape[:rank], self.strides[:rank]
        if lead == own:
            return ids
        first = sum(x * n for x, n in zip(self._starts(values), _strides(lead), strict=False))
        starts = tuple(x if isinstance(x, int) else identify(x) for x in self.starts[:rank])
        strides = tuple(n if size > 1 else 1 for n, size in zip(strides, own, strict=True))
        return RowIds(
            first + _moved(ids.array, own, lead, strides), (ids.key, lead, own, starts, strides)
        )

    def narrowed(self, rows: Array, rank: int, values: Values) -> Array:
        """Rows of the whole as rows of the part."""
        shape, starts = (len(rows), *self.shape[rank:]), [0, *self._starts(values)[rank:]]
        if shape != rows.shape and all(isinstance(x, int) for x in starts):
            strides = (1, *self.strides[rank:])
            ends = [
                x + max((n - 1) * step + 1, 0)
                for x, n, step in zip(starts, shape, strides, strict=True)
            ]
            rows = lax.slice(rows, starts, ends, strides)
        elif shape != rows.shape:
            rows = lax.dynamic_slice(rows, [jnp.asarray(x, jnp.int32) for x in starts], shape)
        return rows.reshape(len(rows), *shape_of(self.part)[self.part_rank(rank) :])

    def widened(self, rows: Array, rank: int, values: Values) -> Array:
        """Rows of the part as rows of the whole, with zeros around them."""
        rows = rows.reshape(len(rows), *self.shape[rank:])
        if (shape := (len(rows), *self.whole[rank:])) == rows.shape:
            return rows
        gaps = [(0, 0, step - 1) for step in (1, *self.strides[rank:])]
        spread = lax.pad(rows, jnp.zeros((), rows.dtype), gaps)
        starts = [jnp.asarray(x, jnp.int32) for x in (0, *self._starts(values)[rank:])]
        return lax.dynamic_update_slice(jnp.zeros(shape, rows.dtype), spread, starts)

    def _starts(self, values: Values) -> list[Any]:
        return [
            x if isinstance(x, int) else as_ids(values[x], size).clip(0, size - own)
            for x, size, own in zip(self.starts, self.whole, self.shape, strict=True)
        ]


def subarrays_of(node: Node) -> list[Subarray] | None:
    """The parts that the node takes out of its first operand, or puts into its result."""
    params, takes = node.params, node.op in TAKES_SUBARRAYS
    if not takes and node.op not in PUTS_SUBARRAYS:
        return None
    whole = shape_of(node.inputs[0] if takes else node.outputs[0])
    ones, parts = (1,) * len(whole), node.outputs if takes else node.inputs
    if node.op == "slice":
        starts = tuple(map(int, params["start_indices"]))
        return [Subarray(parts[0], whole, starts, tuple(params["strides"] or ones))]
    if node.op == "pad":
        config = params["padding_config"]
        if any(min(ends) < 0 for ends in config):
            return None
        starts, strides = tuple(int(x[0]) for x in config), tuple(int(x[2]) + 1 for x in config)
        return [Subarray(parts[0], whole, starts, strides)]
    if node.op.startswith("dynamic"):
        part, given = (parts[0], node.inputs[1:]) if takes else (parts[1], node.inputs[2:])
        room = [size - own for size, own in zip(whole, shape_of(part), strict=True)]
        known = (
            min(max(int(x.val), 0), last) if isinstance(x, Literal) else x if last else 0
            for x, last in zip(given, room, strict=True)
        )
        return [Subarray(part, whole, tuple(known), ones)]
    axis = int(params["dimension" if node.op == "concatenate" else "axis"])
    new_axis = axis if node.op.endswith("stack") else None
    sizes = [1 if new_axis is not None else shape_of(part)[axis] for part in parts]
    return [
        Subarray(part, whole, tuple(start * (a == axis) for a in range(len(whole))), ones, new_axis)
        for part, start in zip(parts, itertools.accumulate(sizes, initial=0), strict=False)
    ]


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _moved(ids: Array, old: Sequence[int], new: Sequence[int], steps: Sequence[int]) -> Array:
    """Flat positions in the shape `old` as flat positions in `new`, with `steps` between them."""
    moved = jnp.zeros_like(ids)
    for size, before, after, step in zip(old, _strides(old), _strides(new), steps, strict=True):
        if size > 1:
            place = ids if size == math.prod(old) else ids // max(before, 1) % size
            moved += place * (after * step)
    return moved
