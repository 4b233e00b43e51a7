"""What an equation does to each axis of its operands."""

import math
from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from jax.extend.core import JaxprEqn

from jaxgraph._jax.types import shape_of


class Fate(Enum):
    KEPT = auto()
    """Each position feeds the same position of the result, and no other."""
    STRETCHED = auto()
    """It has size one, and is broadcast or dropped."""
    REDUCED = auto()
    CONTRACTED = auto()
    """It is summed over together with an axis of the other operand."""
    MIXED = auto()
    """Positions move or meet: it is sliced, padded, scanned, looked up, split or merged."""


class AxisUse(NamedTuple):
    fate: Fate
    result: int | None = None
    """The axis of the results that it becomes, if there is just one."""
    pair: int | None = None
    """Axes that are contracted together have the same number."""


# For each operand, what becomes of each of its axes. A result's axis that none becomes is new.
AxisMap: TypeAlias = tuple[tuple[AxisUse, ...], ...]
AxisRule: TypeAlias = Callable[[JaxprEqn], AxisMap | None]


def as_axes(named: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, named)) if isinstance(named, Sequence) else (int(named),)


def reshape_groups(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new axes that hold the same numbers, without size one."""
    sources, targets = ((a for a, size in enumerate(s) if size != 1) for s in (old, new))
    groups = []
    for first in sources:
        taken: list[int] = [first]
        made: list[int] = []
        have, need = old[first], 1
        while have != need:
            if need < have:
                made.append(next(targets))
                need *= new[made[-1]]
            else:
                taken.append(next(sources))
                have *= old[taken[-1]]
        groups.append((taken, made))
    return groups


def _shapes(eqn: JaxprEqn) -> tuple[list[tuple[Any, ...]], tuple[Any, ...]]:
    return list(map(shape_of, eqn.invars)), shape_of(eqn.outvars[0])


def _onto(shape: Sequence[Any], targets: Sequence[int], result: Sequence[Any]) -> Any:
    pairs = zip(shape, map(int, targets), strict=True)
    return tuple(AxisUse(Fate.KEPT if n == result[to] else Fate.STRETCHED, to) for n, to in pairs)


def _in_place(eqn: JaxprEqn, mixed: Collection[int]) -> AxisMap:
    return tuple(
        tuple(
            AxisUse(Fate.MIXED if axis in mixed else Fate.KEPT, axis) for axis in range(len(shape))
        )
        for shape in map(shape_of, eqn.invars)
    )


def elementwise(eqn: JaxprEqn) -> AxisMap:
    operands, result = _shapes(eqn)
    return tuple(_onto(shape, range(len(shape)), result) for shape in operands)


def bitcast(eqn: JaxprEqn) -> AxisMap | None:
    """Between types of different widths it adds or drops an axis."""
    (shape,), result = _shapes(eqn)
    return elementwise(eqn) if shape == result else None


def along(param: str) -> AxisRule:
    """It works along the axes that this parameter names, and keeps the others."""
    return lambda eqn: _in_place(eqn, as_axes(eqn.params[param]))


def resized(eqn: JaxprEqn) -> AxisMap:
    """A slice, a tile or an update leaves an axis alone if it takes all of it."""
    (whole, *others), result = _shapes(eqn)
    part = others[0] if eqn.primitive.name == "dynamic_update_slice" else result
    return _in_place(eqn, [axis for axis, size in enumerate(whole) if size != part[axis]])


def pad(eqn: JaxprEqn) -> AxisMap:
    return _in_place(eqn, [a for a, ends in enumerate(eqn.params["padding_config"]) if any(ends)])


def window(eqn: JaxprEqn) -> AxisMap:
    params, ones = eqn.params, [1] * len(eqn.params["padding"])
    steps = (
        params.get(key, ones) for key in ("window_dimensions", "window_strides", "base_dilation")
    )
    by_axis = enumerate(zip(params["padding"], *steps, strict=True))
    return _in_place(eqn, [a for a, (ends, *sizes) in by_axis if any(ends) or set(sizes) != {1}])


def dropping(param: str, fate: Fate) -> AxisRule:
    """The axes that this parameter names are gone from the results."""

    def rule(eqn: JaxprEqn) -> AxisMap:
        gone, rank = as_axes(eqn.params[param]), len(shape_of(eqn.invars[0]))
        kept = iter(range(rank))
        return (
            tuple(
                AxisUse(fate) if a in gone else AxisUse(Fate.KEPT, next(kept)) for a in range(rank)
            ),
        )

    return rule


def stack(eqn: JaxprEqn) -> AxisMap:
    operands, result = _shapes(eqn)
    targets = [axis for axis in range(len(result)) if axis != eqn.params["axis"]]
    return tuple(_onto(shape, targets, result) for shape in operands)


def transpose(eqn: JaxprEqn) -> AxisMap:
    order = list(eqn.params["permutation"])
    return (tuple(AxisUse(Fate.KEPT, order.index(axis)) for axis in range(len(order))),)


def broadcast(eqn: JaxprEqn) -> AxisMap:
    (shape,), result = _shapes(eqn)
    return (_onto(shape, eqn.params["broadcast_dimensions"], result),)


def reshape(eqn: JaxprEqn) -> AxisMap:
    (old,), new = _shapes(eqn)
    uses = [AxisUse(Fate.STRETCHED if size == 1 else Fate.MIXED) for size in old]
    if eqn.params["dimensions"] is not None:
        return (tuple(uses),)
    if all(isinstance(size, int) for size in (*old, *new)) and math.prod(old):
        pairs = [(a[0], b[0]) for a, b in reshape_groups(old, new) if len(a) == len(b) == 1]
    else:  # Symbolic sizes cannot be ordered, so only a change in the axes of size one is followed.
        sources, targets = ([a for a, size in enumerate(s) if size != 1] for s in (old, new))
        is_same = [old[axis] for axis in sources] == [new[axis] for axis in targets]
        pairs = list(zip(sources, targets, strict=True)) if is_same else []
    for source, target in pairs:
        uses[source] = AxisUse(Fate.KEPT, target)
    return (tuple(uses),)


def matmul(eqn: JaxprEqn) -> AxisMap:
    contracted, batch = eqn.params["dimension_numbers"]
    free = iter(range(len(batch[0]), len(shape_of(eqn.outvars[0]))))

    def use(side: int, axis: int) -> AxisUse:
        if axis in contracted[side]:
            return AxisUse(Fate.CONTRACTED, pair=list(contracted[side]).index(axis))
        return AxisUse(
            Fate.KEPT, list(batch[side]).index(axis) if axis in batch[side] else next(free)
        )

    ranks = (len(shape_of(value)) for value in eqn.invars)
    return tuple(tuple(use(side, axis) for axis in range(rank)) for side, rank in enumerate(ranks))


def convolution(eqn: JaxprEqn) -> AxisMap:
    images, kernel, result = eqn.params["dimension_numbers"]
    is_grouped = eqn.params["feature_group_count"] * eqn.params["batch_group_count"] > 1
    channels = AxisUse(Fate.MIXED) if is_grouped else AxisUse(Fate.CONTRACTED, pair=0)
    batch = Fate.KEPT if eqn.params["batch_group_count"] == 1 else Fate.MIXED
    filters = Fate.MIXED if is_grouped else Fate.KEPT
    by_role = (
        [AxisUse(batch, result[0]), channels, *(AxisUse(Fate.MIXED, axis) for axis in result[2:])],
        [AxisUse(filters, result[1]), channels, *[AxisUse(Fate.MIXED)] * len(result[2:])],
    )
    return tuple(
        tuple(uses[list(spec).index(axis)] for axis in range(len(spec)))
        for uses, spec in zip(by_role, (images, kernel), strict=True)
    )


def gather(eqn: JaxprEqn) -> AxisMap:
    (table, indices), result = _shapes(eqn)
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    batch = [axis for axis in range(len(result)) if axis not in numbers.offset_dims]
    paired = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    offsets = iter(numbers.offset_dims)

    def use(axis: int) -> AxisUse:
        if axis in paired:
            return AxisUse(Fate.KEPT, batch[paired[axis]])
        if axis in numbers.collapsed_slice_dims:
            return AxisUse(Fate.MIXED)
        is_whole = sizes[axis] == table[axis] and axis not in numbers.start_index_map
        return AxisUse(Fate.KEPT if is_whole else Fate.MIXED, next(offsets))

    ids = (*_onto(indices[:-1], batch, result), AxisUse(Fate.MIXED))
    return tuple(map(use, range(len(table)))), ids


def scatter(eqn: JaxprEqn) -> AxisMap:
    (table, indices, updates), _ = _shapes(eqn)
    numbers = eqn.params["dimension_numbers"]
    absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(len(table)) if axis not in absent]
    paired = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    ids = [
        AxisUse(Fate.KEPT, paired[axis]) if axis in paired else AxisUse(Fate.MIXED)
        for axis in range(len(indices))
    ]
    placed = dict(zip(numbers.update_window_dims, windows, strict=True))
    whole = {to for axis, to in placed.items() if updates[axis] == table[to]}
    kept = whole.difference(numbers.scatter_dims_to_operand_dims).union(paired.values())

    def onto(axis: int) -> AxisUse:
        return AxisUse(Fate.KEPT if axis in kept else Fate.MIXED, axis)

    by_id = iter(ids)
    written = (
        onto(placed[axis]) if axis in placed else next(by_id) for axis in range(len(updates))
    )
    return tuple(map(onto, range(len(table)))), tuple(ids), tuple(written)
