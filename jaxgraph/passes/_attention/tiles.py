"""Computing terms on one block of queries, with the graph's own operations and parameters."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax

from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.types import dtype_of, shape_of

from .axes import Axis, Dims, Role, flat, having
from .sharing import Bind
from .terms import ScoreTerm, constant


class Tile(NamedTuple):
    """An array with named axes, in their sorted order. It is constant along any other."""

    array: Any
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, array: Any, dims: Dims) -> "Tile":
        axes = flat(dims)
        return _sorted(jnp.reshape(array, [axis.size for axis in axes]), axes)

    def spread(self, axes: Iterable[Axis], sizes: Mapping[Axis, int]) -> "Tile":
        """With these axes too."""
        union = tuple(sorted({*self.axes, *axes}))
        shape = [sizes.get(axis, axis.size) for axis in union]
        places = [union.index(axis) for axis in self.axes]
        return Tile(lax.broadcast_in_dim(self.array, shape, places), union)

    def arranged(self, dims: Dims, shape: Sequence[int]) -> Any:
        return self.array.transpose([self.axes.index(x) for x in flat(dims)]).reshape(shape)


Tiles: TypeAlias = Mapping[ScoreTerm, Tile]


def sources(terms: Iterable[ScoreTerm], values: Values, bind: Bind) -> Tiles:
    """The whole array of each term that a block only takes a part of."""
    tiles = {}
    for term in terms:
        if term.kind == "input" or (term.kind == "literal" and term.dims):
            tiles[term] = Tile.of(values[term.value], term.dims)
        elif term.kind == "count":
            tiles[term] = _count(term, bind)
    return tiles


def _count(term: ScoreTerm, bind: Bind) -> Tile:
    """An array that changes along one dimension only, as a vector."""
    assert term.node
    dim = term.node.params["axis" if term.operands else "dimension"]
    length, dtype = shape_of(term.value)[dim], dtype_of(term.value)
    if term.operands:
        (vector,) = bind(term.node, [jnp.full(length, constant(term.operands[0]), dtype)], axis=0)
    else:
        vector = lax.iota(dtype, length)
    return Tile.of(vector, term.dims[dim : dim + 1])


class Block:
    """Computes terms on demand. `sizes` has the axes that it holds only a part of."""

    def __init__(self, given: Tiles, sizes: Mapping[Axis, int], bind: Bind) -> None:
        self._tiles, self._sizes, self._bind = dict(given), sizes, bind

    def tile(self, term: ScoreTerm) -> Tile:
        if term not in self._tiles:
            self._tiles[term] = self._compute(term)
        return self._tiles[term]

    def divide_late(self, matmul: ScoreTerm, side: int, logits: ScoreTerm) -> None:
        """Take `softmax(x) @ v` as `(e @ v) / sum(e)`, which spares a pass over the weights."""
        x = self.tile(logits).spread(matmul.along, self._sizes)
        rows = x.axes[: -len(matmul.along)]
        keys = tuple(range(len(rows), len(x.axes)))
        e = jnp.exp(x.array - lax.stop_gradient(x.array.max(keys, keepdims=True)))
        operands = Tile(e, x.axes), self.tile(matmul.operands[1 - side])
        summed = self._matmul(matmul, operands[::-1] if side else operands)
        total = Tile(e.sum(keys), rows).spread(summed.axes, self._sizes)
        self._tiles[matmul] = Tile(summed.array / total.array, summed.axes)

    def _compute(self, term: ScoreTerm) -> Tile:
        if term.node is None:
            return Tile(term.value.val, ())
        operands = [self.tile(operand) for operand in term.operands]
        if term.kind == "view":
            return operands[0]
        if term.kind == "matmul":
            return self._matmul(term, operands)
        axes = tuple(sorted({*term.along, *(axis for tile in operands for axis in tile.axes)}))
        arrays = [tile.spread(axes, self._sizes).array if axes else tile.array for tile in operands]
        if term.kind == "map":
            return Tile(self._bind(term.node, arrays)[0], axes)
        keys = tuple(range(len(axes) - len(term.along), len(axes)))
        if term.function:
            result = term.function.apply(keys, *arrays)
        else:
            (result,) = self._bind(term.node, arrays, axes=keys)
        return Tile(result, axes[: result.ndim])

    def _matmul(self, term: ScoreTerm, operands: Sequence[Tile]) -> Tile:
        assert term.node
        left, right = (tile.spread(term.along, self._sizes) for tile in operands)
        precision = term.node.params["precision"]
        is_symmetric = not isinstance(precision, tuple) or len(set(precision)) == 1
        queries = [len(having(Role.QUERY, tile.axes)) for tile in (left, right)]
        if is_symmetric and queries[0] < queries[1]:
            left, right = right, left  # so that the result needs no transpose
        batch = [axis for axis in left.axes if axis in right.axes and axis not in term.along]
        numbers = tuple(
            tuple(tuple(map(tile.axes.index, axes)) for tile in (left, right))
            for axes in (term.along, batch)
        )
        (result,) = self._bind(term.node, [left.array, right.array], dimension_numbers=numbers)
        free = [axis for axis in (*left.axes, *right.axes) if axis not in (*batch, *term.along)]
        return _sorted(result, (*batch, *free))


def _sorted(array: Any, axes: Sequence[Axis]) -> Tile:
    order = sorted(range(len(axes)), key=axes.__getitem__)
    return Tile(array.transpose(order), tuple(sorted(axes)))
