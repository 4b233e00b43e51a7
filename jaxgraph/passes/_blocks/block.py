"""Computing one block, with the graph's own operations and parameters."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxgraph._core import Node
from jaxgraph._jax.equations import replay
from jaxgraph._jax.fence import unfused
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.meshes import SHARDINGS, replay_here
from jaxgraph._jax.propagation import sharded_like
from jaxgraph._jax.types import aval_of, conform, dtype_of, shape_of
from jaxgraph._primitives import is_looked_up, resized_params

from .sweeps import Cuts, Piece, Step
from .tile import Tile


def rebind_here(node: Node, operands: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """`rebind` for operands of other shapes, on a mesh whose axes are all automatic."""
    if node.op in SHARDINGS:
        is_typed = aval_of(node.outputs[0]).sharding.mesh.explicit_axes
        return operands if is_typed or node.op == "reshard" else replay(node.eqn, operands)
    return replay_here(node.eqn.replace(params=node.eqn.params | changes), operands)


class Block:
    """Computes pieces on demand. Sinks of sweeps before `sweep` are read from `whole`."""

    def __init__(
        self,
        tile: Tile,
        whole: Values,
        sweep: int = 0,
        bind: Callable[..., Sequence[Any]] = rebind_here,
        unknown: Sequence[Any] = (),
        guides: Mapping[Step, Any] | None = None,
    ) -> None:
        self.tile, self._whole, self._sweep, self._bind = tile, whole, sweep, bind
        self._unknown, self._guides = unknown, guides or {}
        self._taken: dict[tuple[int, Cuts], Any] = {}
        self._results: dict[Step, Sequence[Any]] = {}

    def read(self, piece: Piece) -> Any:
        """None if the block holds none of it."""
        if not self.tile.holds(piece.cuts):
            return None
        if piece.step is None or is_finished(piece.step, self._sweep):
            if (key := (id(piece.value), piece.cuts)) not in self._taken:
                self._taken[key] = self.tile.take(self._whole[piece.value], piece.cuts)
            return self._taken[key]
        return self.results(piece.step)[piece.step.node.outputs.index(piece.value)]

    def results(self, step: Step) -> Sequence[Any]:
        if step not in self._results:
            run = partial(self.run, step, list(map(self.read, step.inputs)))
            self._results[step] = unfused(run, self._unknown) if step.is_pinned else run()
            if (like := self._guides.get(step)) is not None:
                self._results[step] = [sharded_like(self._results[step][0], like)]
        return self._results[step]

    def run(self, step: Step, operands: list[Any], **changes: Any) -> Sequence[Any]:
        node, cuts = step.node, step.outputs[0]
        shape = self.tile.shape(shape_of(node.outputs[0]), cuts)
        dims = [cut.dim for cut in cuts if cut]
        match node.op:
            case "iota" if (dim := node.params["dimension"]) in dims:
                indices = self.tile.positions(shape_of(node.outputs[0])[dim], dim, cuts)
                return [lax.broadcast_in_dim(indices.astype(node.params["dtype"]), shape, [dim])]
            case "pad" if operands[0] is None:
                fill = lax.full(shape, operands[1], dtype_of(node.outputs[0]))
                return [conform(fill, node.outputs[0].aval)]
            case "concatenate" if node.params["dimension"] in dims:
                return [next(x for x in operands if x is not None)]
            case op if op.startswith("scatter") and _looked_up(step):
                operands[1] = self._scattered_here(step, operands[1])
                changes |= _IN_ANY_ORDER | {"mode": lax.GatherScatterMode.FILL_OR_DROP}
        return self._bind(node, operands, **resized_params(node.eqn, shape, dims), **changes)

    def gathered_here(self, step: Step) -> tuple[Any, Any]:
        """A gather's result from this block alone, and where the block holds what it asks for."""
        table, indices = map(self.read, step.inputs)
        local, is_held, is_inside = self._localised(step, indices)
        if step.node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            local = jnp.where(is_inside[..., None], local, -1)
        (result,) = self.run(step, [table, local], **_IN_ANY_ORDER)
        offsets = step.node.params["dimension_numbers"].offset_dims
        batch = [dim for dim in range(result.ndim) if dim not in offsets]
        return result, lax.broadcast_in_dim(is_held, result.shape, batch)

    def _scattered_here(self, step: Step, indices: Any) -> Any:
        local, is_held, is_inside = self._localised(step, indices)
        if step.node.params["mode"] != lax.GatherScatterMode.CLIP:
            is_held &= is_inside
        else:
            local = jnp.clip(local, 0, jnp.asarray(self._last_indices(step), local.dtype))
        return jnp.where(is_held[..., None], local, -1)

    def _last_indices(self, step: Step) -> list[int]:
        """The last index of each column at which a scatter's window still fits."""
        table, _, updates = (self.tile.shape(shape_of(x.value), x.cuts) for x in step.inputs)
        numbers = step.node.params["dimension_numbers"]
        absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        dims = [dim for dim in range(len(table)) if dim not in absent]
        sizes = {dim: updates[d] for dim, d in zip(dims, numbers.update_window_dims, strict=True)}
        return [table[dim] - sizes.get(dim, 1) for dim in _indexed_dims(step.node)]

    def _localised(self, step: Step, indices: Any) -> tuple[Any, Any, Any]:
        """Indices into the block, whether it holds their nearest, and whether they are in range."""
        table, indices = step.inputs[0], jnp.asarray(indices)
        indices = indices.astype(jnp.result_type(indices.dtype, jnp.int32))
        columns = list(jnp.unstack(indices, axis=-1))
        is_held = is_inside = jnp.ones(indices.shape[:-1], bool)
        for place, dim in enumerate(_indexed_dims(step.node)):
            if dim in _looked_up(step):
                length = shape_of(table.value)[dim]
                nearest = jnp.clip(columns[place], 0, length - 1)
                is_inside &= nearest == columns[place]
                columns[place], held = self.tile.locate(nearest, length, dim, table.cuts)
                is_held &= held
        return jnp.stack(columns, axis=-1), is_held, is_inside


_IN_ANY_ORDER = {"indices_are_sorted": False, "unique_indices": False}


def is_finished(step: Step, sweep: int) -> bool:
    return step.is_sink and step.sweep < sweep


def _indexed_dims(node: Node) -> Sequence[int]:
    numbers = node.params["dimension_numbers"]
    return numbers.start_index_map if node.op == "gather" else numbers.scatter_dims_to_operand_dims


def _looked_up(step: Step) -> set[int]:
    """The dimensions of a gather's or scatter's table that are both cut and indexed."""
    return {cut.dim for cut in step.inputs[0].cuts if cut and is_looked_up(step.node.eqn, cut.dim)}
