"""Telling whether an equation treats all rows alike, each by itself.

The code is traced for two numbers of rows, so the axes of rows are those whose sizes differ.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2
    expm1 floor ge gt imag integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul ne
    neg nextafter not or population_count pow real reduce_precision rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient
    sub tan tanh xor""".split()  # noqa: SIM905
)
REDUCING = frozenset({"reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"})
_ALONG_NO_AXIS = ELEMENTWISE | {
    *("broadcast_in_dim", "squeeze", "transpose", "stack", "bitcast_convert_type"),
    *("random_bits", "sharding_constraint", "reshard", "device_put", "name", "pvary"),
}
_CALLS = ("jit", "cond", "while", "remat2", "custom_jvp_call", "custom_vjp_call", "closed_call")


def _row_axes(few: Any, many: Any) -> set[int]:
    """The axes of rows in a variable, given its twin from the other trace."""
    sizes = zip(getattr(few.aval, "shape", ()), getattr(many.aval, "shape", ()), strict=False)
    return {axis for axis, (a, b) in enumerate(sizes) if a != b}


def mixes_rows(few: JaxprEqn, many: JaxprEqn) -> bool:
    """Whether a row's result may depend on its position or on other rows. Bodies are not read."""
    name = few.primitive.name
    inputs = list(map(_row_axes, few.invars, many.invars))
    outputs = list(map(_row_axes, few.outvars, many.outvars))
    if name in _ALONG_NO_AXIS or name in _CALLS or not any(inputs + outputs):
        return False
    if name == "reshape":
        # Flattening rows is fine before a reduction. Whatever else works along them is caught.
        return few.params["dimensions"] is not None or not inputs[0] == outputs[0] == {0}
    spans = _spans(few)
    if spans is None:
        return True
    pairs = zip(inputs or outputs, spans, strict=False)
    return any(not axes.isdisjoint(span) for axes, span in pairs)


def first_mixer(few: Jaxpr, many: Jaxpr) -> str | None:
    """The name of an operation, at any depth, that mixes rows."""
    for small, large in zip(few.eqns, many.eqns, strict=False):
        if small.primitive is not large.primitive or mixes_rows(small, large):
            return small.primitive.name
        bodies = zip(jaxprs_in_params(small.params), jaxprs_in_params(large.params), strict=True)
        if name := next(filter(None, (first_mixer(*pair) for pair in bodies)), None):
            return name
    return None


def _spans(eqn: JaxprEqn) -> Sequence[Iterable[int]] | None:
    """For each operand, the axes along which the equation works. None if that is unknown."""
    name, params = eqn.primitive.name, eqn.params
    if name.startswith(("reduce_", "argm")) and "axes" in params:
        return [params["axes"]]
    if name.startswith("cum") or name == "split":
        return [[params["axis"]]]
    if name in ("sort", "concatenate", "iota"):
        return [[params["dimension"]]] * max(len(eqn.invars), 1)
    if name == "rev":
        return [params["dimensions"]]
    if name == "dot_general":
        return list(params["dimension_numbers"][0])
    if name == "pad":
        return [[axis for axis, padding in enumerate(params["padding_config"]) if any(padding)]]
    if name == "gather":
        return [params["dimension_numbers"].start_index_map]
    if name.startswith("scatter"):
        return [params["dimension_numbers"].scatter_dims_to_operand_dims]
    if name in ("slice", "dynamic_slice", "dynamic_update_slice"):
        part = eqn.invars[1] if name == "dynamic_update_slice" else eqn.outvars[0]
        sizes = zip(eqn.invars[0].aval.shape, part.aval.shape, strict=True)  # type: ignore[attr-defined]
        return [[axis for axis, (whole, size) in enumerate(sizes) if whole != size]]
    return None
