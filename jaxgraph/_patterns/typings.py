"""The argument types with which a pattern might equal what its outline matched."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax

from .search import Attempt, Goal
from .terms import Term, core, descent

Shape = tuple[Any, ...]
MAX_TYPINGS = 64
_MAX_TRANSPOSED_RANK = 4


class ArgumentType(NamedTuple):
    shape: Shape
    """As the pattern sees it."""
    dtype: Any
    mapped: tuple[bool, ...] = ()
    """Which of the batch axes come before that shape."""


class Typing(NamedTuple):
    """A type for each of a pattern's arguments."""

    arguments: tuple[ArgumentType, ...]
    batch: Shape = ()
    """The leading axes of the result that the pattern is mapped over."""

    def types(self) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct((*itertools.compress(self.batch, x.mapped), *x.shape), x.dtype)
            for x in self.arguments
        ]

    def lift(self, function: Callable[..., Any]) -> Callable[..., Any]:
        for axis, size in reversed(list(enumerate(self.batch))):
            function = partial(_vmap, function, [x.mapped[axis] for x in self.arguments], size)
        return function


def _vmap(function: Callable[..., Any], mapped: list[bool], size: Any, *args: Any) -> Any:
    in_axes = tuple(0 if is_mapped else None for is_mapped in mapped)
    return jax.vmap(function, in_axes, axis_size=size)(*args)


def typings(
    attempt: Attempt, arguments: Sequence[Term], batch: Shape | None, literal: bool
) -> list[Typing]:
    """The likeliest first. Given a `batch`, the arguments keep their ranks, and are mapped."""
    uses: dict[Term, list[Goal]] = {argument: [] for argument in arguments}
    for goal in attempt.done:
        uses.get(core(goal.wanted, literal), []).append(goal)
    choices = []
    for argument, goals in uses.items():
        types = list(_types_below(goals, literal))
        if any(goal.in_matmul for goal in goals) or batch:
            types += [x._replace(shape=shape) for x in types for shape in _transposes(x.shape)]
        if batch is not None:
            rank = len(argument.shape)
            types = [fit for x in dict.fromkeys(types) for fit in _with_rank(x, rank, batch)]
        choices.append(list(dict.fromkeys(types)))
    picks = itertools.islice(_by_sum([len(choice) for choice in choices]), MAX_TYPINGS)
    return [
        Typing(tuple(choice[i] for choice, i in zip(choices, pick, strict=True)), batch or ())
        for pick in picks
    ]


def _types_below(goals: list[Goal], literal: bool) -> Iterator[ArgumentType]:
    """A value before its views comes first, and one before a cast or a reshape last."""
    for goal in goals:
        for base, views in itertools.groupby(descent(goal.found, literal), lambda x: x.base):
            if base.op == "scalar":
                yield ArgumentType((), base.dtype)
            yield from (ArgumentType(view.shape, view.dtype) for view in reversed(list(views)))


def _transposes(shape: Shape) -> list[Shape]:
    return list(itertools.permutations(shape)) if len(shape) <= _MAX_TRANSPOSED_RANK else []


def _with_rank(argument: ArgumentType, rank: int, batch: Shape) -> Iterator[ArgumentType]:
    """The ways to reach `rank` by leaving out batch axes and axes of size 1."""
    for shape in dict.fromkeys(reversed(list(itertools.combinations(argument.shape, rank)))):
        left_out = Counter(argument.shape) - Counter(shape)
        del left_out[1]
        for mapped in itertools.product(*((False,) if n == 1 else (True, False) for n in batch)):
            if Counter(itertools.compress(batch, mapped)) == left_out:
                yield ArgumentType(shape, argument.dtype, mapped)


def _by_sum(lengths: list[int]) -> Iterator[tuple[int, ...]]:
    """Every tuple of indices, in order of their sums."""
    layer = [(0,) * len(lengths)] if all(lengths) else []
    while layer:
        yield from layer
        steps = ((pick, i) for pick in layer for i, n in enumerate(lengths) if pick[i] + 1 < n)
        layer = list(dict.fromkeys((*p[:i], p[i] + 1, *p[i + 1 :]) for p, i in steps))
