"""What is known of each primitive. One that is not listed is opaque, which is always safe."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxgraph._jax.subjaxprs import equations
from jaxgraph._jax.types import shape_of, size_of

from . import axes
from .axes import AxisMap, AxisRule, Fate, as_axes

CONVOLUTION = "conv_general_dilated"


def terms_per_result(eqn: JaxprEqn) -> Any:
    """How many products a matmul or convolution sums into each number of its result."""
    numbers, shape = eqn.params["dimension_numbers"], shape_of(eqn.invars[1])
    summed = numbers.rhs_spec[1:] if eqn.primitive.name == CONVOLUTION else numbers[0][1]
    return math.prod(shape[axis] for axis in summed)


def _free(eqn: JaxprEqn) -> int:
    return 0


def _per_result(eqn: JaxprEqn) -> Any:
    return size_of(eqn.outvars[0])


def _per_operand(eqn: JaxprEqn) -> Any:
    return size_of(eqn.invars[0])


def _per_update(eqn: JaxprEqn) -> Any:
    return size_of(eqn.invars[2])


def _per_window(eqn: JaxprEqn) -> Any:
    return size_of(eqn.outvars[0]) * math.prod(eqn.params["window_dimensions"])


def _multiply_adds(eqn: JaxprEqn) -> Any:
    return 2 * size_of(eqn.outvars[0]) * terms_per_result(eqn)


def _convolution_flops(eqn: JaxprEqn) -> Any:
    """A transposed convolution, such as a gradient, puts zeros between and around the numbers of
    its input. Those are not work: each number meets each weight at most once."""
    numbers, spread = eqn.params["dimension_numbers"], math.prod(eqn.params["lhs_dilation"])
    places = math.prod(shape_of(eqn.outvars[0])[axis] for axis in numbers.out_spec[2:])
    filled = math.prod(shape_of(eqn.invars[0])[axis] for axis in numbers.lhs_spec[2:])
    if isinstance(places, int) and isinstance(filled, int) and filled * spread < places:
        return _multiply_adds(eqn) * filled // places
    return _multiply_adds(eqn) // spread


class Traits(NamedTuple):
    axes: AxisRule | None = None
    flops: Callable[[JaxprEqn], Any] = _free
    tags: frozenset[str] = frozenset()
    names_axes: str | None = None
    """The parameter that holds an axis or a list of axes."""
    per_axis: tuple[str, ...] = ()
    """The parameters that have an entry for each axis."""


def _group(names: str, rule: AxisRule | None, flops: Any, tags: str = "", **more: Any) -> Any:
    return dict.fromkeys(names.split(), Traits(rule, flops, frozenset(tags.split()), **more))


def _pointwise(names: str, tags: str = "", flops: Any = _per_result) -> Any:
    return _group(names, axes.elementwise, flops, f"elementwise {tags}")


def _along(names: str, param: str, flops: Any, tags: str = "") -> Any:
    return _group(names, axes.along(param), flops, tags, names_axes=param)


def _dropping(names: str, param: str, fate: Fate, flops: Any, tags: str = "") -> Any:
    return _group(names, axes.dropping(param, fate), flops, tags, names_axes=param)


_WINDOWS = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
_SLICE = ("start_indices", "limit_indices", "strides")

TABLE: dict[str, Traits] = {
    **_pointwise(
        """abs acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp complex
        conj cos cosh digamma div erf erf_inv erfc exp exp2 expm1 floor imag integer_pow
        is_finite lgamma log log1p log2 logistic nextafter not one_minus_square
        population_count pow real reduce_precision rem round rsqrt shift_left
        shift_right_arithmetic shift_right_logical sign sin sinh sqrt square tan tanh"""
    ),
    **_pointwise("and max min mul or xor", "commutative"),
    **_pointwise("eq ne", "commutative comparison"),
    **_pointwise("ge gt le lt", "comparison"),
    **_pointwise("add add_any", "commutative linear"),
    **_pointwise("neg select_n sub", "linear"),
    **_pointwise("convert_element_type", "linear cast", _free),
    **_pointwise("copy name pvary stop_gradient", "linear identity", _free),
    **_group("bitcast_convert_type", axes.bitcast, _free),
    **_group("iota", axes.elementwise, _free),
    **_group("reshard sharding_constraint", axes.elementwise, _free, "linear placement"),
    **_group("device_put", None, _free, "linear placement"),
    **_group("transpose", axes.transpose, _free, "linear view"),
    **_group("reshape", axes.reshape, _free, "linear view"),
    **_dropping("squeeze", "dimensions", Fate.STRETCHED, _free, "linear view"),
    **_along("rev", "dimensions", _free, "linear view"),
    **_group("broadcast_in_dim", axes.broadcast, _free, "linear move"),
    **_group("slice", axes.resized, _free, "linear move", per_axis=_SLICE),
    **_group("tile", axes.resized, _free, "linear move", per_axis=("reps",)),
    **_group("pad", axes.pad, _free, "linear move", per_axis=("padding_config",)),
    **_along("concatenate", "dimension", _free, "linear move"),
    **_along("split", "axis", _free, "linear move"),
    **_group("stack", axes.stack, _free, "linear move"),
    **_group("unstack", axes.dropping("axis", Fate.MIXED), _free, "linear move"),
    **_group("dynamic_slice", axes.resized, _free, "linear lookup", per_axis=("slice_sizes",)),
    **_group("dynamic_update_slice", axes.resized, _free, "linear"),
    **_group("gather", axes.gather, _free, "linear lookup"),
    **_group("scatter-add", axes.scatter, _per_update, "linear"),
    **_group("scatter scatter-sub scatter-mul scatter-min scatter-max", axes.scatter, _per_update),
    **_dropping("reduce_sum", "axes", Fate.REDUCED, _per_operand, "linear reduction"),
    **_dropping(
        "reduce_max reduce_min reduce_and reduce_or",
        "axes",
        Fate.REDUCED,
        _per_operand,
        "reduction",
    ),
    **_dropping("reduce_prod reduce_xor argmax argmin", "axes", Fate.REDUCED, _per_operand),
    **_along("cumsum", "axis", _per_operand, "linear"),
    **_along("cumprod cummax cummin cumlogsumexp", "axis", _per_operand),
    **_group("sort", axes.along("dimension"), _per_operand),
    **_group("top_k", axes.along("axis"), _per_operand),
    **_group("reduce_window_sum", axes.window, _per_window, "linear", per_axis=_WINDOWS),
    **_group(
        "reduce_window_max reduce_window_min select_and_scatter_add select_and_gather_add",
        axes.window,
        _per_window,
        "selecting_window",
        per_axis=_WINDOWS,
    ),
    **_group("dot_general", axes.matmul, _multiply_adds, "contraction"),
    **_group(CONVOLUTION, axes.convolution, _convolution_flops, "contraction"),
}
_OPAQUE = Traits()


def _tagged(*tags: str) -> frozenset[str]:
    return frozenset(name for name, traits in TABLE.items() if traits.tags.intersection(tags))


ELEMENTWISE = _tagged("elementwise")
COMMUTATIVE = _tagged("commutative")
COMPARISONS = _tagged("comparison")
LINEAR = _tagged("linear")
"""Their derivatives need none of their floating-point values."""
IDENTITIES = _tagged("identity")
"""They return their operand."""
PLACEMENTS = _tagged("placement")
"""They return their operand, on other devices."""
VIEWS = _tagged("view", "cast")
"""Each number of their one operand appears once in the result, so a weight is still a weight."""
MOVES = _tagged("view", "cast", "move", "identity", "placement")
"""They only copy numbers, to places that are known while planning."""
LOOKUPS = _tagged("lookup")
REDUCTIONS = _tagged("reduction")
"""Sums and extremes, which give the same when done in parts and then over the parts."""
SELECTING_WINDOWS = _tagged("selecting_window")
EXTREMA = frozenset(
    kind + end for kind in ("", "reduce_", "reduce_window_", "scatter-") for end in ("max", "min")
)
"""Each number of their result is the largest or the smallest of some of their operands'."""
CONTRACTIONS = _tagged("contraction")
"""Matmuls and convolutions."""


