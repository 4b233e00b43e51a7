"""Running an equation on a part of one axis: which part of each array goes with which.

`axis_map` speaks of whole axes. A `Cut` also follows an axis that a reshape merges with others, and
one that a slice or a pad shifts.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxgraph._jax.types import shape_of

from .axes import AxisMap, Fate
from .table import axis_map


class Cut(NamedTuple):
    """Where an axis lies in an array: `dim`, seen as `(outer, size, inner)`."""

    dim: int
    outer: int
    size: int
    inner: int
    start: int = 0
    """The array's first position along the axis. Slices and pads move it."""


class EquationCut(NamedTuple):
    """The axis in each operand and result. None for one that is needed, or made, whole."""

    inputs: tuple[Cut | None, ...]
    outputs: tuple[Cut | None, ...]

    @property
    def is_partial(self) -> bool:
        """Whether each part gives only its share of the results, as in a sum along the axis."""
        return self.outputs[0] is None


class Straddles(Exception):
    """A reshape splits the axis, so only each of its two factors can be followed."""

    def __init__(self, cut: Cut, major: int) -> None:
        self.cut, self.major = cut, major


def cut_from_operand(eqn: JaxprEqn, slot: int, cut: Cut) -> EquationCut | None:
    """None if the equation needs all of that axis at once."""
    name, uses = eqn.primitive.name, axis_map(eqn)
    if uses is None:
        return None
    if name == "reshape":
        moved = _reshaped(eqn, cut, shape_of(eqn.invars[0]), shape_of(eqn.outvars[0]))
        return moved and EquationCut((cut,), (moved,))
    use, nothing = uses[slot][cut.dim], (None,) * len(eqn.outvars)
    if use.fate is Fate.REDUCED:
        return EquationCut((cut,), nothing)
    if use.fate is Fate.CONTRACTED:
        inputs = (cut._replace(dim=axes.index(use)) for axes in uses)
        return EquationCut(tuple(inputs), nothing)
    if name == "gather" and slot == 0 and is_looked_up(eqn, cut.dim):
        return EquationCut((cut, None), nothing)
    if use.result is None:
        return None
    if use.fate is Fate.MIXED and name in _SHIFTS:
        size, shifts = shape_of(eqn.outvars[0])[cut.dim], _shifts(eqn, cut.dim)
        if shifts is None or cut.outer * cut.inner > 1:
            return None
        return cut_from_result(eqn, 0, Cut(cut.dim, 1, size, 1, cut.start - shifts[0][slot]))
    if use.fate is Fate.MIXED and not (slot == 0 and is_looked_up(eqn, cut.dim)):
        return None
    return _from_result(eqn, uses, cut._replace(dim=use.result))


def cut_from_result(eqn: JaxprEqn, slot: int, cut: Cut) -> EquationCut | None:
    """None if that part of the result needs all of the axis."""
    name, uses = eqn.primitive.name, axis_map(eqn)
    if uses is None:
        return None
    if name == "reshape":
        moved = _reshaped(eqn, cut, shape_of(eqn.outvars[0]), shape_of(eqn.invars[0]))
        return moved and EquationCut((moved,), (cut,))
    if name not in _SHIFTS or uses[0][cut.dim].fate is Fate.KEPT:
        return _from_result(eqn, uses, cut)
    if (shifts := _shifts(eqn, cut.dim)) is None or cut.outer * cut.inner > 1:
        return None
    origin = cut.start - shifts[1][slot]

    def placed(values: Sequence[Any], starts: Sequence[int]) -> tuple[Cut | None, ...]:
        shapes = zip(map(shape_of, values), starts, strict=True)
        return tuple(Cut(cut.dim, 1, s[cut.dim], 1, origin + at) if s else None for s, at in shapes)

    return EquationCut(placed(eqn.invars, shifts[0]), placed(eqn.outvars, shifts[1]))


