"""Backtracking over the ways to pair a pattern's terms with a graph's, and the loose pairing."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxgraph._primitives import COMMUTATIVE

from .terms import Axes, Term, core

# Each commutative operation doubles the ways, so a search needs an end.
MAX_STEPS = 20_000


class Goal(NamedTuple):
    """These two must be equal, where axes with one label run together."""

    wanted: Term
    found: Term
    wanted_labels: Axes = ()
    found_labels: Axes = ()
    in_matmul: bool = False
    """They are operands of a matrix product."""
    opened: bool = False
    """One of them was reached by looking inside a wrapper."""
    reader: Term | None = None
    """The graph's term that uses `found`."""
    crossed: bool = False
    """They are on opposite sides of a matrix product."""


@dataclass
class Attempt:
    todo: list[Goal]
    done: dict[Goal, None] = field(default_factory=dict)
    bound: dict[Term, Any] = field(default_factory=dict)

    def fork(self, goals: Sequence[Goal]) -> Attempt:
        return Attempt([*self.todo, *reversed(goals)], dict(self.done), dict(self.bound))

    def bind(self, argument: Term, key: Hashable) -> Outcome:
        if self.bound.setdefault(argument, key) == key:
            return MET
        return "the pattern uses one argument twice, and the graph has two different values"


# The ways to meet a goal, each a list of further goals; or why there is none.
Outcome = Sequence[Sequence[Goal]] | str
MET: Outcome = ((),)
OnMiss = Callable[[Attempt, Goal, str], None]


def solve(
    start: Attempt, step: Callable[[Goal, Attempt], Outcome], on_miss: OnMiss
) -> Iterator[Attempt]:
    """The attempts that meet every goal, those with operands in their written order first."""
    attempts, steps = [start], 0
    while attempts:
        attempt = attempts.pop()
        while attempt.todo:
            if (goal := attempt.todo.pop()) in attempt.done:
                continue
            if (steps := steps + 1) > MAX_STEPS:
                on_miss(attempt, goal, f"the search gave up after {MAX_STEPS:,} steps")
                return
            outcome = step(goal, attempt)
            if isinstance(outcome, str):
                on_miss(attempt, goal, outcome)
                break
            attempt.done[goal] = None
            attempts += [attempt.fork(goals) for goals in reversed(outcome[1:])]
            attempt.todo += reversed(outcome[0])
        else:
            yield attempt


def differ(wanted: object, found: object) -> str:
    return f"the pattern has {wanted}, and the graph has {found}"


def outline_step(literal: bool) -> Callable[[Goal, Attempt], Outcome]:
    """Compares operations only, whatever their shapes, dtypes and parameters.

    It only suggests what the arguments might be. `proof` decides.
    """

    def step(goal: Goal, attempt: Attempt) -> Outcome:
        wanted, found = core(goal.wanted, literal), core(goal.found, literal)
        if not wanted.varies:
            return differ(wanted, found) if found.varies else MET
        if wanted.op == "input":
            return attempt.bind(wanted, "scalar" if found.op == "scalar" else found)
        ways = []
        if wanted.op == found.op and len(wanted.operands) == len(found.operands):
            in_matmul = wanted.op == "dot_general"
            commutes = in_matmul or wanted.op in COMMUTATIVE
            for order in (found.operands, found.operands[::-1])[: 1 + commutes]:
                pairs = zip(wanted.operands, order, strict=True)
                ways.append([Goal(a, b, in_matmul=in_matmul, reader=found) for a, b in pairs])
        if found.inside:
            ways.append([Goal(wanted, found.inside, reader=found)])
        elif wanted.inside:
            ways.append([goal._replace(wanted=wanted.inside)])
        elif wanted.op == "ne" and goal.found.dtype == np.bool_:
            # A mask that was traced as a float is compared with zero first.
            ways.append([goal._replace(wanted=wanted.operands[0])])
        if not ways and wanted.op == found.op:
            return differ(f"{wanted} of {len(wanted.operands)} operands", len(found.operands))
        return ways or differ(wanted, found)

    return step
