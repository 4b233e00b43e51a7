"""One lookup in a table: the rows that it reads, and its result given those rows alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal

from jaxgraph._core import Node
from jaxgraph._jax.meshes import SHARDINGS, replay_here
from jaxgraph._jax.types import dtype_of, shape_of
from jaxgraph._primitives import IDENTITIES, LOOKUPS
from jaxgraph._row_sparse import as_ids, per_row


class Reads(NamedTuple):
    ids: Array
    """The rows read, within range. The row count stands for a lookup that did not run."""
    has_gradient: Array
    """False where JAX drops the gradient, as it does for most ids that are out of range."""


@dataclass(frozen=True)
class TableView:
    """A table after steps that can as well be taken on the rows looked up, such as a cast."""

    table: int
    steps: tuple[Node, ...] = ()

    def through(self, node: Node) -> TableView | None:
        """The view that `node` makes of this one, if it makes one."""
        if node.op in SHARDINGS:
            return self
        if node.op == "convert_element_type":
            keeps_rows = jnp.issubdtype(dtype_of(node.outputs[0]), jnp.floating)
        elif node.op in ("mul", "div"):
            factors = node.inputs if node.op == "mul" else node.inputs[1:]
            keeps_rows = any(
                isinstance(x, Literal) and x.val != 0 and math.isfinite(abs(x.val)) for x in factors
            )
        else:  # The gradient of `pvary` is summed over devices, whose rows differ.
            keeps_rows = node.op in IDENTITIES and node.op != "pvary"
        return TableView(self.table, (*self.steps, node)) if keeps_rows else None


@dataclass(frozen=True, eq=False)
class Lookup:
    node: Node
    view: TableView
    number: int
    """Its place among the lookups of the loss."""

    @property
    def count(self) -> int:
        """The rows read by one run of the node, repeats included."""
        if self.node.op == "gather":
            return math.prod(shape_of(self.node.inputs[1])[:-1])
        return shape_of(self.node.outputs[0])[0]

    @property
    def is_by_id(self) -> bool:
        """Whether the rows are chosen at run time. Fixed slices alone do not make a table."""
        return self.node.op in LOOKUPS

    @staticmethod
    def handles(node: Node) -> bool:
        """Whether `node` reads some of the rows of its first operand."""
        if node.op not in LOOKUPS and node.op != "slice":
            return False
        if node.op != "gather":
            return shape_of(node.outputs[0])[0] < shape_of(node.inputs[0])[0]
        numbers = node.params["dimension_numbers"]
        return (
            0 in numbers.start_index_map
            and node.params["slice_sizes"][0] == 1
            and not numbers.operand_batching_dims
            and node.params["mode"] != lax.GatherScatterMode.ONE_HOT
        )

    def reads(self, indices: Sequence[Any]) -> Reads:
        """The rows read, given the node's operands after the table."""
        rows, params = self._shape[0], self.node.params
        if self.node.op == "gather":
            ids = self._gather_ids(indices[0])
            clipped = ids.clip(0, rows - 1)
            return Reads(clipped, (ids == clipped) | (params["mode"] == lax.GatherScatterMode.CLIP))
        if self.node.op == "slice":
            start, stride = params["start_indices"][0], (params["strides"] or (1,))[0]
        else:
            start, stride = as_ids(indices[0], rows).clip(0, rows - self.count), 1
        ids = start + stride * jnp.arange(self.count, dtype=jnp.int32)
        return Reads(ids, jnp.ones(self.count, bool))

    def result(self, rows: Array, indices: Sequence[Any]) -> Array:
        """The node's result, given the rows of the table at `reads(indices).ids`."""
        rows, params = self._viewed(rows), self.node.params
        if self.node.op == "gather":
            return self._gathered(rows, indices[0])
        if self.node.op == "dynamic_slice":
            return replay_here(self.node.eqn, [rows, jnp.zeros_like(indices[0]), *indices[1:]])[0]
        start, limit = params["start_indices"][1:], params["limit_indices"][1:]
        strides = params["strides"] and (1, *params["strides"][1:])
        return lax.slice(rows, (0, *start), (self.count, *limit), strides)

    @property
    def _shape(self) -> tuple[int, ...]:
        return shape_of(self.node.inputs[0])

    @property
    def _id_column(self) -> int:
        return int(self.node.params["dimension_numbers"].start_index_map.index(0))

    def _gather_ids(self, indices: Any) -> Array:
        return as_ids(indices, self._shape[0])[..., self._id_column].ravel()

    def _viewed(self, rows: Array) -> Array:
        """Take the view's steps. Rows of a narrow table come widened, to sum their gradients."""
        for step in self.view.steps:
            if step.op != "convert_element_type":
                rows = rows.astype(dtype_of(step.outputs[0]))
            (rows,) = replay_here(
                step.eqn, [x.val if isinstance(x, Literal) else rows for x in step.inputs]
            )
        return rows.astype(dtype_of(self.node.inputs[0]))

    def _gathered(self, rows: Array, indices: Any) -> Array:
        params, out_shape = self.node.params, shape_of(self.node.outputs[0])
        numbers, mode = params["dimension_numbers"], params["mode"]
        if self.count == 0:
            return jnp.zeros(out_shape, rows.dtype)
        ids = self._gather_ids(indices)
        is_read = (mode != lax.GatherScatterMode.FILL_OR_DROP) | (
            (ids >= 0) & (ids < self._shape[0])
        )
        takes_whole_rows = (
            tuple(params["slice_sizes"][1:]) == self._shape[1:]
            and (len(numbers.start_index_map) == 1 or mode == lax.GatherScatterMode.CLIP)
            and min(numbers.offset_dims, default=len(out_shape)) == indices.ndim - 1
        )
        if takes_whole_rows:
            if mode == lax.GatherScatterMode.FILL_OR_DROP:
                fill = jnp.asarray(params["fill_value"], rows.dtype)
                rows = jnp.where(per_row(is_read, rows), rows, fill)
            return rows.reshape(out_shape)
        own = jnp.where(is_read, jnp.arange(self.count, dtype=jnp.int32), self.count)
        indices = as_ids(indices, max(self._shape))
        indices = indices.at[..., self._id_column].set(own.reshape(indices.shape[:-1]))
        sizes = params["slice_sizes"]
        return lax.gather(rows, indices, numbers, sizes, mode=mode, fill_value=params["fill_value"])
