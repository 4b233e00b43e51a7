"""A reading of a graph or body in which different spellings of one thing look alike."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgraph._analysis.folding import apart, fold
from jaxgraph._core import Graph, Node
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.subjaxprs import primal_of
from jaxgraph._jax.types import Value, aval_of, shape_of
from jaxgraph._primitives import IDENTITIES, VIEWS, Fate, axis_map

Axes = tuple[int | None, ...]

_MIRRORED = {"gt": "lt", "ge": "le"}
_SYNONYMS = {**_MIRRORED, "add_any": "add", "square": "pow", "integer_pow": "pow"}
# A match that saw through the last two would lose what they tell a derivative or a checkpoint.
_MAY_BE_VIEWS = (VIEWS | IDENTITIES | {"broadcast_in_dim"}) - {"stop_gradient", "name"}
# Whether a pattern has these depends on the types that it is traced with.
_INCIDENTAL = frozenset({"view", "convert_element_type", "reshape"})
# Every device rounds these alike.
_EXACT = frozenset({"add", "sub", "mul", "div", "neg", "sqrt"})


@dataclass(eq=False, slots=True, repr=False)
class Term:
    """One value: an "input", a "scalar", a constant "array", a "view" or an operation's result."""

    op: str
    shape: tuple[Any, ...]
    dtype: Any
    operands: tuple[Term, ...] = ()
    eqn: JaxprEqn | None = None
    index: int = 0
    """Which of the equation's results it is."""
    node: Node | None = None
    """The node that computes it, or the wrapper in which that happens."""
    value: Var | None = None
    """None inside a wrapper, where no edit can reach."""
    constant: Any = None
    inside: Term | None = None
    """For a wrapper, which only changes derivatives, the value that it passes on."""
    varies: bool = True
    base: Term = field(init=False)
    """What it is a view of, or else itself."""
    axes: Axes = field(init=False)
    """The axis of the base behind each axis; None for one that is broadcast or has size 1."""

    def __post_init__(self) -> None:
        self.base, self.axes = self, own_axes(self.shape)

    def views(self) -> Iterator[Term]:
        """Itself, and each view from there down to its base."""
        term = self
        while term.op == "view":
            yield term
            term = term.operands[0]
        yield term

    def __str__(self) -> str:
        if self.op == "scalar":
            return f"the constant {self.constant!s}"
        if self.eqn is None:
            return "an input" if self.op == "input" else "a constant array"
        return self.eqn.primitive.name


def own_axes(shape: Sequence[Any]) -> Axes:
    return tuple(None if size == 1 else axis for axis, size in enumerate(shape))


def spelling(eqn: JaxprEqn) -> str:
    """One name for all the primitives that a match takes for each other."""
    return _SYNONYMS.get(eqn.primitive.name, eqn.primitive.name)


def descent(term: Term, literal: bool = False) -> Iterator[Term]:
    """The term, and those below it down to the first that computes something."""
    while term.op in _INCIDENTAL and not literal:
        yield term
        term = term.operands[0]
    yield term


def core(term: Term, literal: bool = False) -> Term:
    while term.op in _INCIDENTAL and not literal:
        term = term.operands[0]
    return term


def is_step(term: Term, literal: bool) -> bool:
    """Whether it computes something itself."""
    return core(term, literal) is term and not term.inside


def root_op(term: Term, literal: bool) -> str:
    """What a term is indexed by."""
    term = core(term, literal)
    while term.inside:
        term = core(term.inside)
    return term.op


def ancestors(terms: Sequence[Term]) -> Iterator[Term]:
    """These terms and all that they are computed from, the nearest first."""
    queue, seen = list(terms), set(terms)
    for term in queue:
        yield term
        for operand in (*term.operands, term.inside):
            if operand and operand not in seen:
                seen.add(operand)
                queue.append(operand)


