"""Putting a sink's results together from those of the blocks."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.types import dtype_of, is_float, shape_of, size_of

from .block import Block
from .sweeps import Step


class Total:
    """Holds arrays of the results' shape. By default each block has its own part of them."""

    def __init__(self, step: Step) -> None:
        self.step = step

    def start(self) -> list[Any]:
        """The scalar that fills each array at first."""
        return [np.zeros((), dtype_of(value)) for value in self.step.node.outputs]

    def add(self, block: Block, held: Sequence[Any]) -> Sequence[Any]:
        """The block's part of each array, from what that part holds so far."""
        return block.results(self.step)

    def finish(self, arrays: Sequence[Any], whole: Values) -> Sequence[Any]:
        return arrays


class _Sum(Total):
    def start(self) -> list[Any]:
        return [np.zeros((), self._dtype)]

    def add(self, block: Block, held: Sequence[Any]) -> Sequence[Any]:
        step = self.step
        operands = list(map(block.read, step.inputs))
        for axis in range(len(block.tile.extents)):
            having = [slot for slot, piece in enumerate(step.inputs) if piece.cuts[axis]]
            for slot in sorted(having, key=lambda slot: size_of(step.inputs[slot].value))[:1]:
                cuts = step.inputs[slot].cuts
                operands[slot] = block.tile.without_repeats(operands[slot], cuts, axis, 0)
        if step.node.op == "reduce_sum":
            (share,) = block.run(step, [operands[0].astype(self._dtype)])
        else:
            (share,) = block.run(step, operands, preferred_element_type=self._dtype)
        return [held[0] + share]

    def finish(self, arrays: Sequence[Any], whole: Values) -> Sequence[Any]:
        return [arrays[0].astype(dtype_of(self.step.node.outputs[0]))]

    @property
    def _dtype(self) -> Any:
        return _widened(self.step.node.outputs[0])


class _Extreme(Total):
    def start(self) -> list[Any]:
        is_max = self.step.node.op in ("reduce_max", "reduce_or")
        return [_worst(self.step.node.op, dtype_of(self.step.node.outputs[0]), is_max)]

    def add(self, block: Block, held: Sequence[Any]) -> Sequence[Any]:
        return [_EXTREMES[self.step.node.op](held[0], *block.results(self.step))]


class _ArgExtreme(Total):
    """The first index of the extreme, where NaN beats every number."""

    def start(self) -> list[Any]:
        node = self.step.node
        dtype = dtype_of(node.outputs[0])
        worst = _worst(node.op, dtype_of(node.inputs[0]), node.op == "argmax")
        return [np.array(np.iinfo(dtype).max, dtype), worst]

    def add(self, block: Block, held: Sequence[Any]) -> Sequence[Any]:
        node, (piece,) = self.step.node, self.step.inputs
        (dim,), (index, best) = node.params["axes"], held
        positions = block.tile.positions(shape_of(piece.value)[dim], dim, piece.cuts)
        found = positions[block.results(self.step)[0]].astype(index.dtype)
        is_max, x = node.op == "argmax", block.read(piece)
        top = x.max(dim) if is_max else x.min(dim)
        is_nan, was_nan = top != top, best != best
        is_better = (top > best if is_max else top < best) | (is_nan & ~was_nan)
        wins = is_better | (((top == best) | (is_nan & was_nan)) & (found < index))
        return [jnp.where(wins, found, index), jnp.where(wins, top, best)]

    def finish(self, arrays: Sequence[Any], whole: Values) -> Sequence[Any]:
        return arrays[:1]


class _Picked(Total):
    def add(self, block: Block, held: Sequence[Any]) -> Sequence[Any]:
        result, is_here = block.gathered_here(self.step)
        return [jnp.where(is_here, result, held[0])]


class _SumOfExponentials(Total):
    """The maximum so far, and the sum below it."""

    def start(self) -> list[Any]:
        dtype = _widened(self.step.node.outputs[0])
        return [np.array(-np.inf, dtype), np.zeros((), dtype)]

    def add(self, block: Block, held: Sequence[Any]) -> Sequence[Any]:
        (piece,), dims, (before, total) = self.step.inputs, self.step.node.params["axes"], held
        x = block.read(piece).astype(total.dtype)
        for axis in range(len(piece.cuts)):
            x = block.tile.without_repeats(x, piece.cuts, axis, -np.inf)
        top = jnp.maximum(before, x.max(dims))
        shift = jnp.where(jnp.isfinite(top), top, 0)
        share = jnp.exp(x - lax.expand_dims(shift, dims)).sum(dims)
        return [top, total * jnp.exp(before - shift) + share]

    def finish(self, arrays: Sequence[Any], whole: Values) -> Sequence[Any]:
        assert self.step.shift is not None
        (top, total), shift = arrays, jnp.asarray(whole[self.step.shift])
        shift = shift.reshape(top.shape) if shift.ndim else shift
        return [(total * jnp.exp(top - shift)).astype(dtype_of(self.step.node.outputs[0]))]


_EXTREMES = {
    "reduce_max": jnp.maximum,
    "reduce_min": jnp.minimum,
    "reduce_and": jnp.bitwise_and,
    "reduce_or": jnp.bitwise_or,
}
_TOTALS: dict[str, type[Total]] = {
    **dict.fromkeys(("reduce_sum", "dot_general"), _Sum),
    **dict.fromkeys(_EXTREMES, _Extreme),
    **dict.fromkeys(("argmax", "argmin"), _ArgExtreme),
    "gather": _Picked,
}


def total_of(sink: Step) -> Total:
    if sink.shift is not None:
        return _SumOfExponentials(sink)
    return _TOTALS[sink.node.op](sink) if sink.summed else Total(sink)


def _widened(value: Any) -> Any:
    """A sum of many shares would stall in half precision."""
    dtype = dtype_of(value)
    return np.dtype(np.float32) if is_float(value) and dtype.itemsize < 4 else dtype


def _worst(op: str, dtype: Any, is_max: bool) -> Any:
    """What any other number beats."""
    if op in ("reduce_and", "reduce_or") or dtype == np.bool_:
        return np.zeros((), dtype) if is_max else ~np.zeros((), dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min if is_max else jnp.iinfo(dtype).max, dtype)
    has_infinity = np.isinf(np.array(np.inf).astype(dtype))
    largest = np.inf if has_infinity else float(jnp.finfo(dtype).max)
    return np.array(-largest if is_max else largest, dtype)
