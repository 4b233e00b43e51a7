"""The exact comparison, of a graph with the pattern as traced for the types at hand.

Axes carry labels from the results down to the arguments. So the order in which either side keeps
its axes does not matter, while a sum or a broadcast along another axis never passes.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from . import fingerprint
from .search import COMMUTATIVE, MET, Attempt, Goal, Outcome, differ
from .terms import Axes, Term, own_axes

ELEMENTWISE = (COMMUTATIVE - {"dot_general"}) | frozenset(
    {"abs", "atan2", "ceil", "clamp", "convert_element_type", "cos", "cosh", "div", "erf", "erfc"}
    | {"erf_inv", "exp", "exp2", "expm1", "floor", "is_finite", "le", "log", "log1p", "logistic"}
    | {"lt", "neg", "not", "pow", "rem", "round", "rsqrt", "select_n", "sign", "sin", "sinh"}
    | {"sqrt", "stop_gradient", "sub", "tan", "tanh"}
)
_REDUCTIONS = frozenset(f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or"))
# What the labels, the operands and the dtypes already cover.
_COVERED = frozenset(
    {"axes", "dimension_numbers", "new_dtype", "preferred_element_type", "weak_type", "y"}
)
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
        return _bind(goal, attempt, any_order or goal.in_product)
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
        return _other_params(goal, _COVERED) or _elementwise(goal)
    if wanted.op in _REDUCTIONS or wanted.op == "dot_general":
        return _other_params(goal, _COVERED) or _contraction(goal)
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
    sizes, their_sizes = _summed_sizes(wanted), _summed_sizes(found)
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
    precision = _params(term).get("precision")
    is_even = precision is None or (isinstance(precision, tuple) and precision[0] == precision[1])
    return term.op == "dot_general" and is_even


def _summed_sizes(term: Term) -> list[Any]:
    params, shape = _params(term), term.operands[0].shape
    axes = params["dimension_numbers"][0][0] if term.op == "dot_general" else params["axes"]
    return [shape[axis] for axis in axes if shape[axis] != 1]


def _operand_labels(term: Term, labels: Axes, new: Sequence[int]) -> list[tuple[Term, Axes]]:
    params = _params(term)
    summed, batched = params.get("dimension_numbers") or ([params["axes"]], [()])
    free = iter(labels[len(batched[0]) :])
    result = []
    for operand, its_summed, its_batched in zip(term.operands, summed, batched, strict=True):
        known = dict(zip(its_batched, labels, strict=False)) | dict.fromkeys(its_summed)
        known.update(zip((a for a in its_summed if operand.shape[a] != 1), new, strict=True))
        axes = range(len(operand.shape))
        result.append((operand, tuple(known[a] if a in known else next(free) for a in axes)))
    return result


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


def _params(term: Term) -> dict[str, Any]:
    return term.eqn.params if term.eqn else {}


def argument_goals(attempt: Attempt) -> Iterator[Goal]:
    return (goal for goal in attempt.done if goal.wanted.base.op == "input")
