"""The values of an attention with their axes named, and what a block computes each from."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from jaxgraph._analysis import Index
from jaxgraph._analysis.softmax import is_float_cast, match_softmax
from jaxgraph._core import Node

from .axes import Axis, Dims

TermKind: TypeAlias = Literal["input", "literal", "count", "view", "map", "row", "matmul"]


class RowFunction(NamedTuple):
    """One of JAX's functions with a custom derivative that work on a whole row at a time."""

    name: str
    # Takes the axes to work along, and then the operands. A reduction drops those axes.
    apply: Callable[..., Any]


@dataclass(eq=False, slots=True)
class ScoreTerm:
    kind: TermKind
    value: Any
    dims: Dims
    node: Node | None = None
    operands: tuple[ScoreTerm, ...] = ()
    # The axes that a matmul or a row term runs along.
    along: tuple[Axis, ...] = ()
    # What a row term calls, unless its node is a plain reduction.
    function: RowFunction | None = None
    has_scores: bool = field(init=False)

    def __post_init__(self) -> None:
        self.has_scores = self.kind == "matmul" or any(x.has_scores for x in self.operands)

    @property
    def op(self) -> str:
        return self.function.name if self.function else self.node.op if self.node else self.kind


def walk(roots: Iterable[ScoreTerm]) -> list[ScoreTerm]:
    """Each term once, after its operands."""
    seen: dict[ScoreTerm, None] = {}
    _visit(roots, seen)
    return list(seen)


def _visit(terms: Iterable[ScoreTerm], seen: dict[ScoreTerm, None]) -> None:
    for term in terms:
        if term not in seen:
            _visit(term.operands, seen)
            seen[term] = None


def bare(term: ScoreTerm, *, casts: bool = False) -> ScoreTerm:
    """Without the views around it and, if asked, the casts between floating types."""
    while term.kind == "view" or (casts and term.node and is_float_cast(term.node)):
        (term,) = term.operands
    return term


def constant(term: ScoreTerm) -> Any:
    """The scalar that fills the term's array, if that is plain to see."""
    term = bare(term)
    return term.value.val if term.kind == "literal" and not term.dims else None


def logits_of(
    weights: ScoreTerm, facts: Index, *, casts: bool, scalar: Callable[[ScoreTerm], Any] = constant
) -> ScoreTerm | None:
    """`x`, if the weights are exactly `softmax(x)` along the keys.

    `scalar` reads the constant that fills a term.
    """
    weights = bare(weights, casts=casts)
    if weights.op == "softmax":
        return bare(weights.operands[0], casts=casts) if len(weights.operands) == 1 else None
    terms = walk([weights])

    def number(value: Any) -> Any:
        return next((scalar(term) for term in terms if term.value is value), None)

    softmax = weights.node and match_softmax(facts, weights.node, casts=casts, number=number)
    if not softmax:
        return None
    # A term reduces only along the keys, and a value has a term for each way that it is read. So
    # the axes line up if each has exactly one.
    logits = [term for term in terms if term.value is softmax.logits]
    nodes = [term.node for term in terms if term.node in softmax.nodes]
    is_aligned = len(logits) == 1 and len(nodes) == len(set(nodes)) == len(softmax.nodes)
    return bare(logits[0], casts=casts) if is_aligned else None
