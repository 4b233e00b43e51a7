"""Refusing an optimizer that would give wrong numbers on just some rows of a table."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxgraph._errors import GraphError
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.subjaxprs import subjaxprs
from jaxgraph._jax.types import shape_of
from jaxgraph._primitives import REDUCTIONS
from jaxgraph._row_sparse import mixes_rows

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
    if list(map(_summary, small.eqns)) != list(map(_summary, large.eqns)):
        _refuse("depends on the number of rows in a table, as a mean or a test of its size does")
    twins = iter(large.eqns)

    def check(few: JaxprEqn, given: list[Any]) -> list[frozenset[str]]:
        many, operands, name = next(twins), _sources(given), few.primitive.name
        bodies = zip(subjaxprs(few), subjaxprs(many), strict=True)
        results = [_compare(*pair, operands) for pair in bodies]
        merged = frozenset().union(*operands)
        if mixes_rows(few, many):
            if not _is_reduction(few, many):
                _refuse(f"applies {name} along the rows, as freezing a row by its number does")
            if merged == _HELD:
                _refuse(f"takes a {name} over a whole table, as a trust ratio does")
        return results[0] if name == "jit" else [merged] * len(few.outvars)

    values = Values(zip(reversed(small.invars), reversed(inputs), strict=False))
    return _sources(values.run(small.eqns, check).read(small.outvars))


def _sources(given: Sequence[Any]) -> list[frozenset[str]]:
    """A literal or a closed-over array has none."""
    return [x if isinstance(x, frozenset) else frozenset() for x in given]


def _summary(eqn: JaxprEqn) -> tuple[Any, ...]:
    literals = (np.asarray(x.val).tobytes() for x in eqn.invars if isinstance(x, Literal))
    return eqn.primitive.name, *literals


def _is_reduction(few: JaxprEqn, many: JaxprEqn) -> bool:
    """A sum or an extreme, an inner product, or a sum into a fixed number of bins."""
    name = few.primitive.name
    if name == "scatter-add":
        return shape_of(few.outvars[0]) == shape_of(many.outvars[0])
    return name in REDUCTIONS or (name == "dot_general" and not shape_of(few.outvars[0]))


def _refuse(fault: str) -> NoReturn:
    raise GraphError(
        f"The optimizer in optim.lazy at {short(current_line())} {fault}, so it cannot run on "
        "some rows alone. Give the tables a row-wise optimizer with optax.partition, or use "
        "sparse.Trainer."
    )
