"""Names for the axes of attention, which follow them through transposes and reshapes."""

import itertools
import math
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeAlias


class Role(IntEnum):
    """In the order that a block stores them. Keys go last, so that no matmul needs a copy."""

    BATCH = 0
    QUERY = 1
    FEATURE = 2
    KEY = 3


class Axis(NamedTuple):
    """An axis of an array, or one factor of it if a reshape splits it."""

    role: Role
    # Tells apart the axes of one role, and orders them.
    rank: tuple[int, ...]
    # Minus the distance between its entries in the whole axis, so that major factors sort first.
    place: int
    size: int


# For each dimension of an array, the factors that it is made of. A size of 1 has none.
Dims: TypeAlias = tuple[tuple[Axis, ...], ...]


class SplitAxis(Exception):
    """A reshape needs an axis as two factors. The search starts again with it split."""

    def __init__(self, axis: Axis, major: int) -> None:
        minor = axis.size // major
        self.axis = axis
        self.factors = (
            axis._replace(place=axis.place * minor, size=major),
            axis._replace(size=minor),
        )


def whole(role: Role, rank: tuple[int, ...], size: int) -> tuple[Axis, ...]:
    return (Axis(role, rank, -1, size),) if size > 1 else ()


def flat(dims: Dims) -> tuple[Axis, ...]:
    return tuple(itertools.chain.from_iterable(dims))


def having(role: Role, axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(axis for axis in axes if axis.role == role)


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def regroup(axes: Sequence[Axis], shape: Sequence[int], *, may_split: bool) -> Dims | None:
    """The dims of an array of this shape whose elements run over `axes`, if there is one."""
    if volume(axes) != math.prod(shape):
        return None
    pending, dims = iter(axes), []
    for size in shape:
        factors = []
        while size > 1:
            axis = next(pending)
            if size % axis.size:
                if may_split and axis.size % size == 0:
                    raise SplitAxis(axis, size)
                return None
            factors.append(axis)
            size //= axis.size
        dims.append(tuple(factors))
    return tuple(dims)
