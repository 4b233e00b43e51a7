"""Telling that two pieces of a program do the same, so that layers can share their planning."""

from collections.abc import Hashable, Iterable

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgraph._jax.types import Value, dtype_of

from .index import Index

# How many nodes back two values are compared.
_MAX_DEPTH = 64


def operation_of(eqn: JaxprEqn) -> Hashable:
    """Equal only for equations that give the same results for the same operands.

    A custom derivative is known by where its function is defined, which is enough for JAX's own.
    """
    if eqn.primitive.name == "scatter-add":  # Its name says what its jaxpr does.
        return eqn.primitive, eqn.ctx, *(x for x in eqn.params.items() if x[0] != "update_jaxpr")
    if eqn.primitive.name != "custom_jvp_call":
        return eqn.primitive, eqn.ctx, *eqn.params.items()
    body = eqn.params["call_jaxpr"]
    ends = (*body.jaxpr.invars, *body.jaxpr.outvars)
    source = body.jaxpr.debug_info.func_src_info
    return eqn.ctx, source, structure_of(body.eqns, ends), *map(id, body.consts)


def structure_of(eqns: Iterable[JaxprEqn], values: Iterable[Value]) -> Hashable:
    """Equal only if the equations do the same, with these values in the same places among them."""
    numbers: dict[Var, int] = {}

    def place(value: Value) -> Hashable:
        return (
            _bits(value) if isinstance(value, Literal) else numbers.setdefault(value, len(numbers))
        )

    steps = tuple((operation_of(eqn), *map(place, (*eqn.invars, *eqn.outvars))) for eqn in eqns)
    return steps, tuple(map(place, values)), tuple(value.aval for value in numbers)


def _bits(literal: Literal) -> Hashable:
    return literal.aval, np.asarray(literal.val).tobytes()  # so that -0.0 is not 0.0


def is_copy(eqn: JaxprEqn) -> bool:
    """Whether each result is the operand in the same place. Checkpoints put in such nodes."""
    if eqn.primitive.name == "reduce_precision":
        own = jnp.finfo(dtype_of(eqn.outvars[0]))
        return eqn.params["exponent_bits"] >= own.nexp and eqn.params["mantissa_bits"] >= own.nmant
    return eqn.primitive.name in ("optimization_barrier", "name", "copy")


class SameValues:
    """Proves two values of one graph equal, as when a backward pass computes one again."""

    def __init__(self, facts: Index, equal_inputs: Iterable[tuple[Var, Var]] = ()) -> None:
        self._facts, self._first = facts, dict(equal_inputs)
        self._known: dict[tuple[Var, Var], bool] = {}

    def __call__(self, a: Value, b: Value, depth: int = 0) -> bool:
        a, b = self._original(a), self._original(b)
        if a is b:
            return True
        if isinstance(a, Literal) or isinstance(b, Literal):
            return isinstance(a, Literal) and isinstance(b, Literal) and _bits(a) == _bits(b)
        if (a, b) not in self._known:
            self._known[a, b] = a.aval == b.aval and depth < _MAX_DEPTH and self._alike(a, b, depth)
        return self._known[a, b]

    def _alike(self, a: Var, b: Var, depth: int) -> bool:
        first, second = self._facts.producer(a), self._facts.producer(b)
        if not (first and second) or first.eqn.effects or first.op == "rng_uniform":
            return False
        return (
            first.eqn.outvars.index(a) == second.eqn.outvars.index(b)
            and len(first.inputs) == len(second.inputs)
            and operation_of(first.eqn) == operation_of(second.eqn)
            and all(self(x, y, depth + 1) for x, y in zip(first.inputs, second.inputs, strict=True))
        )

    def _original(self, value: Value) -> Value:
        while (node := self._facts.producer(value)) and is_copy(node.eqn):
            value = node.eqn.invars[node.eqn.outvars.index(value)]  # type: ignore[arg-type]
        return self._first.get(value, value) if isinstance(value, Var) else value
