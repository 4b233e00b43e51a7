"""Arrays that are stored with their axes in another order."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from jax import lax

from jaxgraph._primitives import reshape_groups

# The axes of the original array, as they are stored: `stored = original.transpose(order)`.
Order: TypeAlias = tuple[int, ...]


def original(rank: int) -> Order:
    return tuple(range(rank))


def is_moved(order: Order, shape: Sequence[int]) -> bool:
    """Whether the numbers lie otherwise than in the original. Axes of size 1 do not count."""
    axes = [axis for axis in order if shape[axis] != 1]
    return axes != sorted(axes)


def stored(per_axis: Sequence[Any], order: Order) -> tuple[Any, ...]:
    """One entry for each original axis, put in the stored order."""
    return tuple(per_axis[axis] for axis in order)


def places(axes: Iterable[int], order: Order) -> tuple[int, ...]:
    """Where these original axes are stored."""
    return tuple(order.index(axis) for axis in axes)


def without(axes: Sequence[int], order: Order) -> Order:
    """The order of what is left when these axes go."""
    return tuple(axis - sum(gone < axis for gone in axes) for axis in order if axis not in axes)


def rearrange(array: Any, have: Order, want: Order) -> Any:
    if have == want:
        return array
    permutation = places(want, have)
    if is_moved(permutation, array.shape):
        return lax.transpose(array, permutation)
    return lax.reshape(array, stored(array.shape, permutation))


def through_reshape(old: Sequence[int], new: Sequence[int], order: Order) -> tuple[Order, Order]:
    """Orders of the operand and the result under which a reshape is still one.

    Axes that merge must be neighbours. The operand keeps `order` if they are.
    """
    old_units, new_units = ([a for a, size in enumerate(s) if size == 1] for s in (old, new))
    blocks = sorted(reshape_groups(old, new), key=lambda block: order.index(block[0][0]))
    needed = [axis for sources, _ in blocks for axis in sources]
    fits = needed == [axis for axis in order if old[axis] != 1]
    result = (*new_units, *(axis for _, targets in blocks for axis in targets))
    return order if fits else (*old_units, *needed), result