class Terms:
    """The term for each value of a graph. With `literal`, views and wrappers are operations."""

    def __init__(self, graph: Graph, literal: bool) -> None:
        self._literal = literal
        self._all: list[Term] = []
        self._folded: dict[Hashable, Any] = {}
        self.inputs = [_leaf(value, graph._fixed.get(value)) for value in graph.inputs]
        values = self._run(graph, self.inputs, None)
        results = (value for node in graph.nodes for value in node.eqn.outvars)
        defined = (*graph.inputs, *graph._closed_over, *results)
        self.of: dict[Var, Term] = {value: values[value] for value in defined}
        for value, term in self.of.items():
            term.value = value
        self.outputs = _terms(graph.outputs, values.read(graph.outputs))

    @cached_property
    def users(self) -> dict[Term, list[Term]]:
        users = defaultdict(list)
        for term in self._all:
            for operand in dict.fromkeys([*term.operands, *filter(None, [term.inside])]):
                users[operand].append(term)
        return users

    def _run(self, graph: Graph, inputs: Sequence[Term], wrapper: Node | None) -> Values:
        values = Values((v, _leaf(v, graph._fixed.get(v))) for v in graph._closed_over)
        values.write(graph.inputs, inputs)
        return values.run(graph.nodes, partial(self._apply, wrapper))

    def _apply(self, wrapper: Node | None, node: Node, given: list[Any]) -> list[Term]:
        eqn, owner, operands = node.eqn, wrapper or node, tuple(_terms(node.eqn.invars, given))
        varies = bool(eqn.effects) or any(term.varies for term in operands)
        results = [
            Term(node.op, *_type(value), operands, eqn, index, owner, varies=varies)
            for index, value in enumerate(eqn.outvars)
        ]
        if not (self._literal or eqn.effects):
            if (primal := primal_of(eqn)) is not None:
                body = Graph.from_jaxpr(primal)
                passed = self._run(body, operands, owner).read(body.outputs)
                for term, inside in zip(results, _terms(body.outputs, passed), strict=True):
                    term.inside = inside
            elif len(results) == 1:
                self._respell(results[0], node)
        self._all += results
        return results

    def _respell(self, term: Term, node: Node) -> None:
        operands, term.op = term.operands, spelling(node.eqn)
        if (view := _as_view(term, node.eqn)) is not None:
            source, axes = view
            term.op, term.operands, term.base = "view", (source,), source.base
            term.axes = tuple(None if axis is None else source.axes[axis] for axis in axes)
        elif not term.varies and (scalar := self._scalar(term, node)) is not None:
            term.op, term.constant = "scalar", scalar
        elif node.op in _MIRRORED:
            term.operands = operands[::-1]
        elif node.op in ("square", "integer_pow"):
            power = np.int32(node.params.get("y", 2))
            exponent = Term("scalar", (), power.dtype, constant=power, varies=False)
            term.operands = operands[0], exponent
        elif node.op == "stop_gradient" and operands[0].base.op == "reduce_max":
            # The shift in a softmax is stopped by some authors and some versions of JAX.
            term.inside = operands[0]

    def _scalar(self, term: Term, node: Node) -> Any:
        """Its value, if it is a cast of a scalar or arithmetic on floating ones."""
        scalars = [x.base.constant for x in term.operands if x.base.op == "scalar"]
        if not scalars or len(scalars) < len(term.operands):
            return None
        is_float = jnp.issubdtype(term.dtype, np.floating)
        is_cast = node.op == "convert_element_type" and np.isrealobj(scalars[0])
        if not (is_cast or (is_float and node.op in _EXACT)):
            return None
        key = (node.op, term.dtype, *((x.dtype, x.tobytes()) for x in scalars))
        if key not in self._folded:
            arrays = list(map(np.asarray, scalars))
            self._folded[key] = apart(lambda: np.asarray(fold(node, arrays)[0])[()])
        return self._folded[key] if is_float or self._folded[key] == scalars[0] else None


def _type(value: Value) -> tuple[tuple[Any, ...], Any]:
    return shape_of(value), getattr(aval_of(value), "dtype", None)


def _terms(values: Sequence[Value], given: Sequence[Any]) -> list[Term]:
    pairs = zip(values, given, strict=True)
    return [_leaf(value, x) if isinstance(value, Literal) else x for value, x in pairs]


def _leaf(value: Value, constant: Any) -> Term:
    shape, dtype = _type(value)
    if constant is None or isinstance(constant, jax.core.Tracer) or not isinstance(dtype, np.dtype):
        return Term("input", shape, dtype)
    if math.prod(shape) != 1:
        return Term("array", shape, dtype, constant=constant, varies=False)
    with np.errstate(all="ignore"):
        scalar = np.asarray(constant).astype(dtype).reshape(())[()]
    return Term("scalar", shape, dtype, constant=scalar, varies=False)


def _as_view(term: Term, eqn: JaxprEqn) -> tuple[Term, Axes] | None:
    """The operand whose elements it only rearranges, and that operand's axis behind each axis."""
    shape = term.shape
    if term.op == "max":  # as in jnp.max(initial=-inf)
        for floor, other in (term.operands, term.operands[::-1]):
            if floor.base.op == "scalar" and floor.base.constant == -np.inf:
                return (other, own_axes(shape)) if other.shape == shape else None
    if term.op not in _MAY_BE_VIEWS or len(term.operands) != 1:
        return None
    (source,) = term.operands
    if 0 in shape or source.dtype != term.dtype or eqn.params.get("sharding") is not None:
        return None
    if not (uses := axis_map(eqn)) or any(use.fate is Fate.MIXED for use in uses[0]):
        return None
    behind = {use.result: axis for axis, use in enumerate(uses[0]) if use.fate is Fate.KEPT}
    return source, tuple(map(behind.get, range(len(shape))))
