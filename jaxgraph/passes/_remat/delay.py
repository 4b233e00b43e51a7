"""Keeping a recomputation in the backward pass, where XLA honours no barrier."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Var

from jaxgraph._jax.fence import fenced
from jaxgraph._jax.subjaxprs import equations, subjaxprs
from jaxgraph._primitives import CONVOLUTION


def after_cotangents(
    pull_back: Callable[[Sequence[Any]], Sequence[Any]],
    forward: Jaxpr,
    inputs: Sequence[Any],
    moving: Sequence[int],
    cotangents: Sequence[Any],
) -> Sequence[Any]:
    """`pull_back(inputs)`, which runs `forward` again and gives the gradients at `moving`."""
    if not any(e.primitive.name == CONVOLUTION for eqn in forward.eqns for e in equations(eqn)):
        return fenced(lambda: pull_back(inputs), _count(cotangents[:1]))
    # A branch saves more memory, but in one a convolution's gradient is many times slower.
    roots = _roots(forward)
    results = pull_back(_after(cotangents, inputs, roots))
    # Left alone, XLA puts off the weights' gradients, and keeps all that they need until then.
    return _after(results, results, [roots[i] for i in moving])


def _count(arrays: Sequence[Any]) -> Any:
    """A number that depends on all the arrays. It is at least zero, which XLA cannot tell."""
    return sum(jnp.count_nonzero(jnp.ravel(x)[:2]) for x in arrays)


def _after(first: Sequence[Any], arrays: Sequence[Any], held: Sequence[bool]) -> list[Any]:
    """The arrays, with those that are `held` in a form that XLA cannot have before `first`."""
    always = _count(first) >= 0
    return [
        jax.lax.select(always, x, jax.lax.full_like(x, 0)) if holds else x
        for x, holds in zip(arrays, held, strict=True)
    ]


def _roots(jaxpr: Jaxpr) -> list[bool]:
    """Marks a few inputs on which all the work depends. To hold back weights would copy them."""
    inputs, late = set(jaxpr.invars), set()
    for eqn in jaxpr.eqns:
        operands = [value for value in eqn.invars if isinstance(value, Var)]
        candidates = [value for value in operands if value in inputs]
        if subjaxprs(eqn):
            late.update(candidates)
        elif late.isdisjoint(operands):
            late.update(candidates[:1])
        if not late.isdisjoint(operands):
            late.update(eqn.outvars)
    return [value in late for value in jaxpr.invars]
