"""Storing a row's leaves side by side, so that one gather and one scatter serve them all."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax


@dataclass(frozen=True)
class Packing:
    shapes: tuple[tuple[int, ...], ...]
    """Of one row of each leaf."""
    dtypes: tuple[Any, ...]
    is_joined: bool
    """Whether the leaves of one dtype share an array."""

    @property
    def bins(self) -> list[list[int]]:
        """The leaves in each stored array."""
        keys = self.dtypes if self.is_joined else range(len(self.dtypes))
        return [[n for n, x in enumerate(keys) if x == key] for key in dict.fromkeys(keys)]

    def pack(self, leaves: Sequence[Array]) -> list[Array]:
        def flat(leaf: int) -> Array:
            return leaves[leaf].reshape(len(leaves[leaf]), math.prod(self.shapes[leaf]))

        return [
            jnp.concatenate(list(map(flat, held)), 1) if held[1:] else leaves[held[0]]
            for held in self.bins
        ]

    def joined(self, tables: Sequence[Sequence[Array]]) -> list[Array]:
        """Whole tables end to end, with zeros for a leaf that they lack.

        Each is written straight to its place, where `pack` and a concatenation would take two
        further copies.
        """
        stored, rows = [], [len(leaves[0]) for leaves in tables]
        for held in self.bins:
            widths = [math.prod(self.shapes[leaf]) for leaf in held]
            array = jnp.zeros((sum(rows), sum(widths)), self.dtypes[held[0]])
            for leaves, top in zip(tables, itertools.accumulate(rows, initial=0), strict=False):
                for leaf, left in zip(held, itertools.accumulate(widths, initial=0), strict=False):
                    if leaf < len(leaves):
                        block = leaves[leaf].reshape(len(leaves[leaf]), -1)
                        array = lax.dynamic_update_slice(array, block, (top, left))
            stored.append(array if held[1:] else array.reshape(-1, *self.shapes[held[0]]))
        return stored

    def unpack(self, arrays: Sequence[Array]) -> list[Array]:
        found = {}
        for held, array in zip(self.bins, arrays, strict=True):
            ends = list(itertools.accumulate(math.prod(self.shapes[leaf]) for leaf in held))
            for leaf, start, end in zip(held, [0, *ends], ends, strict=False):
                part = array[:, start:end] if held[1:] else array
                found[leaf] = part.reshape(len(array), *self.shapes[leaf])
        return [found[leaf] for leaf in range(len(found))]
