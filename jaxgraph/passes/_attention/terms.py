"""Reading backwards from the product with the values: what each weight is computed from.

An array is *wide* if it runs over both queries and keys. Each node that makes a wide array becomes
a term that a block can compute its own part of. So do the row statistics of wide arrays. Anything
else is an input. No spelling is assumed: whatever the terms are, a block computes the same.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jax.extend.core import Literal, Var

from jaxgraph._core import Graph, Node
from jaxgraph._jax.equations import unusual_shapes
from jaxgraph._jax.types import shape_of
from jaxgraph._primitives import ELEMENTWISE

from .axes import Axis, Layout, Role, flat, having, regroup, whole
from .rowwise import RowFunction, row_function

# Beyond these, an array is an input, which costs memory and nothing else.
_MAX_DEPTH, _MAX_NARROW_STEPS = 96, 12


@dataclass(frozen=True, eq=False)
class Term:
    # "input", "literal", "count", "view", "map", "row" or "product"
    kind: str
    value: Any
    layout: Layout
    node: Node | None = None
    operands: tuple[Term, ...] = ()
    row: RowFunction | None = None
    # The axes that a product or a row function runs along.
    along: tuple[Axis, ...] = ()

    @cached_property
    def has_scores(self) -> bool:
        return self.kind == "product" or any(term.has_scores for term in self.operands)

    @property
    def op(self) -> str:
        return self.row.name if self.row else self.node.op if self.node else self.kind


def walk(roots: Iterable[Term]) -> list[Term]:
    """Each term once, after its operands."""
    seen: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in seen:
            for operand in term.operands:
                visit(operand)
            seen[term] = None

    for root in roots:
        visit(root)
    return list(seen)


def constant(term: Term) -> Any:
    """The scalar that fills the term's array, if that is plain to see."""
    while term.kind == "view":
        (term,) = term.operands
    return term.value.val if term.kind == "literal" and not term.layout else None