def is_looked_up(eqn: JaxprEqn, dim: int) -> bool:
    """Whether a gather or scatter picks single positions of this axis of its first operand."""
    name, numbers = eqn.primitive.name, eqn.params.get("dimension_numbers")
    if name == "gather" and numbers:
        return dim in numbers.start_index_map and eqn.params["slice_sizes"][dim] == 1
    if name.startswith("scatter") and numbers:
        return dim in numbers.scatter_dims_to_operand_dims and dim in numbers.inserted_window_dims
    return False


def resized_params(eqn: JaxprEqn, shape: Sequence[int], dims: Sequence[int]) -> dict[str, Any]:
    """The parameters that change if the result and its operands are cut along `dims`."""
    params = eqn.params

    def with_cut(name: str, entries: Sequence[Any]) -> dict[str, Any]:
        return {name: tuple(entries[d] if d in dims else x for d, x in enumerate(params[name]))}

    match eqn.primitive.name:
        case "broadcast_in_dim" | "iota":
            return {"shape": tuple(shape)}
        case "reshape":
            return {"new_sizes": tuple(shape)}
        case "slice":
            return with_cut("start_indices", [0] * len(shape)) | with_cut("limit_indices", shape)
        case "pad":
            return with_cut("padding_config", [(0, 0, 0)] * len(shape))
        case "dynamic_slice":
            return with_cut("slice_sizes", shape)
        case "gather":
            offsets = set(dims).intersection(params["dimension_numbers"].offset_dims)
            pairs = zip((axis_map(eqn) or [()])[0], params["slice_sizes"], strict=True)
            sizes = (shape[use.result] if use.result in offsets else n for use, n in pairs)
            return {"slice_sizes": tuple(sizes)}
    return {}


_SHIFTS = ("slice", "pad", "concatenate")


def _shifts(eqn: JaxprEqn, dim: int) -> tuple[list[int], list[int]] | None:
    """Where each operand and each result starts, counted from the first result's start."""
    params = eqn.params
    if eqn.primitive.name == "slice":
        is_dense = not params["strides"] or params["strides"][dim] == 1
        return ([-params["start_indices"][dim]], [0]) if is_dense else None
    if eqn.primitive.name == "pad":
        low, _, interior = params["padding_config"][dim]
        return None if interior else ([low, 0], [0])
    lengths = (shape_of(value)[dim] for value in eqn.invars[:-1])
    return list(itertools.accumulate(lengths, initial=0)), [0]


def _from_result(eqn: JaxprEqn, uses: AxisMap, cut: Cut) -> EquationCut | None:
    inputs: list[Cut | None] = []
    for slot, axes in enumerate(uses):
        dim = next((dim for dim, use in enumerate(axes) if use.result == cut.dim), None)
        if dim is None or axes[dim].fate is Fate.STRETCHED:
            inputs.append(None)
        elif axes[dim].fate is Fate.KEPT or (slot == 0 and is_looked_up(eqn, dim)):
            inputs.append(cut._replace(dim=dim))
        else:
            return None
    # These make an axis whose positions differ, though no operand has it.
    if not any(inputs) and eqn.primitive.name in ("stack", "gather"):
        return None
    return EquationCut(tuple(inputs), (cut,) * len(eqn.outvars))


def _reshaped(eqn: JaxprEqn, cut: Cut, old: Sequence[int], new: Sequence[int]) -> Cut | None:
    if eqn.params["dimensions"] is not None:
        return None
    before, reached = math.prod(old[: cut.dim]) * cut.outer, 1
    for dim, size in enumerate(new):
        passed, reached = reached, reached * size
        if reached <= before:
            continue
        if before % passed == 0 and reached % (before * cut.size) == 0:
            return Cut(dim, before // passed, cut.size, reached // (before * cut.size), cut.start)
        if reached % before == 0 and cut.size % (reached // before) == 0:
            raise Straddles(cut, reached // before)
        return None
    return None
