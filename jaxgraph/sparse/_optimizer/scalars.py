"""Numbers that are the same for every row, such as the learning rate of the current step."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jaxgraph._jax.interpreter import Values


@dataclass(frozen=True, eq=False)
class Expression:
    function: Callable[..., Any]
    operands: tuple[Scalar, ...]


# A number if it is known while tracing. Otherwise it is computed in each step, from the scalars
# of the optimizer's own graph.
Scalar: TypeAlias = float | Var | Expression


def is_known(x: object) -> bool:
    return not isinstance(x, Var | Expression)


def equals(x: Scalar, number: float) -> bool:
    return is_known(x) and x == number


def add(a: Scalar, b: Scalar) -> Scalar:
    return b if equals(a, 0) else a if equals(b, 0) else _apply(operator.add, a, b)


def multiply(a: Scalar, b: Scalar) -> Scalar:
    if equals(a, 0) or equals(b, 0):
        return 0.0
    return b if equals(a, 1) else a if equals(b, 1) else _apply(operator.mul, a, b)


def power(a: Scalar, exponent: float) -> Scalar:
    return a if exponent == 1 else _apply(lambda x: raise_to(x, exponent), a)


def choose(index: Scalar, *cases: Scalar) -> Scalar:
    if all(case is cases[0] or case == cases[0] for case in cases):
        return cases[0]
    return Expression(_select, (index, *cases))


def minus_one(x: Scalar) -> Scalar:
    """`x - 1`, without ever adding the one: float32 would lose a weight decay of 1e-8 beside it."""
    if isinstance(x, Expression) and x.function is _select:
        return choose(x.operands[0], *map(minus_one, x.operands[1:]))
    if isinstance(x, Expression) and x.function is operator.add:
        first, second = sorted(x.operands, key=is_known, reverse=True)
        return add(minus_one(first), second)
    return add(x, -1.0)


def raise_to(x: Any, exponent: float) -> Any:
    """`x ** exponent`, by roots and division where they do, which are several times faster."""
    if exponent < 0:
        return 1 / raise_to(x, -exponent)
    if exponent == 0.5 and not isinstance(x, np.generic):
        return jnp.sqrt(x)
    return x if exponent == 1 else x**exponent


def evaluate(x: Scalar, shared: Values) -> Any:
    if isinstance(x, Expression):
        return x.function(*(evaluate(operand, shared) for operand in x.operands))
    return jnp.reshape(shared[x], ()) if isinstance(x, Var) else x


def _apply(function: Callable[..., Any], *operands: Any) -> Scalar:
    if all(map(is_known, operands)):
        with np.errstate(all="ignore"):
            return function(*(np.asarray(x + 0.0)[()] for x in operands)).item()
    return Expression(function, operands)


def _select(index: Any, *cases: Any) -> Any:
    return jnp.select([index == number for number in range(len(cases))], list(cases))
