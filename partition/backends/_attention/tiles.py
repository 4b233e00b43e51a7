"""Computing terms on one block of queries, with the graph's own operations and parameters."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from .._nodes import rebind, shape_of
from .axes import Axis, Layout, Role, flat, having
from .terms import Term, constant


class Tile(NamedTuple):
    """An array with named axes, in their sorted order. It is constant along any other."""

    array: Any
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, array: Any, layout: Layout) -> "Tile":
        axes = flat(layout)
        return _sorted(jnp.reshape(array, [axis.size for axis in axes]), axes)

    def spread(self, axes: Iterable[Axis], sizes: Mapping[Axis, int]) -> "Tile":
        """With these axes too."""
        union = tuple(sorted({*self.axes, *axes}))
        shape = [sizes.get(axis, axis.size) for axis in union]
        dims = [union.index(axis) for axis in self.axes]
        return Tile(lax.broadcast_in_dim(self.array, shape, dims), union)

    def arranged(self, layout: Layout, shape: Sequence[int]) -> Any:
        return self.array.transpose([self.axes.index(x) for x in flat(layout)]).reshape(shape)


def sources(terms: Iterable[Term], values: Mapping[Any, Any]) -> dict[Term, Tile]:
    """The whole array of each term that a block only takes a part of."""
    tiles = {}
    for term in terms:
        if term.kind == "input":
            tiles[term] = Tile.of(values[term.value], term.layout)
        elif term.kind == "literal" and term.layout:
            tiles[term] = Tile.of(term.value.val, term.layout)
        elif term.kind == "count":
            tiles[term] = _count(term)
    return tiles


def _count(term: Term) -> Tile:
    """An array that changes along one dimension only, as a vector."""
    assert term.node
    dim = term.node.params["axis" if term.operands else "dimension"]
    length, dtype = shape_of(term.value)[dim], term.value.aval.dtype
    if term.operands:
        (vector,) = rebind(term.node, [jnp.full(length, constant(term.operands[0]), dtype)], axis=0)
    else:
        vector = lax.iota(dtype, length)
    return Tile.of(vector, term.layout[dim : dim + 1])


def compute(
    terms: Iterable[Term], given: Mapping[Term, Tile], sizes: Mapping[Axis, int]
) -> dict[Term, Tile]:
    """`sizes` has the axes that the block holds only a part of."""
    tiles = dict(given)
    for term in terms:
        if term not in tiles:
            tiles[term] = _compute(term, [tiles[operand] for operand in term.operands], sizes)
    return tiles


def _compute(term: Term, operands: list[Tile], sizes: Mapping[Axis, int]) -> Tile:
    if term.node is None:
        return Tile(term.value.val, ())
    if term.kind == "view":
        return operands[0]
    if term.kind == "product":
        return _product(term, *(tile.spread(term.along, sizes) for tile in operands))
    axes = tuple(sorted({*term.along, *(axis for tile in operands for axis in tile.axes)}))
    arrays = [tile.spread(axes, sizes).array if axes else tile.array for tile in operands]
    if term.row is None:
        return Tile(rebind(term.node, arrays)[0], axes)
    result = term.row.apply(tuple(range(len(axes) - len(term.along), len(axes))), *arrays)
    return Tile(result, axes[: result.ndim])


def _product(term: Term, left: Tile, right: Tile) -> Tile:
    assert term.node
    precision = term.node.params["precision"]
    is_symmetric = not isinstance(precision, tuple) or len(set(precision)) == 1
    if is_symmetric and len(having(Role.QUERY, left.axes)) < len(having(Role.QUERY, right.axes)):
        left, right = right, left  # so that the result needs no transpose
    batch = [axis for axis in left.axes if axis in right.axes and axis not in term.along]
    numbers = tuple(
        tuple(tuple(map(tile.axes.index, axes)) for tile in (left, right))
        for axes in (term.along, batch)
    )
    (result,) = rebind(term.node, [left.array, right.array], dimension_numbers=numbers)
    free = [axis for axis in (*left.axes, *right.axes) if axis not in (*batch, *term.along)]
    return _sorted(result, (*batch, *free))


def _sorted(array: Any, axes: Sequence[Axis]) -> Tile:
    order = sorted(range(len(axes)), key=axes.__getitem__)
    return Tile(array.transpose(order), tuple(sorted(axes)))
