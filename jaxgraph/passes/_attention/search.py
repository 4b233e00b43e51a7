"""Finding the attention among a graph's own nodes, and the reasons to leave some alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from jax.extend.core import Literal, Var

from jaxgraph._analysis import Index, index
from jaxgraph._compose import ENCLOSING
from jaxgraph._core import Graph, Node
from jaxgraph._jax.equations import unusual_shapes
from jaxgraph._jax.subjaxprs import equations, primal_of
from jaxgraph._jax.types import shape_of, variables
from jaxgraph._primitives import CONTRACTIONS, ELEMENTWISE, REDUCTIONS
from jaxgraph.partition import Decline

from .axes import Axis, Role, SplitAxis, flat, having, regroup
from .reader import KnownDims, TermReader, row_function, weights_dims
from .terms import ScoreTerm, walk

_EXPONENTIALS = ("exp", "exp2")
# How many nodes may lie between an exponential and the matmul that is tried for it.
_NEAR = 32
_RANDOM = ("random_bits", "threefry2x32", "rng_bit_generator", "rng_uniform")


@dataclass(frozen=True, eq=False)
class Attention:
    # The matmul of the weights and the values.
    result: ScoreTerm
    # Which of its operands is the weights.
    side: int
    # All that it takes, in order, with any row statistics that are needed outside.
    terms: Sequence[ScoreTerm]
    # Those of the weights.
    axes: tuple[Axis, ...]
    # The nodes of masks and biases that it leaves outside, because others read them too.
    shared: frozenset[Node]
    # Of the graph or body that holds it.
    facts: Index

    @property
    def weights(self) -> ScoreTerm:
        return self.result.operands[self.side]

    @cached_property
    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(term.node for term in self.terms if term.node))


class AttentionFinder:
    """Fills `found`, and `declined` with the reason for each matmul that nearly is attention."""

    def __init__(self, graph: Graph) -> None:
        self.found: list[Attention] = []
        self.declined: dict[Node, str] = {}
        self._facts = index(graph)
        self._known: KnownDims = {}
        # For each value that may hold weights, how many nodes ago its exponential was taken.
        self._age: dict[Var, int] = {}
        for node in self._facts.live:
            if node.op == "dot_general":
                self._try(node)
            elif (age := self._age_of(node)) < _NEAR:
                self._age |= dict.fromkeys(node.outputs, age)

    def _age_of(self, node: Node) -> int:
        if node.op in _EXPONENTIALS or (primal_of(node.eqn) and _holds_softmax(node)):
            return 0
        if node.op in CONTRACTIONS or node.op in REDUCTIONS:
            return _NEAR
        ages = (self._age.get(value, _NEAR) for value in variables(node.eqn.invars))
        return 1 + min(ages, default=_NEAR)

    def _try(self, matmul: Node) -> None:
        for side, value in enumerate(matmul.inputs):
            if isinstance(value, Literal) or value not in self._age:
                continue
            verdict: Attention | Decline | None
            if (unusual := unusual_shapes(matmul.eqn)) is not None:
                verdict = Decline(unusual) if self._softmax_before(value) else None
            else:
                verdict = self._read(matmul, side)
            if isinstance(verdict, Attention):
                self.found.append(verdict)
                self.declined.pop(matmul, None)
                return
            if verdict is not None:
                self.declined[matmul] = verdict.reason

    def _read(self, matmul: Node, side: int) -> Attention | Decline | None:
        splits: dict[Axis, tuple[Axis, ...]] = {}
        opaque: set[Var] = set()
        shared: set[Node] = set()
        loss = None
        while True:
            try:
                dims = weights_dims(matmul, side, splits)
                reader = TermReader(self._facts, flat(dims), self._known, opaque)
                result = reader.weighted_sum(matmul, side, dims)
                needed = walk([result])
                statistics = list(self._statistics(reader, needed))
            except SplitAxis as split:
                splits[split.axis] = split.factors
                continue
            terms = walk([result, *statistics]) if statistics else needed
            if loss is None and (total := self._sum_across_rows(needed)):
                return Decline(f"{total} needs more than one row of its scores at a time")
            if not (reader.keys and any(map(_normalises, terms))):
                return self._near_miss(reader, terms) if loss is None else loss
            if self._has_dropout(terms):
                return Decline("it has dropout on its weights. Turn that off to run it in blocks")
            escaping = dict(self._escaping(reader, terms, result))
            if not escaping:
                return Attention(result, side, terms, reader.axes, frozenset(shared), self._facts)
            opaque.update(term.value for term in escaping)
            sides = walk(term for term in escaping if not term.has_scores)
            shared.update(term.node for term in sides if term.node)
            if users := [user for term, user in escaping.items() if term.has_scores]:
                where = f"by {users[-1]}" if users[-1] else "as an output"
                loss = Decline(
                    f"its weights or scores are also needed {where}, so they must exist in "
                    "full. Leave that use out; for a gradient, apply the backend before jax.grad"
                )

    def _statistics(self, reader: TermReader, terms: Sequence[ScoreTerm]) -> Iterator[ScoreTerm]:
        """Reductions of the scores that the weights do not need, as when the sum divides later."""
        seen = {term.node for term in terms}
        pending = [(t.value, t.dims) for t in terms if t.has_scores and reader.is_wide(t.dims)]
        for value, dims in pending:
            for node in self._facts.live_users(value):
                if node in seen or len(node.outputs) != 1:
                    continue
                seen.add(node)
                shape = shape_of(result := node.outputs[0])
                if node.op in ELEMENTWISE and shape == shape_of(value):
                    pending.append((result, dims))
                elif _gives_statistic(node):
                    rows = [axis for axis in flat(dims) if axis.role != Role.KEY]
                    if (rest := regroup(rows, shape, may_split=False)) is not None:
                        yield reader.read(result, rest)

    def _escaping(
        self, reader: TermReader, terms: Sequence[ScoreTerm], result: ScoreTerm
    ) -> Iterator[tuple[ScoreTerm, Node | None]]:
        """The terms whose whole array is needed and cannot be given, and a node that reads it."""
        inside = {term.node for term in terms}
        inputs = {x.value: t.node for t in terms for x in t.operands if x.kind == "input"}
        rows = set(reader.axes) - set(reader.keys)
        for term in terms:
            if term.node is None or term is result:
                continue
            if term.value in inputs:
                yield term, inputs[term.value]
                continue
            users = self._facts.users(term.value)
            user = next((x for x in users if x not in inside and x in self._facts.live), None)
            if user or term.value in self._facts.returned:
                is_statistic = term.has_scores and set(flat(term.dims)) == rows
                if not is_statistic:
                    yield term, user

    def _has_dropout(self, terms: Sequence[ScoreTerm]) -> bool:
        weights: set[ScoreTerm] = set()
        for term in terms:
            if _normalises(term) or not weights.isdisjoint(term.operands):
                weights.add(term)
        others = (x for t in weights if t.kind == "map" for x in t.operands if x not in weights)
        pending = [
            term.value
            for term in walk(x for x in others if not x.has_scores)
            if term.kind == "input" and having(Role.KEY, flat(term.dims))
        ]
        return any(
            e.primitive.name in _RANDOM for n in self._nearby(pending) for e in equations(n.eqn)
        )

    def _sum_across_rows(self, terms: Sequence[ScoreTerm]) -> Node | None:
        """The sum of a softmax along another axis, which comes back to the weights as an input."""
        inside = {term.node for term in terms}
        sums = {
            node
            for term in terms
            for node in (self._facts.users(term.value) if term.has_scores else ())
            if node.op == "reduce_sum" and node not in inside and _is_exponential(term)
        }
        inputs = [term.value for term in terms if term.kind == "input"]
        return next((node for node in self._nearby(inputs) if node in sums), None) if sums else None

    def _near_miss(self, reader: TermReader, terms: Sequence[ScoreTerm]) -> Decline | None:
        """Why a matmul of softmax weights is not taken. None for any other matmul."""
        wide = [t.value for t in terms if t.kind == "input" and reader.is_wide(t.dims)]
        producers = list(filter(None, map(self._facts.producer, wide)))
        after = [n for n in producers if self._softmax_before(n.outputs[0])]
        has_softmax = any(_normalises(term, needs_scores=False) for term in terms)
        for node in after or (producers if has_softmax else []):
            if node._maker in ENCLOSING:
                return Decline(f"its scores cross the edge of {node}")
            if node.region:
                return Decline(f"{node} has its scores. List 'attention' before that backend")
            if primal_of(node.eqn) and not row_function(node):
                return Decline(f"{node} has a custom derivative, which is fixed to one shape")
            if after or any(n.op == "dot_general" for n in self._nearby(node.outputs)):
                return Decline(f"{node} needs more than one row of its scores at a time")
        return None

    def _softmax_before(self, value: Var) -> bool:
        nodes = self._nearby([value]) if value in self._age else []
        ops = {e.primitive.name for node in nodes for e in equations(node.eqn)}
        return "reduce_max" in ops and not ops.isdisjoint(_EXPONENTIALS)

    def _nearby(self, values: Sequence[Var]) -> list[Node]:
        """The nearest nodes that these values come from, back to matmuls."""
        return self._facts.ancestors(
            values, lambda node: not (node.op in CONTRACTIONS or node.bodies), _NEAR + len(values)
        )


def _gives_statistic(node: Node) -> bool:
    function = row_function(node)
    return function.name != "softmax" if function else node.op in REDUCTIONS


def _holds_softmax(node: Node) -> bool:
    ops = {eqn.primitive.name for eqn in equations(node.eqn)}
    return "reduce_sum" in ops and not ops.isdisjoint(_EXPONENTIALS)


def _normalises(term: ScoreTerm, needs_scores: bool = True) -> bool:
    """Whether this is the sum in a softmax over the keys."""
    if term.kind != "row" or (needs_scores and not term.has_scores):
        return False
    return term.op in ("softmax", "logsumexp") or (
        term.op == "reduce_sum" and _is_exponential(term.operands[0])
    )


def _is_exponential(term: ScoreTerm, steps: int = 6) -> bool:
    """Whether it is one, but for casts, masks and factors."""
    passes_on = term.kind == "view" or term.op in ("convert_element_type", "select_n", "mul")
    return term.op in _EXPONENTIALS or (
        passes_on and steps > 0 and any(_is_exponential(x, steps - 1) for x in term.operands)
    )