def weights_layout(product: Node, side: int, splits: Mapping[Axis, tuple[Axis, ...]]) -> Layout:
    def factors(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return flat(tuple(factors(splits[x]) if x in splits else (x,) for x in axes))

    summed, batch = (dims[side] for dims in product.params["dimension_numbers"])
    layout = []
    for dim, size in enumerate(shape_of(product.inputs[side])):
        role = Role.KEY if dim in summed else Role.BATCH if dim in batch else Role.QUERY
        # The longest axis of queries goes last, where it is cut into blocks.
        layout.append(factors(whole(role, (size, dim) if role == Role.QUERY else (dim,), size)))
    return tuple(layout)


class Reader:
    """Makes terms of one level's values. `axes` are those of the weights."""

    def __init__(
        self,
        makers: Mapping[Var, Node],
        axes: tuple[Axis, ...],
        opaque: Collection[Var] = (),
        *,
        reads_all: bool = False,
    ) -> None:
        self.axes, self.keys = axes, having(Role.KEY, axes)
        self._queries = having(Role.QUERY, axes)
        self._makers, self._opaque, self._reads_all = makers, opaque, reads_all
        self._terms: dict[tuple[Var, Layout], Term] = {}

    def weighted_sum(self, product: Node, side: int, layout: Layout) -> Term:
        """The term of a product whose operand on this side is the weights."""
        summed, batch = product.params["dimension_numbers"]
        weights, values = product.inputs[side], product.inputs[1 - side]
        shared = dict(
            zip((*summed[1 - side], *batch[1 - side]), (*summed[side], *batch[side]), strict=True)
        )
        value_layout = tuple(
            layout[shared[dim]] if dim in shared else whole(Role.FEATURE, (dim,), size)
            for dim, size in enumerate(shape_of(values))
        )
        operands = (self.read(weights, layout), self._input(values, value_layout))
        operands = operands[::-1] if side else operands
        result = [operands[0].layout[dim] for dim in batch[0]]
        for term, used in zip(operands, zip(summed, batch, strict=True), strict=True):
            result += [x for dim, x in enumerate(term.layout) if dim not in (*used[0], *used[1])]
        return Term(
            "product", product.outputs[0], tuple(result), product, operands, along=self.keys
        )

    def is_wide(self, layout: Layout) -> bool:
        roles = {axis.role for axis in flat(layout)}
        return Role.KEY in roles and (Role.QUERY in roles or not self._queries)

    def read(self, value: Any, layout: Layout, depth: int = 0, narrow: int = 0) -> Term:
        if isinstance(value, Literal) or value in self._opaque or value not in self._makers:
            return self._input(value, layout)
        if (value, layout) not in self._terms:
            node, is_wide = self._makers[value], self._reads_all or self.is_wide(layout)
            narrow = 0 if is_wide else narrow + 1
            term = None
            if depth < _MAX_DEPTH and narrow < _MAX_NARROW_STEPS and _is_plain(node):
                term = self._expand(node, layout, depth + 1, narrow)
            if term and not (is_wide or any(map(self._comes_from_wide, term.operands))):
                term = None
            self._terms[value, layout] = term or self._input(value, layout)
        return self._terms[value, layout]

    def _comes_from_wide(self, term: Term) -> bool:
        return term.node is not None or self.is_wide(term.layout)

    def _input(self, value: Any, layout: Layout) -> Term:
        return Term("literal" if isinstance(value, Literal) else "input", value, layout)

    def _expand(self, node: Node, layout: Layout, depth: int, narrow: int) -> Term | None:
        def term(kind: str, source: Layout | None, **more: Any) -> Term | None:
            if source is None:
                return None
            operands = [self.read(x, _stretched(x, source), depth, narrow) for x in node.inputs]
            return Term(kind, node.outputs[0], layout, node, tuple(operands), **more)

        if node.op in ELEMENTWISE:
            return term("map", layout)
        if node.op == "iota":
            return term("count", layout)
        if node.op == "cumsum":  # Keras counts positions by summing ones.
            counted = term("count", layout)
            return counted if counted and constant(counted.operands[0]) is not None else None
        if node.op == "dot_general":
            return self._scores(node, layout) if self.is_wide(layout) else None
        if row := row_function(node):
            if node.op != row.name:
                return self._call(node, row, layout, depth)
            return term("row", self._reduced(node, layout), row=row, along=self.keys)
        return term("view", _viewed(node, layout, may_split=self.is_wide(layout)))

    def _call(self, node: Node, row: RowFunction, layout: Layout, depth: int) -> Term | None:
        """Its body tells which axis it runs along, and where vmap has put the others."""
        body = Graph.from_jaxpr(node.params["call_jaxpr"])
        makers = {value: inner for inner in body.nodes for value in inner.outputs}
        terms = walk([Reader(makers, self.axes, reads_all=True).read(body.outputs[0], layout)])
        inputs = {(term.value, term.layout) for term in terms if term.kind == "input"}
        layouts = dict(inputs)
        if len(inputs) != len(body.inputs) or layouts.keys() != set(body.inputs):
            return None
        pairs = zip(node.inputs, body.inputs, strict=True)
        operands = tuple(self.read(value, layouts[inner], depth) for value, inner in pairs)
        return Term("row", node.outputs[0], layout, node, operands, row, self.keys)

    def _reduced(self, node: Node, layout: Layout) -> Layout | None:
        """The layout of a reduction's operand, if it runs along the keys and nothing else."""
        shape, dims = shape_of(node.inputs[0]), sorted(node.params["axes"])
        keys = regroup(self.keys, [shape[dim] for dim in dims], may_split=False)
        if keys is None or having(Role.KEY, flat(layout)):
            return None
        kept = list(layout)
        for dim, factors in zip(dims, keys, strict=True):
            kept.insert(dim, factors)
        return tuple(kept)

    def _scores(self, node: Node, layout: Layout) -> Term | None:
        summed, batch = node.params["dimension_numbers"]
        free = iter(layout[len(batch[0]) :])
        sizes = [shape_of(node.inputs[0])[dim] for dim in summed[0]]
        features = tuple(whole(Role.FEATURE, (i,), size) for i, size in enumerate(sizes))
        operands = []
        for side, value in enumerate(node.inputs):
            known = dict(zip(batch[side], layout, strict=False))
            known |= zip(summed[side], features, strict=True)
            dims = range(len(shape_of(value)))
            operands.append(
                self._input(value, tuple(known[d] if d in known else next(free) for d in dims))
            )
        everything = {*self.keys, *self._queries}
        if self._queries and any(everything <= set(flat(term.layout)) for term in operands):
            return None  # It mixes arrays of scores, as across heads, and does not make them.
        return Term("product", node.outputs[0], layout, node, tuple(operands), along=flat(features))


def _is_plain(node: Node) -> bool:
    is_single = len(node.outputs) == 1 and not (node.eqn.effects or node.region or node.bodies)
    return is_single and unusual_shapes(node.eqn) is None


def _stretched(value: Any, layout: Layout) -> Layout:
    """The layout of an operand that may be a scalar, or have a size of 1 in some dimensions."""
    return tuple(() if size == 1 else layout[dim] for dim, size in enumerate(shape_of(value)))


def _viewed(node: Node, layout: Layout, *, may_split: bool) -> Layout | None:
    """The layout of the operand, if the node only renames axes."""
    if len(node.inputs) != 1:
        return None
    if node.op == "transpose":
        order = list(node.params["permutation"])
        return tuple(layout[order.index(dim)] for dim in range(len(order)))
    if node.op == "broadcast_in_dim":
        return tuple(layout[dim] for dim in node.params["broadcast_dimensions"])
    if node.op == "squeeze" or (node.op == "reshape" and node.params["dimensions"] is None):
        return regroup(flat(layout), shape_of(node.inputs[0]), may_split=may_split)
    return None
