"""Where a block lies in each array."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from .sweeps import Cuts


class Extent(NamedTuple):
    """The part of one axis that a block holds."""

    start: Any
    size: int
    within: int = 0
    """Any position that lies between the same two edges of arrays as the block does."""
    repeats: Any = None
    """How many of its first positions the block before has had. None if blocks never overlap."""


class Tile:
    """Where a block lies, and how to cut an array to it."""

    def __init__(self, extents: Sequence[Extent]) -> None:
        self.extents = extents

    def holds(self, cuts: Cuts) -> bool:
        """False for an array that a slice or a pad has moved away from this block."""
        pairs = zip(cuts, self.extents, strict=True)
        return all(0 <= extent.within - cut.start < cut.size for cut, extent in pairs if cut)

    def shape(self, whole: Sequence[int], cuts: Cuts) -> list[int]:
        shape = list(whole)
        for cut, extent in zip(cuts, self.extents, strict=True):
            if cut:
                shape[cut.dim] = shape[cut.dim] // cut.size * extent.size
        return shape

    def window(self, whole: Sequence[int], cuts: Cuts) -> tuple[list[Any], list[int]]:
        """The block's start and size in an array of the shape `factored(whole, cuts)`."""
        starts, sizes = [], []
        for size, axis in factored(whole, cuts):
            cut = None if axis is None else cuts[axis]
            extent = Extent(0, size) if axis is None else self.extents[axis]
            starts.append(
                jnp.int32(extent.start - cut.start if cut and cut.start else extent.start)
            )
            sizes.append(extent.size)
        return starts, sizes

    def take(self, array: Any, cuts: Cuts) -> Any:
        if not any(cuts):
            return array
        whole = jnp.shape(array)
        opened = jnp.reshape(array, [size for size, _ in factored(whole, cuts)])
        part = lax.dynamic_slice(opened, *self.window(whole, cuts), allow_negative_indices=False)
        return part.reshape(self.shape(whole, cuts))

    def positions(self, length: int, dim: int, cuts: Cuts) -> Any:
        """The indices that the block holds along one dimension."""
        cuts = _along(dim, cuts)
        starts, sizes = self.window([length], cuts)
        indices = jnp.zeros(sizes, jnp.int32)
        for place, (size, _) in enumerate(factored([length], cuts)):
            indices = indices * size + lax.broadcasted_iota(jnp.int32, sizes, place) + starts[place]
        return indices.ravel()

    def locate(self, indices: Any, length: int, dim: int, cuts: Cuts) -> tuple[Any, Any]:
        """The inverse of `positions` for indices in range, and whether the block holds each."""
        cuts = _along(dim, cuts)
        local, is_held = jnp.zeros_like(indices), jnp.ones_like(indices, bool)
        parts = zip(factored([length], cuts), *self.window([length], cuts), strict=True)
        for (size, _), start, held in parts:
            length //= size
            digit = indices // length % size - start
            local, is_held = local * held + digit, is_held & (digit >= 0) & (digit < held)
        return local, is_held

    def without_repeats(self, array: Any, cuts: Cuts, axis: int, fill: Any) -> Any:
        """With `fill` where the block before has had the same positions of this axis."""
        cut, extent = cuts[axis], self.extents[axis]
        if cut is None or extent.repeats is None:
            return array
        inside = (
            (other.size, self.extents[place].size)
            for place, other in enumerate(cuts)
            if other and other.dim == cut.dim and other.outer > cut.outer
        )
        stride = cut.inner
        for whole, held in inside:
            stride = stride // whole * held
        places = lax.broadcasted_iota(jnp.int32, array.shape, cut.dim) // stride % extent.size
        return jnp.where(places >= extent.repeats, array, jnp.asarray(fill, array.dtype))


def factored(whole: Sequence[int], cuts: Cuts) -> list[tuple[int, int | None]]:
    """The shape with each cut axis as a dimension of its own, and the number of that axis."""
    factors: list[tuple[int, int | None]] = []
    for dim, size in enumerate(whole):
        passed = 1
        here = sorted((c.outer, c.size, axis) for axis, c in enumerate(cuts) if c and c.dim == dim)
        for outer, length, axis in here:
            factors += [(outer // passed, None)] * (outer > passed) + [(length, axis)]
            passed = outer * length
        factors += [(size // passed, None)] * (size > passed or not here)
    return factors


def _along(dim: int, cuts: Cuts) -> Cuts:
    return tuple(cut._replace(dim=0) if cut and cut.dim == dim else None for cut in cuts)
