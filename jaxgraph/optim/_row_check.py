"""Refusing an optimizer that would give wrong numbers on just some rows of a table."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.types import Value, aval_of
from jaxgraph._row_sparse import REDUCING, mixes_rows

# What a value is computed from: the gradients, or the parameters and state.
_GRADIENT, _HELD = frozenset({"gradient"}), frozenset({"held"})


def check_row_wise(update: Callable[..., Any], some: Sequence[Any], every: Sequence[Any]) -> Jaxpr:
    """Trace `update(grads, state, params)` for some rows and for every row, and compare.

    The two must be the same program, must treat all rows alike, and may reduce over rows only
    what the gradient feeds. Returns the one for every row.
    """
    small, large = (jax.make_jaxpr(update)(*arguments).jaxpr for arguments in (some, every))
    grads = len(jax.tree.leaves(some[0]))
    _compare(small, large, [_GRADIENT] * grads + [_HELD] * (len(small.invars) - grads))
    return large


def _compare(small: Jaxpr, large: Jaxpr, inputs: Sequence[frozenset[str]]) -> list[frozenset[str]]:
    sources = dict(zip(reversed(small.invars), reversed(inputs), strict=False))

    def sources_of(value: Value) -> frozenset[str]:
        return sources.get(value, frozenset()) if isinstance(value, Var) else frozenset()

    if list(map(_summary, small.eqns)) != list(map(_summary, large.eqns)):
        _refuse("depends on the number of rows in a table, as a mean or a test of its size does")
    for few, many in zip(small.eqns, large.eqns, strict=True):
        operands = list(map(sources_of, few.invars))
        bodies = list(zip(jaxprs_in_params(few.params), jaxprs_in_params(many.params), strict=True))
        results = [_compare(*pair, operands) for pair in bodies]
        merged = frozenset().union(*operands)
        if mixes_rows(few, many):
            name = few.primitive.name
            if name not in REDUCING and not _is_inner_product(few):
                _refuse(f"applies {name} along the rows, as freezing a row by its number does")
            if merged == _HELD:
                _refuse(f"takes a {name} over a whole table, as a trust ratio does")
        outputs = results[0] if few.primitive.name == "jit" else [merged] * len(few.outvars)
        sources.update(zip(few.outvars, outputs, strict=True))
    return list(map(sources_of, small.outvars))


def _summary(eqn: JaxprEqn) -> tuple[Any, ...]:
    literals = (np.asarray(x.val).tobytes() for x in eqn.invars if isinstance(x, Literal))
    return eqn.primitive.name, *literals


def _is_inner_product(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "dot_general" and not aval_of(eqn.outvars[0]).shape


def _refuse(fault: str) -> NoReturn:
    raise GraphError(
        f"The optimizer in optim.lazy at {short(current_line())} {fault}, so it cannot run on "
        "some rows alone. Give the tables a row-wise optimizer with optax.partition, or use "
        "sparse.Trainer."
    )
