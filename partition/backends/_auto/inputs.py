"""Made-up inputs on which a model's results are finite and depend on all of its work."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxgraph._core import Graph

from .._nodes import CONVOLUTION, PRODUCTS, VIEWS, shape_of

_KEEP_SCALE = (*VIEWS, "broadcast_in_dim", "slice", "dynamic_slice", "split", "unstack", "pad")


def attempts(graph: Graph) -> Iterator[list[jax.Array]]:
    """Inputs for the graph, each set tamer than the one before.

    Floats are positive, as variances and rates must be. Operands of products are signed, and
    scaled so that a deep network neither overflows nor fades. Ids and masks are 0 or 1, which
    any table has; all ones masks no row out, and all zeros fits a table of one row.
    """
    jaxpr = graph.jaxpr.jaxpr
    scales: dict[Var, float] = {}
    origins: dict[Var, Var | None] = {
        **dict.fromkeys(jaxpr.constvars),
        **{v: v for v in jaxpr.invars},
    }
    _find_scales(jaxpr, origins, scales)
    for signed, ones in ((True, 0.75), (True, 1.0), (False, 1.0), (False, 0.0)):
        rng = np.random.default_rng(0)
        yield [_array(rng, v.aval, scales.get(v), signed, ones) for v in graph.inputs]


def cotangents(results: list[Any]) -> list[jax.Array]:
    rng = np.random.default_rng(1)
    return [_array(rng, result, 1.0, True, 1.0) for result in results]


def _array(
    rng: np.random.Generator, aval: Any, scale: float | None, signed: bool, ones: float
) -> jax.Array:
    if jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        return jnp.zeros(aval.shape, aval.dtype)
    uniform = rng.random(aval.shape, np.float32)
    if not jnp.issubdtype(aval.dtype, jnp.inexact):
        values = uniform < ones
    elif scale is None:
        values = 0.25 + 0.75 * uniform
    else:
        values = (uniform - 0.5) * math.sqrt(12) * scale if signed else (uniform + 0.5) * scale**2
    return jax.device_put(np.asarray(values, aval.dtype))


def _find_scales(jaxpr: Jaxpr, origins: dict[Var, Var | None], scales: dict[Var, float]) -> None:
    """`origins` gives the input that a value is a view of, or None for a closed-over array."""
    for eqn in jaxpr.eqns:
        known = {
            position: origins[value]
            for position, value in enumerate(eqn.invars)
            if not isinstance(value, Literal) and value in origins
        }
        if eqn.primitive.name in _KEEP_SCALE and 0 in known:
            origins.update(dict.fromkeys(eqn.outvars, known[0]))
        elif eqn.primitive.name in PRODUCTS and known:
            # Real weights have their scale already. Two inputs share the work of having one.
            scale = 1.0 if None in known.values() else _terms(eqn) ** (-0.5 / len(known))
            for value in filter(None, known.values()):
                scales[value] = min(scale, scales.get(value, 1.0))
        for body in jaxprs_in_params(eqn.params):
            skipped = len(eqn.invars) - len(body.invars)
            passed = {v: known[i] for i, v in enumerate(body.invars, skipped) if i in known}
            _find_scales(body, passed, scales)


def _terms(eqn: JaxprEqn) -> int:
    """How many products are summed into each number of the result."""
    numbers, shape = eqn.params["dimension_numbers"], shape_of(eqn.invars[1])
    axes = numbers.rhs_spec[1:] if eqn.primitive.name == CONVOLUTION else numbers[0][1]
    return max(math.prod(shape[axis] for axis in axes), 1)
