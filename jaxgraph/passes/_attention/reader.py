"""Reading backwards from the matmul with the values: what each weight is computed from.

An array is *wide* if it runs over both queries and keys. Each node that makes a wide array becomes
a term that a block can compute its own part of. So do the row statistics of wide arrays. Anything
else is an input. No spelling is assumed: whatever the terms are, a block computes the same.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import Literal, Var

from jaxgraph._analysis import Index, index
from jaxgraph._core import Graph, Node
from jaxgraph._jax.equations import unusual_shapes
from jaxgraph._jax.types import dtype_of, shape_of
from jaxgraph._primitives import ELEMENTWISE, REDUCTIONS, VIEWS, AxisUse, Fate, axis_map

from .axes import Axis, Dims, Role, flat, having, regroup, whole
from .sharing import operation_of
from .terms import RowFunction, ScoreTerm, TermKind, constant, walk

# Beyond these, an array is an input, which costs memory and nothing else.
_MAX_DEPTH, _MAX_NARROW_STEPS = 96, 12

_ROW_FUNCTIONS = (
    RowFunction("softmax", lambda axes, x, where=None: jax.nn.softmax(x, axes, where)),
    RowFunction("logsumexp", lambda axes, x, where=None: jax.nn.logsumexp(x, axes, where=where)),
)

_KINDS: dict[str, TermKind] = {
    **dict.fromkeys([*VIEWS, "broadcast_in_dim"], "view"),
    **dict.fromkeys(ELEMENTWISE, "map"),
    **dict.fromkeys(REDUCTIONS, "row"),
    **dict.fromkeys(["iota", "cumsum"], "count"),  # Keras counts positions by summing ones.
    "dot_general": "matmul",
}

# The dims of the operands of each operation that has been read, since layers repeat.
KnownDims: TypeAlias = dict[Hashable, list[Dims] | None]


def weights_dims(matmul: Node, side: int, splits: Mapping[Axis, tuple[Axis, ...]]) -> Dims:
    def factors(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return flat(tuple(factors(splits[x]) if x in splits else (x,) for x in axes))

    uses, dims = _uses(matmul), []
    for dim, size in enumerate(shape_of(matmul.inputs[side])):
        if uses[side][dim].fate is Fate.CONTRACTED:
            dims.append(whole(Role.KEY, (dim,), size))
        elif uses[side][dim] in uses[1 - side]:
            dims.append(whole(Role.BATCH, (dim,), size))
        else:  # The longest axis of queries goes last, where it is cut into blocks.
            dims.append(whole(Role.QUERY, (size, dim), size))
    return tuple(map(factors, dims))


class TermReader:
    """Makes terms of one graph's values. `axes` are those of the weights."""

    def __init__(
        self,
        facts: Index,
        axes: tuple[Axis, ...],
        known: KnownDims,
        opaque: Collection[Var] = (),
        *,
        reads_all: bool = False,
    ) -> None:
        self.axes, self.keys = axes, having(Role.KEY, axes)
        self._queries = having(Role.QUERY, axes)
        self._facts, self._known, self._opaque, self._reads_all = facts, known, opaque, reads_all
        self._terms: dict[tuple[Var, Dims], ScoreTerm] = {}

    def weighted_sum(self, matmul: Node, side: int, dims: Dims) -> ScoreTerm:
        """The term of a matmul whose operand on this side is the weights."""
        uses, values = _uses(matmul), matmul.inputs[1 - side]
        named = dict(zip(uses[side], dims, strict=True))
        for dim, (use, size) in enumerate(zip(uses[1 - side], shape_of(values), strict=True)):
            named.setdefault(use, whole(Role.FEATURE, (dim,), size))
        operands = (
            self.read(matmul.inputs[side], dims),
            _input(values, tuple(named[use] for use in uses[1 - side])),
        )
        (result,) = matmul.outputs
        kept = tuple(named[AxisUse(Fate.KEPT, dim)] for dim in range(len(shape_of(result))))
        return ScoreTerm(
            "matmul", result, kept, matmul, operands[::-1] if side else operands, self.keys
        )

    def is_wide(self, dims: Dims) -> bool:
        roles = {axis.role for factors in dims for axis in factors}
        return Role.KEY in roles and (Role.QUERY in roles or not self._queries)

    def read(self, value: Any, dims: Dims, depth: int = 0, narrow: int = 0) -> ScoreTerm:
        if (node := self._facts.producer(value)) is None or value in self._opaque:
            return _input(value, dims)
        if (term := self._terms.get((value, dims))) is None:
            is_wide = self._reads_all or self.is_wide(dims)
            narrow = 0 if is_wide else narrow + 1
            if depth < _MAX_DEPTH and narrow < _MAX_NARROW_STEPS and _is_plain(node):
                term = self._expand(node, dims, depth + 1, narrow)
            if not (term and (is_wide or any(map(self._comes_from_wide, term.operands)))):
                term = _input(value, dims)
            self._terms[value, dims] = term
        return term

    def _comes_from_wide(self, term: ScoreTerm) -> bool:
        return term.node is not None or self.is_wide(term.dims)

    def _expand(self, node: Node, dims: Dims, depth: int, narrow: int) -> ScoreTerm | None:
        function = row_function(node)
        kind: TermKind | None = "row" if function else _KINDS.get(node.op)
        if kind is None or (sources := self._sources(node, dims)) is None:
            return None
        if kind == "matmul":
            operands = tuple(map(_input, node.inputs, sources))
            along = tuple(sorted(having(Role.FEATURE, flat(sources[0]))))
        else:
            pairs = zip(node.inputs, sources, strict=True)
            operands = tuple(self.read(x, to, depth, 0 if function else narrow) for x, to in pairs)
            along = self.keys if kind == "row" else ()
        if kind == "count" and operands and constant(operands[0]) is None:
            return None
        return ScoreTerm(kind, node.outputs[0], dims, node, operands, along, function)

    def _sources(self, node: Node, dims: Dims) -> list[Dims] | None:
        """The dims of the operands. None if a block cannot compute its own part of the result."""
        types = [value.aval for value in (*node.eqn.invars, *node.eqn.outvars)]
        key = operation_of(node.eqn), *types, dims, self.axes
        if key not in self._known:
            self._known[key] = None if unusual_shapes(node.eqn) else self._follow(node, dims)
        return self._known[key]

    def _follow(self, node: Node, dims: Dims) -> list[Dims] | None:
        match node.op:
            case "iota" | "cumsum":
                return [dims] * len(node.inputs)
            case "reshape":
                return self._before_reshape(node, dims)
            case "dot_general":
                return self._before_scores(node, dims) if self.is_wide(dims) else None
            case "custom_jvp_call":
                return self._before_call(node, dims)
        is_reduction = node.op in REDUCTIONS
        return self._before_reduction(node, dims) if is_reduction else _operand_dims(node, dims)

    def _before_reshape(self, node: Node, dims: Dims) -> list[Dims] | None:
        """`axis_map` loses axes that are split or merged. Their factors can still be followed."""
        if node.params["dimensions"] is not None:
            return None
        source = regroup(flat(dims), shape_of(node.inputs[0]), may_split=self.is_wide(dims))
        return None if source is None else [source]

    def _before_reduction(self, node: Node, dims: Dims) -> list[Dims] | None:
        """None unless it runs along the keys and nothing else."""
        keys = regroup(self.keys, _summed_sizes(node), may_split=False)
        if keys is None or having(Role.KEY, flat(dims)):
            return None
        return _operand_dims(node, dims, keys)

    def _before_call(self, node: Node, dims: Dims) -> list[Dims] | None:
        """Its body tells which axis it runs along, and where vmap has put the others."""
        body = Graph.from_jaxpr(node.params["call_jaxpr"])
        reader = TermReader(index(body), self.axes, self._known, reads_all=True)
        terms = walk([reader.read(body.outputs[0], dims)])
        inputs = {(term.value, term.dims) for term in terms if term.kind == "input"}
        found = dict(inputs)
        is_read = len(inputs) == len(body.inputs) and found.keys() == set(body.inputs)
        return [found[value] for value in body.inputs] if is_read else None

    def _before_scores(self, node: Node, dims: Dims) -> list[Dims] | None:
        sizes = enumerate(_summed_sizes(node))
        features = tuple(whole(Role.FEATURE, (pair,), size) for pair, size in sizes)
        sources = _operand_dims(node, dims, features)
        everything = {*self.keys, *self._queries}
        if self._queries and any(everything <= set(flat(source)) for source in sources or ()):
            return None  # It mixes arrays of scores, as across heads, and does not make them.
        return sources