def axis_map(eqn: JaxprEqn) -> AxisMap | None:
    """What the equation does to each axis of each operand. None if it is opaque."""
    rule = TABLE.get(eqn.primitive.name, _OPAQUE).axes
    return rule(eqn) if rule else None


def flops(eqn: JaxprEqn) -> Any:
    """Its own floating-point operations, without those in its sub-jaxprs."""
    return TABLE.get(eqn.primitive.name, _OPAQUE).flops(eqn)


def multiplies(eqn: JaxprEqn) -> bool:
    """Whether it is a matmul or a convolution, or holds one."""
    return any(inner.primitive.name in CONTRACTIONS for inner in equations(eqn))


def reordered_params(eqn: JaxprEqn, order: Sequence[int]) -> dict[str, Any]:
    """The parameters that change if the equation runs on `operand.transpose(order)`."""
    traits, params = TABLE.get(eqn.primitive.name, _OPAQUE), eqn.params
    if not (
        traits.per_axis
        or traits.names_axes
        or traits.axes is axes.resized
        or "elementwise" in traits.tags
    ):
        raise NotImplementedError(f"The table does not say how to reorder {eqn.primitive.name}.")
    changes: dict[str, Any] = {
        name: tuple(params[name][axis] for axis in order)
        for name in traits.per_axis
        if params.get(name)
    }
    if name := traits.names_axes:
        places = tuple(sorted(map(list(order).index, as_axes(params[name]))))
        changes[name] = places if isinstance(params[name], Sequence) else places[0]
    return changes
