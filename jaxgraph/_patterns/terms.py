"""A reading of one level of a graph in which different spellings of one thing look alike."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jaxgraph._core import Graph, Node
from jaxgraph._jax.calls import is_plain_jit
from jaxgraph._jax.subjaxprs import primal_of
from jaxgraph._jax.types import Value, aval_of

Axes = tuple[int | None, ...]

_MIRRORED = {"gt": "lt", "ge": "le"}
# NumPy rounds these as XLA does.
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
}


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


class Terms:
    """The term for each value of a level. With `literal`, views and wrappers are operations."""

    def __init__(self, level: Graph, literal: bool) -> None:
        self._literal = literal
        self._all: list[Term] = []
        self.of: dict[Var, Term] = {}
        for value in (*level.inputs, *level._closed_over):
            self.of[value] = term = _leaf(value, level._fixed.get(value))
            term.value = value
        for node in level.nodes:
            results = self._apply(node.eqn, _read(node.eqn.invars, self.of), node)
            for value, term in zip(node.eqn.outvars, results, strict=True):
                self.of[value], term.value = term, value
        self.inputs = _read(level.inputs, self.of)
        self.outputs = _read(level.outputs, self.of)

    @cached_property
    def users(self) -> dict[Term, list[Term]]:
        users = defaultdict(list)
        for term in self._all:
            for operand in dict.fromkeys([*term.operands, *filter(None, [term.inside])]):
                users[operand].append(term)
        return users

    def _inline(self, closed: ClosedJaxpr, operands: Sequence[Term], node: Node) -> list[Term]:
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.invars, operands, strict=True))
        known |= {v: _leaf(v, x) for v, x in zip(jaxpr.constvars, closed.consts, strict=True)}
        for eqn in jaxpr.eqns:
            inputs = _read(eqn.invars, known)
            if is_plain_jit(eqn):
                results = self._inline(eqn.params["jaxpr"], inputs, node)
            else:
                results = self._apply(eqn, inputs, node)
            known.update(zip(eqn.outvars, results, strict=True))
        return _read(jaxpr.outvars, known)

    def _apply(self, eqn: JaxprEqn, operands: list[Term], node: Node) -> list[Term]:
        varies = bool(eqn.effects) or any(term.varies for term in operands)
        name, inputs = eqn.primitive.name, tuple(operands)
        results = [
            Term(name, *_type(value), inputs, eqn, index, node, varies=varies)
            for index, value in enumerate(eqn.outvars)
        ]
        if not (self._literal or eqn.effects):
            if (primal := primal_of(eqn)) is not None:
                for term, inside in zip(results, self._inline(primal, inputs, node), strict=True):
                    term.inside = inside
            elif len(results) == 1:
                _respell(results[0], eqn)
        self._all += results
        return results


def _type(value: Value) -> tuple[tuple[Any, ...], Any]:
    aval = aval_of(value)
    return getattr(aval, "shape", ()), getattr(aval, "dtype", None)


def _read(values: Sequence[Value], known: dict[Var, Term]) -> list[Term]:
    return [_leaf(v, v.val) if isinstance(v, Literal) else known[v] for v in values]


def _leaf(value: Value, constant: Any) -> Term:
    shape, dtype = _type(value)
    if constant is None or isinstance(constant, jax.core.Tracer) or not isinstance(dtype, np.dtype):
        return Term("input", shape, dtype)
    if math.prod(shape) != 1:
        return Term("array", shape, dtype, constant=constant, varies=False)
    with np.errstate(all="ignore"):
        scalar = np.asarray(constant).astype(dtype).reshape(())[()]
    return Term("scalar", shape, dtype, constant=scalar, varies=False)


def _respell(term: Term, eqn: JaxprEqn) -> None:
    op, operands = term.op, term.operands
    if (view := _as_view(term, eqn)) is not None:
        source, axes = view
        term.op, term.operands, term.base = "view", (source,), source.base
        term.axes = tuple(None if axis is None else source.axes[axis] for axis in axes)
    elif not term.varies and (scalar := _fold(term)) is not None:
        term.op, term.constant = "scalar", scalar
    elif op in _MIRRORED:
        term.op, term.operands = _MIRRORED[op], operands[::-1]
    elif op == "add_any":
        term.op = "add"
    elif op in ("square", "integer_pow"):
        power = np.int32(eqn.params.get("y", 2))
        exponent = Term("scalar", (), power.dtype, constant=power, varies=False)
        term.op, term.operands = "pow", (operands[0], exponent)
    elif op == "stop_gradient" and operands[0].base.op == "reduce_max":
        # The shift in a softmax is stopped by some authors and some versions of JAX.
        term.inside = operands[0]


def _as_view(term: Term, eqn: JaxprEqn) -> tuple[Term, Axes] | None:
    """The operand whose elements it only rearranges, and that operand's axis behind each axis."""
    params, shape = eqn.params, term.shape
    if term.op == "max":  # as in jnp.max(initial=-inf)
        for floor, other in (term.operands, term.operands[::-1]):
            if floor.base.op == "scalar" and floor.base.constant == -np.inf:
                return (other, own_axes(shape)) if other.shape == shape else None
    if len(term.operands) != 1 or 0 in shape or params.get("sharding") is not None:
        return None
    (source,) = term.operands
    match term.op:
        case "transpose":
            return source, tuple(map(int, params["permutation"]))
        case "broadcast_in_dim":
            behind = {int(to): axis for axis, to in enumerate(params["broadcast_dimensions"])}
            return source, tuple(map(behind.get, range(len(shape))))
        case "reshape" | "squeeze" | "copy" | "pvary" | "convert_element_type":
            kept = [axis for axis, size in enumerate(source.shape) if size != 1]
            same = [source.shape[axis] for axis in kept] == [size for size in shape if size != 1]
            transposes = term.op == "reshape" and params["dimensions"] is not None
            if same and source.dtype == term.dtype and not transposes:
                return source, tuple(None if size == 1 else kept.pop(0) for size in shape)
    return None


def _fold(term: Term) -> Any:
    bases = [operand.base for operand in term.operands]
    if not (bases and all(base.op == "scalar" for base in bases)):
        return None
    scalars = [base.constant for base in bases]
    is_float = jnp.issubdtype(term.dtype, np.floating)
    with np.errstate(all="ignore"):
        if term.op == "convert_element_type" and np.isrealobj(scalars[0]):
            converted = np.asarray(scalars[0]).astype(term.dtype)[()]
            return converted if is_float or converted == scalars[0] else None
        if is_float and term.op in _FOLDS and all(base.dtype == term.dtype for base in bases):
            return _FOLDS[term.op](*scalars)
    return None
