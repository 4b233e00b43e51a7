"""Computing terms on one block of queries, with the graph's own operations and parameters."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax

from jaxgraph._core.interpreter import rebind
from jaxgraph._jax.types import shape_of

from .axes import Axis, Layout, Role, flat, having
from .softmax import logits_of
from .terms import Term, constant

# Runs a node on other operands, as `rebind` does.
Bind: TypeAlias = Callable[..., Sequence[Any]]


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


def sources(
    terms: Iterable[Term], values: Mapping[Any, Any], bind: Bind = rebind
) -> dict[Term, Tile]:
    """The whole array of each term that a block only takes a part of."""
    tiles = {}
    for term in terms:
        if term.kind == "input":
            tiles[term] = Tile.of(values[term.value], term.layout)
        elif term.kind == "literal" and term.layout:
            tiles[term] = Tile.of(term.value.val, term.layout)
        elif term.kind == "count":
            tiles[term] = _count(term, bind)
    return tiles


def _count(term: Term, bind: Bind) -> Tile:
    """An array that changes along one dimension only, as a vector."""
    assert term.node
    dim = term.node.params["axis" if term.operands else "dimension"]
    length, dtype = shape_of(term.value)[dim], term.value.aval.dtype
    if term.operands:
        (vector,) = bind(term.node, [jnp.full(length, constant(term.operands[0]), dtype)], axis=0)
    else:
        vector = lax.iota(dtype, length)
    return Tile.of(vector, term.layout[dim : dim + 1])


class Block:
    """Computes terms on demand. `sizes` has the axes that it holds only a part of."""

    def __init__(
        self, given: Mapping[Term, Tile], sizes: Mapping[Axis, int], bind: Bind = rebind
    ) -> None:
        self._tiles, self._sizes, self._bind = dict(given), sizes, bind

    def tile(self, term: Term) -> Tile:
        if term not in self._tiles:
            self._tiles[term] = self._compute(term)
        return self._tiles[term]

    def _compute(self, term: Term) -> Tile:
        if term.node is None:
            return Tile(term.value.val, ())
        if term.kind == "view":
            return self.tile(term.operands[0])
        if term.kind == "product":
            return self._divided_late(term) or self._product(term, *map(self.tile, term.operands))
        operands = [self.tile(operand) for operand in term.operands]
        axes = tuple(sorted({*term.along, *(axis for tile in operands for axis in tile.axes)}))
        arrays = [tile.spread(axes, self._sizes).array if axes else tile.array for tile in operands]
        if term.row is None:
            return Tile(self._bind(term.node, arrays)[0], axes)
        result = term.row.apply(tuple(range(len(axes) - len(term.along), len(axes))), *arrays)
        return Tile(result, axes[: result.ndim])

    def _divided_late(self, product: Term) -> Tile | None:
        """`softmax(x) @ v` as `(e @ v) / sum(e)`, which spares a pass over the weights.

        In half precision the sums could overflow, and the weights would round differently.
        """
        logits = [logits_of(operand, casts=False) for operand in product.operands]
        dtypes = {term.value.aval.dtype.name for term in (product, *product.operands)}
        if not any(logits) or dtypes not in ({"float32"}, {"float64"}):
            return None
        x = self.tile(next(filter(None, logits))).spread(product.along, self._sizes)
        rows = x.axes[: -len(product.along)]
        keys = tuple(range(len(rows), len(x.axes)))
        e = jnp.exp(x.array - lax.stop_gradient(x.array.max(keys, keepdims=True)))
        pairs = zip(logits, product.operands, strict=True)
        summed = self._product(product, *(Tile(e, x.axes) if w else self.tile(t) for w, t in pairs))
        total = Tile(e.sum(keys), rows).spread(summed.axes, self._sizes)
        return Tile(summed.array / total.array, summed.axes)

    def _product(self, term: Term, *operands: Tile) -> Tile:
        return _product(term, *(tile.spread(term.along, self._sizes) for tile in operands))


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
