"""Finding the attention in one level of a graph, and the reasons to leave some alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from jax.extend.core import Literal, Var

from jaxgraph._core import Graph, Node
from jaxgraph._jax.equations import unusual_shapes
from jaxgraph._jax.subjaxprs import equations, primal_of
from jaxgraph._jax.types import shape_of
from jaxgraph._primitives import CONTRACTIONS, ELEMENTWISE
from jaxgraph.partition import Decline

from .axes import Axis, Role, Split, flat, having, regroup
from .rowwise import row_function
from .terms import Reader, Term, walk, weights_layout

_EXPONENTIALS = ("exp", "exp2")
# How many nodes may lie between an exponential and the product that is tried for it.
_REACH = 32
_RANDOM = ("random_bits", "threefry2x32", "rng_bit_generator", "rng_uniform")


@dataclass(frozen=True, eq=False)
class Attention:
    # The product of the weights and the values.
    result: Term
    # Which of its operands is the weights.
    side: int
    # All that it takes, in order, with any row statistics that are needed outside.
    terms: Sequence[Term]
    # Those of the weights.
    axes: tuple[Axis, ...]
    # The nodes of masks and biases that it leaves outside, because others read them too.
    shared: frozenset[Node]

    @cached_property
    def nodes(self) -> list[Node]:
        return list(dict.fromkeys(term.node for term in self.terms if term.node))


class Search:
    """Fills `found`, and `declined` with the reason for each product that nearly is attention."""

    def __init__(self, level: Graph) -> None:
        self.level = level
        self.found: list[Attention] = []
        self.declined: dict[Node, str] = {}
        self.live: set[Node] = set()
        self._makers = {value: node for node in level.nodes for value in node.outputs}
        self._returned = {value for value in level.outputs if not isinstance(value, Literal)}
        self._readers: dict[Var, list[Node]] = defaultdict(list)
        for node in reversed(level.nodes):
            if node.eqn.effects or any(
                v in self._returned or self._readers[v] for v in node.outputs
            ):
                self.live.add(node)
                for value in variables(node):
                    self._readers[value].append(node)
        # For each value that may hold weights, how many nodes ago its exponential was taken.
        self._age: dict[Var, int] = {}
        for node in filter(self.live.__contains__, level.nodes):
            if node.op == "dot_general":
                self._try(node)
            elif (age := self._age_of(node)) < _REACH:
                self._age |= dict.fromkeys(node.outputs, age)

    def _age_of(self, node: Node) -> int:
        if node.op in _EXPONENTIALS or (primal_of(node.eqn) and _holds_softmax(node)):
            return 0
        if node.op in CONTRACTIONS or (
            node.op.startswith("reduce_") and node.op not in ELEMENTWISE
        ):
            return _REACH
        return 1 + min((self._age.get(value, _REACH) for value in variables(node)), default=_REACH)

    def _try(self, product: Node) -> None:
        for side, value in enumerate(product.inputs):
            if isinstance(value, Literal) or value not in self._age:
                continue
            verdict: Attention | Decline | None
            if (unusual := unusual_shapes(product.eqn)) is not None:
                verdict = Decline(unusual) if self._softmax_before(value) else None
            else:
                verdict = self._read(product, side)
            if isinstance(verdict, Attention):
                self.found.append(verdict)
                self.declined.pop(product, None)
                return
            if verdict is not None:
                self.declined[product] = verdict.reason

    def _read(self, product: Node, side: int) -> Attention | Decline | None:
        splits: dict[Axis, tuple[Axis, ...]] = {}
        opaque: set[Var] = set()
        shared: set[Node] = set()
        loss = None
        while True:
            try:
                layout = weights_layout(product, side, splits)
                reader = Reader(self._makers, flat(layout), opaque)
                result = reader.weighted_sum(product, side, layout)
                terms = walk([result, *self._statistics(reader, walk([result]))])
            except Split as split:
                splits[split.axis] = split.factors
                continue
            if loss is None and (total := self._sum_across_rows(walk([result]))):
                return Decline(f"{total} needs more than one row of its scores at a time")
            if not (reader.keys and any(map(_normalises, terms))):
                return self._near_miss(reader, terms) if loss is None else loss
            if self._has_dropout(terms):
                return Decline("it has dropout on its weights. Turn that off to run it in blocks")
            escaping = dict(self._escaping(reader, terms, result))
            if not escaping:
                return Attention(result, side, terms, reader.axes, frozenset(shared))
            opaque.update(term.value for term in escaping)
            sides = walk(term for term in escaping if not term.has_scores)
            shared.update(term.node for term in sides if term.node)
            if users := [user for term, user in escaping.items() if term.has_scores]:
                loss = Decline(
                    f"its weights or scores are also needed {users[-1]}, so they must exist in "
                    "full. Leave that use out; for a gradient, apply the backend before jax.grad"
                )

    def _statistics(self, reader: Reader, terms: Sequence[Term]) -> Iterator[Term]:
        """Reductions of the scores that the weights do not need, as when the sum divides later."""
        seen = {term.node for term in terms}
        pending = [(t.value, t.layout) for t in terms if t.has_scores and reader.is_wide(t.layout)]
        for value, layout in pending:
            for node in self._readers[value]:
                if node in seen or len(node.outputs) != 1:
                    continue
                seen.add(node)
                shape = shape_of(result := node.outputs[0])
                if node.op in ELEMENTWISE and shape == shape_of(value):
                    pending.append((result, layout))
                elif (row := row_function(node)) and row.name != "softmax":
                    rows = [axis for axis in flat(layout) if axis.role != Role.KEY]
                    if (rest := regroup(rows, shape, may_split=False)) is not None:
                        yield reader.read(result, rest)

    def _escaping(
        self, reader: Reader, terms: Sequence[Term], result: Term
    ) -> Iterator[tuple[Term, str]]:
        """The terms whose whole array is needed and cannot be given, and who needs it."""
        inside = {term.node for term in terms}
        inputs = {x.value: t.node for t in terms for x in t.operands if x.kind == "input"}
        rows = set(reader.axes) - set(reader.keys)
        for term in terms:
            if term.node is None or term is result:
                continue
            is_statistic = term.has_scores and set(flat(term.layout)) == rows
            outside = [node for node in self._readers[term.value] if node not in inside]
            if term.value in inputs:
                yield term, f"by {inputs[term.value]}"
            elif not is_statistic and (outside or term.value in self._returned):
                yield term, f"by {outside[-1]}" if outside else "as an output"

    def _has_dropout(self, terms: Sequence[Term]) -> bool:
        weights: set[Term] = set()
        for term in terms:
            if _normalises(term) or not weights.isdisjoint(term.operands):
                weights.add(term)
        others = (x for t in weights if t.kind == "map" for x in t.operands if x not in weights)
        pending = [
            term.value
            for term in walk(x for x in others if not x.has_scores)
            if term.kind == "input" and having(Role.KEY, flat(term.layout))
        ]
        return any(
            e.primitive.name in _RANDOM for n in self._before(pending) for e in equations(n.eqn)
        )

    def _sum_across_rows(self, terms: Sequence[Term]) -> Node | None:
        """The sum of a softmax along another axis, which comes back to the weights as an input."""
        exponentials = {t.value for t in terms if t.node and t.has_scores and _is_exponential(t)}
        before = self._before([term.value for term in terms if term.kind == "input"])
        inside = {term.node for term in terms}
        sums = (node for node in before if node.op == "reduce_sum" and node not in inside)
        return next((node for node in sums if not exponentials.isdisjoint(variables(node))), None)

    def _near_miss(self, reader: Reader, terms: Sequence[Term]) -> Decline | None:
        """Why a product of softmax weights is not taken. None for any other product."""
        wide = [t.value for t in terms if t.kind == "input" and reader.is_wide(t.layout)]
        makers = [self._makers[value] for value in wide if value in self._makers]
        after = [n for n in makers if self._softmax_before(n.outputs[0])]
        has_softmax = any(_normalises(term, needs_scores=False) for term in terms)
        for node in after or (makers if has_softmax else []):
            if node.region:
                return Decline(f"{node} has its scores. List 'attention' before that backend")
            if primal_of(node.eqn) and not row_function(node):
                return Decline(f"{node} has a custom derivative, which is fixed to one shape")
            if after or any(n.op == "dot_general" for n in self._before(node.outputs)):
                return Decline(f"{node} needs more than one row of its scores at a time")
        return None

    def _softmax_before(self, value: Var) -> bool:
        nodes = self._before([value]) if value in self._age else []
        ops = {e.primitive.name for node in nodes for e in equations(node.eqn)}
        return "reduce_max" in ops and not ops.isdisjoint(_EXPONENTIALS)

    def _before(self, values: Sequence[Var]) -> list[Node]:
        """The nearest nodes that these values come from, back to products."""
        nodes = list(dict.fromkeys(self._makers[v] for v in values if v in self._makers))
        for node in nodes:
            if (
                len(nodes) < _REACH + len(values)
                and node.op not in CONTRACTIONS
                and not node.bodies
            ):
                makers = dict.fromkeys(self._makers.get(value) for value in variables(node))
                nodes += [maker for maker in makers if maker and maker not in nodes]
        return nodes


def variables(node: Node) -> list[Var]:
    return [value for value in node.inputs if not isinstance(value, Literal)]


def _holds_softmax(node: Node) -> bool:
    ops = {eqn.primitive.name for eqn in equations(node.eqn)}
    return "reduce_sum" in ops and not ops.isdisjoint(_EXPONENTIALS)


def _normalises(term: Term, needs_scores: bool = True) -> bool:
    """Whether this is the sum in a softmax over the keys."""
    if term.kind != "row" or (needs_scores and not term.has_scores):
        return False
    return term.op in ("softmax", "logsumexp") or (
        term.op == "reduce_sum" and _is_exponential(term.operands[0])
    )


def _is_exponential(term: Term, steps: int = 6) -> bool:
    """Whether it is one, but for casts, masks and factors."""
    passes_on = term.kind == "view" or term.op in ("convert_element_type", "select_n", "mul")
    return term.op in _EXPONENTIALS or (
        passes_on and steps > 0 and any(_is_exponential(x, steps - 1) for x in term.operands)
    )