def _input(value: Any, dims: Dims) -> ScoreTerm:
    return ScoreTerm("literal" if isinstance(value, Literal) else "input", value, dims)


def _is_plain(node: Node) -> bool:
    return len(node.outputs) == 1 and not (node.eqn.effects or node.region or node.bodies)


def _uses(node: Node) -> Sequence[Sequence[AxisUse]]:
    uses = axis_map(node.eqn)
    assert uses is not None
    return uses


def _summed(uses: Sequence[AxisUse]) -> list[int]:
    """The axes of an operand that are reduced or contracted, in an order that operands share."""
    gone = [dim for dim, use in enumerate(uses) if use.fate in (Fate.REDUCED, Fate.CONTRACTED)]
    return sorted(gone, key=lambda dim: uses[dim].pair or 0)


def _summed_sizes(node: Node) -> list[int]:
    return [shape_of(node.inputs[0])[dim] for dim in _summed(_uses(node)[0])]


def _operand_dims(node: Node, dims: Dims, summed: Dims = ()) -> list[Dims] | None:
    """From those of the result, and of what it sums over. None if the node mixes an axis."""
    operands = []
    for uses in _uses(node):
        if any(use.fate is Fate.MIXED for use in uses):
            return None
        named = [
            dims[x.result] if x.fate is Fate.KEPT and x.result is not None else () for x in uses
        ]
        for dim, factors in zip(_summed(uses) if summed else (), summed, strict=True):
            named[dim] = factors
        operands.append(tuple(named))
    return operands


def row_function(node: Node) -> RowFunction | None:
    """A custom derivative is traced for one shape, so a block must call the function again. That
    is right only if this node is JAX's own function, and no other with the same values."""
    if node.op != "custom_jvp_call" or len(node.outputs) != 1:
        return None
    if any(dtype_of(mask) != np.bool_ for mask in node.inputs[1:]):
        return None
    known = _definitions(jax.config.jax_softmax_custom_jvp)  # type: ignore[attr-defined]
    return known.get(_definition(node))


def _definition(node: Node) -> str:
    """The function's name, file and line."""
    return node.params["call_jaxpr"].jaxpr.debug_info.func_src_info


@cache
def _definitions(_setting: bool) -> dict[str, RowFunction]:
    scores = np.ones(2, np.float32)
    return {
        _definition(node): function
        for function in _ROW_FUNCTIONS
        for node in Graph.from_jaxpr(jax.make_jaxpr(partial(function.apply, (0,)))(scores)).nodes
        if node.op == "custom_jvp_call"
    }
