"""Arranging the arrays of a standard attention as the kernel takes them, and back."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.extend.source_info_util import NameStack

from jaxgraph._analysis import index
from jaxgraph._core import Node
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.types import dtype_of, shape_of
from jaxgraph.partition.backends._cudnn import limits
from jaxgraph.passes._blocks.block import Block, rebind_here
from jaxgraph.passes._blocks.loops import steps_behind
from jaxgraph.passes._blocks.sweeps import Cuts, Piece
from jaxgraph.passes._blocks.tile import Extent, Tile, factored

from .scores import varying_axes_of
from .standard import Output, Role, StandardAttention

# For each dimension, the axes that it is made of. None is the features.
Dims: TypeAlias = Sequence[Sequence[int | None]]


class KernelArrays:
    def __init__(self, attention: StandardAttention) -> None:
        self._attention = a = attention
        # The last axis of the batch is taken for the heads, unless it is the array's first.
        heads = a.batch_axes[-1:]
        leading = next(
            x for _, x in factored(shape_of(a.query.value), a.query.cuts) if x is not None
        )
        if heads == [leading] or self._volume([*heads, *a.group_axes]) > limits.GRID_LIMIT:
            heads = []
        examples = [[axis] for axis in a.batch_axes if axis not in heads]
        self._query: Dims = [*examples, [a.query_axis], heads, a.group_axes, [None]]
        self._key: Dims = [*examples, [a.key_axis], heads, [None]]
        self._term: Dims = [*examples, heads, a.group_axes, [a.query_axis], [a.key_axis]]
        self.terms = () if a.is_only_band else a.logits.terms
        """Those that are operands."""

    def shapes(self) -> list[tuple[int, ...]]:
        """Of the terms, queries, keys and values."""
        terms = [
            tuple(self._volume(x for x in axes if x in self._varying(place)) for axes in self._term)
            for place in range(len(self.terms))
        ]
        qkv = [
            (*map(self._volume, dims[:-1]), _parts(shape_of(x.value), x.cuts).get(None, 1))
            for x, dims in self._qkv()
        ]
        return [*terms, *qkv]

    def operands(self, whole: Values) -> list[Any]:
        """The terms, queries, keys and values, from the inputs of the flat graph."""
        terms = [self._term_array(place, whole) for place in range(len(self.terms))]
        return [*terms, *(self._read(piece, dims, whole) for piece, dims in self._qkv())]

    def cotangent(self, whole: Values) -> Any:
        assert self._attention.cotangent
        return self._read(self._attention.cotangent, self._query, whole)

    def operand_of(self, gradient: Output) -> int:
        if gradient.role is Role.BIAS_GRADIENT:
            return gradient.term
        roles = [Role.QUERY_GRADIENT, Role.KEY_GRADIENT, Role.VALUE_GRADIENT]
        return len(self.terms) + roles.index(gradient.role)

    def result_for_kernel(self, array: Any, result: Output) -> Any:
        return self._arranged(array, shape_of(result.value), result.cuts, self._query)

    def as_written(self, array: Any, output: Output) -> Any:
        """A result or a gradient of the kernel's, as the graph has it."""
        dims = self._key if output.cuts[self._attention.key_axis] else self._query
        if output.role is Role.BIAS_GRADIENT:
            array, dims = array * self.terms[output.term].factor, self._term
        parts = _parts(shape_of(output.value), output.cuts)
        order = [axis for axes in dims for axis in axes if axis in parts]
        array = array.reshape([parts[axis] for axis in order]).transpose([*map(order.index, parts)])
        return array.reshape(shape_of(output.value)).astype(dtype_of(output.value))

    def _qkv(self) -> list[tuple[Piece, Dims]]:
        a = self._attention
        assert a.value
        return [(a.query, self._query), (a.key, self._key), (a.value, self._key)]

    def _varying(self, place: int) -> set[int]:
        """The axes that a term keeps. It has length one along the others."""
        a = self._attention
        axes = varying_axes_of(index(a.flat), self.terms[place].piece)
        for output in a.outputs:
            if output.role is Role.BIAS_GRADIENT and output.term == place:
                axes |= {axis for axis, cut in enumerate(output.cuts) if cut}
        return axes.union(a.group_axes) if axes.intersection(a.group_axes) else axes

    def _term_array(self, place: int, whole: Values) -> Any:
        term, varying = self.terms[place], self._varying(place)
        piece, lengths = term.piece, self._attention.lengths
        steps = steps_behind(filter(None, [piece.step]))
        self._compute(
            [x for x in (piece, *(x for s in steps for x in s.inputs)) if not x.step], whole
        )
        tile = Tile([Extent(0, n if axis in varying else 1) for axis, n in enumerate(lengths)])
        array = Block(tile, whole, bind=_unscoped).read(piece)
        # The tile has left it length one along the other axes, and it may lack some of these.
        parts = _parts(shape_of(piece.value), piece.cuts)
        held = [axis for axis in parts if axis in varying]
        order = [
            axis for axes in self._term for axis in axes if axis is not None and axis in varying
        ]
        array = jnp.reshape(array, [parts[axis] for axis in held])
        array = array.transpose([held.index(axis) for axis in order if axis in held])
        places = [place for place, axis in enumerate(order) if axis in held]
        array = lax.broadcast_in_dim(array, [lengths[axis] for axis in order], places)
        array = array.reshape(self.shapes()[place])
        if term.fill is None:
            return array.astype(jnp.promote_types(array.dtype, jnp.float32)) * term.factor
        return ~array if term.is_inverted else array

    def _read(self, piece: Piece, dims: Dims, whole: Values) -> Any:
        self._compute([piece], whole)
        (array,) = whole.arrays([piece.value])
        return self._arranged(array, shape_of(piece.value), piece.cuts, dims)

    def _compute(self, pieces: Sequence[Piece], whole: Values) -> None:
        missing = [piece.value for piece in pieces if whole[piece.value] is None]
        whole.run(index(self._attention.flat).ancestors(missing), _unscoped)

    def _arranged(self, array: Any, shape: Sequence[int], cuts: Cuts, dims: Dims) -> Any:
        parts = _parts(shape, cuts)
        order = [[*parts].index(axis) for axes in dims for axis in axes if axis in parts]
        array = array.reshape(list(parts.values())).transpose(order)
        return array.reshape([math.prod(parts.get(axis, 1) for axis in axes) for axes in dims])

    def _volume(self, axes: Any) -> int:
        return math.prod(self._attention.lengths[axis] for axis in axes if axis is not None)


def _parts(shape: Sequence[int], cuts: Cuts) -> dict[int | None, int]:
    """The length of each of an array's axes, in its own order."""
    return {axis: size for size, axis in factored(shape, cuts) if size > 1}


def _unscoped(node: Node, operands: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """Identical layers share what is traced here, and each adds its own scopes."""
    source = node.eqn.source_info.replace(name_stack=NameStack())
    return rebind_here(Node(node.eqn.replace(source_info=source)), operands, **changes)
