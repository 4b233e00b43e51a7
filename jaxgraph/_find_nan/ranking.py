"""What the tags of one run stand for."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp

from .traps import Trap

MASK = 2**30
"""Added to the tag of an infinity that the code writes, as for a mask. Any other origin then wins,
and so does an operation that makes a NaN of it."""
OTHER = MASK - 2
"""The tag of an origin that this run does not ask about."""


class Stamp(NamedTuple):
    """The tags for what one run of one node makes itself."""

    nan: Any
    infinity: Any
    per_index: Any
    """Added for each place in the flattened result."""
    trap: Any = 0
    """Added to a tag that has been through no trap yet, where the node's cotangent is zero."""
    traps: Any = 1
    """The number of the graph's traps, and one."""


class Culprit(NamedTuple):
    origin: int
    is_infinity: bool
    trap: Trap | None


@dataclasses.dataclass(frozen=True)
class Ranking:
    """Origins are numbered: first the graph's inputs and constants, and then its nodes."""

    by: Literal["origin", "iteration", "index"]
    origins: range
    """Those that are asked about."""
    traps: Mapping[int, Trap]
    """By the number of their node."""
    iterations: tuple[int, ...] = ()
    """Those that are asked about, for the outermost loops around the origins."""
    excused: frozenset[int] = frozenset()
    """Origins whose infinities serve as masks."""
    is_infinity: bool | None = None
    """Which of the two is asked about, if not both."""
    heals: bool = False
    """What other origins make is replaced by a finite number."""

    def stamp(self, origin: int, iterations: Sequence[Any], is_mask: bool) -> Stamp:
        """`iterations` are those of the loops around it, which are traced."""
        fixed = len(self.iterations)
        is_asked: Any = origin in self.origins and len(iterations) >= fixed + (
            self.by == "iteration"
        )
        for given, wanted in zip(iterations, self.iterations if is_asked else (), strict=False):
            is_asked &= given == wanted
        step, trap = len(self.traps) + 1, 0
        nan: Any = 0
        infinity: Any = 0
        if self.by == "origin":
            nan, infinity = 2 * origin * step, (2 * origin + 1) * step
            trap = self.traps[origin].number if origin in self.traps else 0
        elif self.by == "iteration" and len(iterations) > fixed:
            nan = infinity = jnp.minimum(iterations[fixed], OTHER - 1)
        nan = _where(is_asked & (self.is_infinity is not True), nan, OTHER)
        infinity = _where(is_asked & (self.is_infinity is not False), infinity, OTHER)
        infinity += MASK * (is_mask or origin in self.excused)
        return Stamp(nan, infinity, int(self.by == "index"), trap, step)

    def culprit(self, tag: int) -> Culprit:
        """What a tag means in a ranking by origin."""
        rank, trap = divmod(tag % MASK, len(self.traps) + 1)
        found = next((x for x in self.traps.values() if x.number == trap), None)
        return Culprit(rank // 2, bool(rank % 2), found)


def _where(condition: Any, x: Any, y: Any) -> Any:
    return (x if condition else y) if isinstance(condition, bool) else jnp.where(condition, x, y)
