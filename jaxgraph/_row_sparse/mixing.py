"""Telling whether code treats all rows alike, each by itself.

The code is traced for two numbers of rows, so the axes of rows are those whose sizes differ.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn

from jaxgraph._jax.subjaxprs import is_call, subjaxprs
from jaxgraph._jax.types import Value, shape_of
from jaxgraph._primitives import PLACEMENTS, Fate, axis_map

# They have no axis map, but work along no axis. What a branch or a loop does is in its bodies.
_ALONG_NO_AXIS = PLACEMENTS | {"bitcast_convert_type", "random_bits", "cond", "while"}


def mixes_rows(few: JaxprEqn, many: JaxprEqn) -> bool:
    """Whether a row's result may depend on its position or on other rows. Bodies are not read."""
    name = few.primitive.name
    inputs = list(map(_row_axes, few.invars, many.invars))
    outputs = list(map(_row_axes, few.outvars, many.outvars))
    if name in _ALONG_NO_AXIS or is_call(few) or not any(inputs + outputs):
        return False
    if name == "reshape":
        # Flattening rows is fine before a reduction. Whatever else works along them is caught.
        return few.params["dimensions"] is not None or not inputs[0] == outputs[0] == {0}
    if name == "iota":
        return few.params["dimension"] in outputs[0]
    return any(_works_along(eqn, inputs, outputs[0] if outputs else set()) for eqn in (few, many))


def check_elementwise(f: Callable[[Array], Array], row_shape: tuple[int, ...], dtype: Any) -> None:
    """Refuse a function that cannot be applied to the stored rows alone."""
    with jax.ensure_compile_time_eval():
        of_zero = jnp.asarray(f(jnp.zeros((1, *row_shape), dtype)))
        if isinstance(of_zero, jax.core.Tracer):
            raise ValueError(
                "f depends on a traced value, so it is unknown whether f(0) is 0. "
                "Use the operators of RowSparse for the traced part."
            )
        if of_zero.shape != (1, *row_shape):
            raise ValueError(f"f must be elementwise, but turned one row into {of_zero.shape}.")
        if jnp.any(of_zero != 0):
            raise ValueError("f(0) is not 0, so the result is dense. Apply f to .todense().")
    stand_ins = (jax.ShapeDtypeStruct((rows, *row_shape), dtype) for rows in (2, 3))
    if name := _first_mixer(*(jax.make_jaxpr(f)(x).jaxpr for x in stand_ins)):
        raise ValueError(f"f must be elementwise, but applies {name} along rows. Use .todense().")


def _row_axes(few: Value, many: Value) -> set[int]:
    """The axes of rows in a variable, given its twin from the other trace."""
    sizes = zip(shape_of(few), shape_of(many), strict=False)
    return {axis for axis, (a, b) in enumerate(sizes) if a != b}


def _works_along(eqn: JaxprEqn, operand_axes: Sequence[set[int]], result_axes: set[int]) -> bool:
    if not (operands := axis_map(eqn)):  # It is opaque, or counts positions.
        return True
    return any(
        use.fate not in (Fate.KEPT, Fate.STRETCHED) and (axis in axes or use.result in result_axes)
        for uses, axes in zip(operands, operand_axes, strict=True)
        for axis, use in enumerate(uses)
    )


def _first_mixer(few: Jaxpr, many: Jaxpr) -> str | None:
    """The name of an operation, at any depth, that mixes rows."""
    for small, large in zip(few.eqns, many.eqns, strict=False):
        if small.primitive is not large.primitive or mixes_rows(small, large):
            return small.primitive.name
        bodies = zip(subjaxprs(small), subjaxprs(large), strict=True)
        if name := next(filter(None, (_first_mixer(*pair) for pair in bodies)), None):
            return name
    return None
