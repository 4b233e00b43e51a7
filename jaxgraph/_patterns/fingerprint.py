"""Keys that are equal only for parameters, bodies and derivative rules that do the same."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxgraph._jax.calls import is_plain_jit
from jaxgraph._jax.equations import replay
from jaxgraph._jax.subjaxprs import close, primal_of
from jaxgraph._jax.types import Value, aval_of


def of_array(array: Any) -> Hashable:
    """Compares bits, so that -0.0 is not 0.0 and a NaN is itself."""
    dtype = getattr(array, "dtype", None)
    if isinstance(array, jax.core.Tracer | jax.Ref) or not isinstance(dtype, np.dtype | None):
        return id(array)
    array = np.asarray(array)
    return array.dtype, array.shape, array.tobytes()


def of_params(eqn: JaxprEqn, *, derivatives: bool = True) -> dict[str, Hashable]:
    if (primal := primal_of(eqn)) is not None:
        rule = _of_derivative(eqn) if derivatives else None
        return {"function": _of_jaxpr(primal, derivatives=False), "derivative": rule}
    params: Mapping[str, Any] = {"jaxpr": eqn.params["jaxpr"]} if is_plain_jit(eqn) else eqn.params
    return {name: _of_param(value, derivatives) for name, value in params.items()}


def _of_param(value: Any, derivatives: bool) -> Hashable:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _of_jaxpr(close(value), derivatives)
    if isinstance(value, tuple | list):
        return tuple(_of_param(item, derivatives) for item in value)
    if isinstance(value, np.ndarray | jax.Array):
        return of_array(value)
    if isinstance(value, int | float | complex | np.generic) and (value != value or value == 0):
        return repr(complex(value))  # As in `of_array`. A gather fills with NaN by default.
    return value if isinstance(value, Hashable) else id(value)


def _of_jaxpr(closed: ClosedJaxpr, derivatives: bool) -> Hashable:
    jaxpr = closed.jaxpr
    defined = [*jaxpr.constvars, *jaxpr.invars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)]
    number = {value: position for position, value in enumerate(defined)}

    def read(values: list[Value]) -> Hashable:
        return tuple(of_array(v.val) if isinstance(v, Literal) else number[v] for v in values)

    steps = tuple(
        (eqn.primitive, read(eqn.invars), *of_params(eqn, derivatives=derivatives).items())
        for eqn in jaxpr.eqns
    )
    return tuple(map(of_array, closed.consts)), steps, read(jaxpr.outvars)


def _of_derivative(eqn: JaxprEqn) -> Hashable:
    """A rule is a Python closure, so only tracing it shows what it does."""
    avals = [aval_of(value) for value in eqn.invars]
    first = eqn.params.get("num_consts", 0)
    moving = [i for i in range(first, len(avals)) if jnp.issubdtype(avals[i].dtype, jnp.inexact)]

    def pull_back(*operands: Any) -> Any:
        def call(*values: Any) -> Any:
            given = dict(zip(moving, values, strict=True))
            results = replay(eqn, [given.get(i, x) for i, x in enumerate(operands)])
            return [y for y in results if jnp.issubdtype(y.dtype, jnp.inexact)]

        results, back = jax.vjp(call, *(operands[i] for i in moving))
        return back(results)

    try:
        types = [aval.update(weak_type=False) for aval in avals]
        return _of_jaxpr(jax.make_jaxpr(pull_back)(*types), derivatives=False)
    except Exception:  # A rule may refuse to be used. Then it is like no other.
        return object()
