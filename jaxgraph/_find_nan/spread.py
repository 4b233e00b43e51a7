"""The lowest tag among the numbers that each number of an operation's results depends on."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgraph._jax.equations import replay
from jaxgraph._jax.types import is_inexact, shape_of
from jaxgraph._primitives import ELEMENTWISE, LOOKUPS, MOVES, REDUCTIONS, AxisUse, Fate, axis_map

FINITE = np.int32(2**31 - 1)
"""The tag of a finite number."""

COPIES = frozenset({*MOVES, *LOOKUPS, "select_n", "dynamic_update_slice", "scatter"}) - {
    "convert_element_type"
}
"""Each number of their results is one of an operand's, so they can run on the tags instead."""

READS_ALL = (ELEMENTWISE | REDUCTIONS | {"dot_general"}) - COPIES
"""Each number of their results depends on some number of each operand."""

_WINDOW = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")


def inherited(eqn: JaxprEqn, operands: Sequence[Any], tags: Sequence[Any]) -> list[Any]:
    """For each result, tags that broadcast to it. `tags` has None for an operand that is finite."""
    name, params = eqn.primitive.name, eqn.params
    given = [tag for tag in tags if tag is not None]
    if not given:
        return [FINITE] * len(eqn.outvars)
    if name in ELEMENTWISE - COPIES:
        return [functools.reduce(jnp.minimum, given)]
    if name.startswith("cum"):
        return [lax.cummin(tags[0], params["axis"], params["reverse"])]
    if name.startswith("reduce_window_"):
        return [lax.reduce_window(tags[0], FINITE, lax.min, *(params[key] for key in _WINDOW))]
    if name in COPIES or name.startswith("scatter"):
        inputs = [
            x if not is_inexact(v) else jnp.full_like(x, FINITE, jnp.int32) if tag is None else tag
            for v, x, tag in zip(eqn.invars, operands, tags, strict=True)
        ]
        if name.startswith("scatter"):
            scatter = lax.scatter if name == "scatter" else lax.scatter_min
            whole, indices, updates = inputs
            return [
                scatter(whole, indices, updates, params["dimension_numbers"], mode=params["mode"])
            ]
        changes = {"fill_value": int(FINITE)} if name == "gather" else {}
        return list(replay(eqn, inputs, **changes))
    if (axes := axis_map(eqn)) is None:
        return [functools.reduce(jnp.minimum, map(jnp.min, given))] * len(eqn.outvars)
    rank = len(shape_of(eqn.outvars[0]))
    parts = (
        _along(tag, uses, rank) for tag, uses in zip(tags, axes, strict=True) if tag is not None
    )
    return [functools.reduce(jnp.minimum, parts)] * len(eqn.outvars)


def _along(tags: Any, uses: Sequence[AxisUse], rank: int) -> Any:
    """Any position on an axis that is not kept may feed any position of the result."""
    targets = [use.result for use in uses if use.fate is Fate.KEPT and use.result is not None]
    others = tuple(
        a for a, use in enumerate(uses) if use.fate is not Fate.KEPT or use.result is None
    )
    least = jnp.min(tags, others, initial=FINITE).transpose(np.argsort(targets).tolist())
    return jnp.expand_dims(least, [axis for axis in range(rank) if axis not in targets])
