"""The exact comparison, of a graph with the pattern as traced for the types at hand.

Axes carry labels from the results down to the arguments. So the order in which either side keeps
its axes does not matter, while a sum or a broadcast along another axis never passes.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxgraph._primitives import COMMUTATIVE, ELEMENTWISE, REDUCTIONS, AxisUse, Fate, axis_map

from . import fingerprint
from .search import MET, Attempt, Goal, Outcome, differ
from .terms import Axes, Term, own_axes

_IN_ANY_ORDER = REDUCTIONS | {"reduce_prod", "dot_general"}
# The parameters that the dtypes, and the labels or the operands, already cover.
_TYPES = frozenset({"new_dtype", "preferred_element_type", "weak_type"})
_AXES = frozenset({"axes", "dimension_numbers"})
_MAX_ORDERS = 24


class Binding(NamedTuple):
    """An argument, as a view of a term of the graph."""

    base: Term
    axes: Axes


def root_goal(wanted: Term, found: Term, order: tuple[int, ...] | None = None) -> Goal:
    """`order` gives the axis of `found` behind each axis of `wanted`, if they are not the same."""
    labels = own_axes(wanted.shape) if order is None else _keep(order, wanted.shape)
    return Goal(wanted, found, labels, own_axes(found.shape))


def binding_of(goal: Goal) -> Binding:
    wanted = _base_labels(goal.wanted, goal.wanted_labels)
    found = _base_labels(goal.found, goal.found_labels)
    axes = tuple(found.index(x) if x is not None and x in found else None for x in wanted)
    return Binding(goal.found.base, axes)


def proof_step(goal: Goal, attempt: Attempt, *, any_order: bool) -> Outcome:
    """With `any_order`, any argument may be a transpose that the graph never makes."""
    wanted, found = goal.wanted.base, goal.found.base
    if wanted.op == "input":
        return _bind(goal, attempt, any_order or goal.in_matmul)
    here = Goal(
        wanted,
        found,
        _base_labels(goal.wanted, goal.wanted_labels),
        _base_labels(goal.found, goal.found_labels),
    )
    ways = _compare(here)
    if found.inside and wanted.varies:
        inside = here._replace(found=found.inside, opened=True, reader=found)
    elif wanted.inside:
        inside = here._replace(wanted=wanted.inside, opened=True, reader=goal.reader)
    else:
        return ways
    return [[inside]] if isinstance(ways, str) else [*ways, [inside]]


def _bind(goal: Goal, attempt: Attempt, may_transpose: bool) -> Outcome:
    wanted, found = goal.wanted.base, goal.found.base
    if wanted.dtype != found.dtype:
        return differ(wanted.dtype, found.dtype)
    if found.op == "scalar":
        return attempt.bind(wanted, fingerprint.of_array(found.constant))
    binding = binding_of(goal)
    order = _present(binding.axes)
    if sorted(order) != _present(found.axes) or not (
        may_transpose or any(_present(view.axes) == order for view in goal.found.views())
    ):
        return "an operand lies along other axes than in the pattern"
    if found.value is None:
        return "the match would take only a part of a function with a custom derivative"
    return attempt.bind(wanted, binding)


def _compare(goal: Goal) -> Outcome:
    wanted, found = goal.wanted, goal.found
    if wanted.op != found.op:
        return differ(wanted, found)
    if wanted.dtype != found.dtype:
        return differ(f"{wanted} in {wanted.dtype}", found.dtype)
    if wanted.op == "scalar":
        same = fingerprint.of_array(wanted.constant) == fingerprint.of_array(found.constant)
        return MET if same else differ(wanted, found)
    if len(wanted.operands) != len(found.operands) or wanted.index != found.index:
        return differ(wanted, f"another kind of {found}")
    if wanted.op in ELEMENTWISE:
        covered = _TYPES | {"y"} if wanted.op == "pow" else _TYPES
        return _other_params(goal, covered) or _elementwise(goal)
    if wanted.op in _IN_ANY_ORDER:
        return _other_params(goal, _TYPES | _AXES) or _contraction(goal)
    return _as_written(goal)


def _other_params(goal: Goal, covered: frozenset[str] = frozenset()) -> str | None:
    wanted, found = goal.wanted.eqn, goal.found.eqn
    if wanted is None or found is None:
        same = fingerprint.of_array(goal.wanted.constant) == fingerprint.of_array(
            goal.found.constant
        )
        return None if same else differ("a constant array", "another")
    ours, theirs = fingerprint.of_params(wanted), fingerprint.of_params(found)
    for name in sorted({*ours, *theirs} - covered):
        if ours.get(name) != theirs.get(name):
            shown = [f"{name}={eqn.params.get(name)}" for eqn in (wanted, found)]
            if name not in wanted.params or any("\n" in x or len(x) > 200 for x in shown):
                shown = [f"one {name}", "another"]
            return differ(f"{goal.wanted} with {shown[0]}", shown[1])
    return None


def _elementwise(goal: Goal) -> Outcome:
    def labelled(term: Term, labels: Axes) -> list[tuple[Term, Axes]]:
        return [(x, _keep(labels[: len(x.shape)], x.shape)) for x in term.operands]

    ours = labelled(goal.wanted, goal.wanted_labels)
    theirs = labelled(goal.found, goal.found_labels)
    orders = [theirs, theirs[::-1]] if goal.wanted.op in COMMUTATIVE else [theirs]
    return [_pair(ours, order, goal.found) for order in orders]


def _contraction(goal: Goal) -> Outcome:
    """A reduction or a matrix product, whose summed axes get new labels."""
    wanted, found = goal.wanted, goal.found
    first = 1 + max(_present((*goal.wanted_labels, *goal.found_labels)), default=-1)
    sizes, their_sizes = (list(_summed(term).values()) for term in (wanted, found))
    if len(sizes) != len(their_sizes):
        return differ(f"{wanted} over axes of sizes {sizes}", their_sizes)
    ours = _operand_labels(wanted, goal.wanted_labels, range(first, first + len(sizes)))
    ways = []
    for order in itertools.islice(itertools.permutations(range(len(sizes))), _MAX_ORDERS):
        if [sizes[i] for i in order] == their_sizes:
            theirs = _operand_labels(found, goal.found_labels, [first + i for i in order])
            ways.append(_pair(ours, theirs, found))
            if _commutes(found):
                ways.append([x._replace(crossed=True) for x in _pair(ours, theirs[::-1], found)])
    return ways or differ(f"{wanted} over axes of sizes {sizes}", their_sizes)


def _commutes(term: Term) -> bool:
    precision = term.eqn.params.get("precision") if term.eqn else None
    is_even = precision is None or (isinstance(precision, tuple) and precision[0] == precision[1])
    return term.op == "dot_general" and is_even


def _axis_uses(term: Term) -> Sequence[Sequence[AxisUse]]:
    """As `axis_map`, with the axes of a reduction numbered like those of a matmul."""
    operands = (axis_map(term.eqn) if term.eqn else None) or ()
    return [
        [use._replace(pair=a) if use.fate is Fate.REDUCED else use for a, use in enumerate(uses)]
        for uses in operands
    ]


def _summed(term: Term) -> dict[int, Any]:
    """The size of each summed axis by its number, without those of size one."""
    pairs = zip(_axis_uses(term)[0], term.operands[0].shape, strict=True)
    return dict(sorted((use.pair, n) for use, n in pairs if use.pair is not None and n != 1))


def _operand_labels(term: Term, labels: Axes, new: Sequence[int]) -> list[tuple[Term, Axes]]:
    summed: dict[int | None, int] = dict(zip(_summed(term), new, strict=True))
    return [
        (
            x,
            tuple(
                summed.get(use.pair) if use.result is None else labels[use.result] for use in uses
            ),
        )
        for x, uses in zip(term.operands, _axis_uses(term), strict=True)
    ]


def _as_written(goal: Goal) -> Outcome:
    """Any other operation must have the very same parameters and layout."""
    wanted, found = goal.wanted, goal.found
    shapes = [[x.shape for x in (*term.operands, term)] for term in (wanted, found)]
    if shapes[0] != shapes[1]:
        return _other_params(goal) or differ(f"{wanted} on shapes {shapes[0]}", shapes[1])
    if goal.wanted_labels != goal.found_labels:
        return f"the result of {found} lies along other axes than in the pattern"
    pairs = zip(wanted.operands, found.operands, strict=True)
    return _other_params(goal) or [[root_goal(a, b)._replace(reader=found) for a, b in pairs]]


def _pair(
    ours: list[tuple[Term, Axes]], theirs: list[tuple[Term, Axes]], reader: Term
) -> list[Goal]:
    goals = []
    for (wanted, a), (found, b) in zip(ours, theirs, strict=True):
        # Numbered afresh, so that a goal which is reached twice is recognised.
        number: dict[Hashable, int] = {x: i for i, x in enumerate(dict.fromkeys(_present(a + b)))}
        labels = tuple(map(number.get, a)), tuple(map(number.get, b))
        goals.append(Goal(wanted, found, *labels, reader.op == "dot_general", reader=reader))
    return goals


def _base_labels(term: Term, labels: Axes) -> Axes:
    behind = dict(zip(term.axes, labels, strict=True))
    return tuple(behind.get(axis) for axis in range(len(term.base.shape)))


def _keep(labels: Axes, shape: tuple[Any, ...]) -> Axes:
    return tuple(None if size == 1 else x for x, size in zip(labels, shape, strict=True))


def _present(axes: Axes) -> list[int]:
    return [axis for axis in axes if axis is not None]


def argument_goals(attempt: Attempt) -> Iterator[Goal]:
    return (goal for goal in attempt.done if goal.wanted.base.op == "input")
