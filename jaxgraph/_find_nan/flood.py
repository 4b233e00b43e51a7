"""Arrays that are NaN throughout, as most are soon after a fault. They take no memory or work."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgraph._core import Node
from jaxgraph._jax.types import Value, dtype_of, is_inexact, shape_of, size_of

from .ranking import MASK
from .spread import COPIES
from .tags import Tagged

# If any operand is NaN throughout, so is the result.
_SPREADING = {
    *("add", "add_any", "sub", "mul", "div", "dot_general", "reduce_sum", "convert_element_type"),
    *("abs", "neg", "square", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p"),
    *("logistic", "tanh", "erf", "erfc", "sin", "cos"),
}


class Flood(NamedTuple):
    """It stands for the array of this variable, in which all numbers have one tag."""

    variable: Value
    tags: int

    def lowest(self) -> int:
        return self.tags


def flooded(node: Node, operands: Sequence[Any], cotangent: int | None) -> list[Flood] | None:
    """The node's results, if they are sure to be floods. A trap gives its `cotangent`."""
    floods = [x.tags for x in operands if isinstance(x, Flood)]
    if not floods or not all(map(_can_be_flooded, node.outputs)):
        return None
    tag = min(floods)
    is_source = [isinstance(x, Flood) and x.tags == tag for x in operands]
    if node.op in _SPREADING:
        is_sure = cotangent is None or is_source[cotangent]
        is_sure &= all(x.lowest() >= tag for x in operands if isinstance(x, Tagged))
    else:
        pairs = zip(is_source, node.inputs, strict=True)
        is_sure = node.op in COPIES - {"gather"} and all(ok for ok, x in pairs if is_inexact(x))
    return [Flood(value, tag) for value in node.outputs] if is_sure else None


def drained(x: Tagged, variable: Value) -> Tagged | Flood:
    """Without its array, if that tells nothing."""
    is_uniform = isinstance(x.tags, int) and x.tags < MASK
    is_flood = is_uniform and _can_be_flooded(variable) and _is_nan(x.value)
    return Flood(variable, x.tags) if is_flood else x


def filled(x: Any) -> Any:
    """A flood with an array again. Anything else is returned as it is."""
    if not isinstance(x, Flood):
        return x
    return Tagged(jnp.full(shape_of(x.variable), jnp.nan, dtype_of(x.variable)), x.tags)


def _can_be_flooded(value: Value) -> bool:
    """Not every type of fewer bits has a NaN."""
    aval: Any = value.aval
    is_real = isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.floating)
    return is_real and aval.dtype.itemsize > 1 and size_of(value) > 0 and aval.sharding.mesh.empty


@jax.jit
def _is_nan(x: Any) -> Any:
    return jnp.isnan(x).all()
