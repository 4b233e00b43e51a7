"""Which side of a matrix product each of a rule's arguments binds.

`w @ v`, mapped over `v`, is also `vs @ w.T`, so a matmul of two arguments often has two readings.
Which of them gives the graph's shapes depends on the batch. A replacement that treats the operands
differently must not depend on that, so it gets them in their written order, which `vmap` keeps.
"""

import re
from collections.abc import Sequence

from jaxgraph._primitives import ELEMENTWISE

from . import fingerprint
from .pattern import Pattern
from .proof import argument_goals
from .search import Attempt, Goal
from .terms import Term, Terms, ancestors, core
from .typings import Typing

Matmul = tuple[Goal, Goal]
"""The goals for a matmul's left and right operands in the pattern, both of them arguments."""

# jnp.einsum puts the second operand of such a matmul first, unless the ellipsis is empty.
_BATCH_ON_THE_RIGHT = re.compile(r"\w+,\.\.\.\w+->\.\.\.\w+")
_NEUTRAL = ELEMENTWISE | {"dot_general", "input", "scalar", "view"}


def matmuls(proof: Attempt) -> list[Matmul]:
    """The matmuls of two different arguments."""
    operands: dict[Term | None, dict[Term, Goal]] = {}
    for goal in proof.done:
        if goal.in_matmul and (argument := core(goal.wanted)).op == "input":
            operands.setdefault(goal.reader, {})[argument] = goal
    pairs = ([*goals.values()] for goals in operands.values())
    return [(goals[0], goals[1]) for goals in pairs if len(goals) == 2]


def is_crossed(proof: Attempt) -> bool:
    """Whether the left operand of some matmul in the pattern is the right one in the graph."""
    return any(left.crossed for left, _ in matmuls(proof))


def is_plain_matmul(pattern: Pattern) -> bool:
    """Whether it is one matmul among elementwise steps, to which all axes are alike."""
    ops = [term.op for term in ancestors(pattern.outline.outputs) if not term.inside]
    is_single = len(pattern.outline.outputs) == ops.count("dot_general") == 1
    return is_single and _NEUTRAL.issuperset(ops)


def other_arguments(proof: Attempt) -> list[Term]:
    """The arrays that the pattern takes beside the operands of its matmuls, such as a bias."""
    operands = {core(goal.wanted) for pair in matmuls(proof) for goal in pair}
    arrays = (goal.wanted.base for goal in argument_goals(proof) if goal.found.base.op != "scalar")
    return [term for term in arrays if term.shape and term not in operands]


def is_matrix_by_vector(matmul: Matmul) -> bool:
    left, right = matmul
    return len(left.found.shape) > len(right.found.shape) == 1


def is_einsum_of_one_example(matmul: Matmul, traced: Terms) -> bool:
    """Whether it comes from an einsum, not the pattern's own, that a batch would reorder."""
    scopes = _scopes(matmul[0].reader) if matmul[0].reader else []
    if not (scopes and _BATCH_ON_THE_RIGHT.fullmatch(scopes[-1])):
        return False
    is_own = any(scopes[-1] in _scopes(term) for term in ancestors(traced.outputs))
    return not is_own and (is_matrix_by_vector(matmul) or "vmap" in scopes)


def _scopes(term: Term) -> list[str]:
    """The names of the scopes and transformations around it, the innermost last."""
    if term.eqn is None or term.node is None:
        return []
    records = (*reversed(term.node._enclosing), term.eqn.source_info)
    return [scope.name for record in records for scope in record.name_stack.stack]


def treats_alike(pattern: Pattern, typing: Typing, traced: Terms, found: Sequence[Matmul]) -> bool:
    """Whether the replacement takes both operands of each matmul, by equal steps, to a matmul."""
    if pattern.replacement is None:
        return True
    if (terms := pattern.traced(typing, pattern.replacement)) is None:
        return False
    own = dict(zip(traced.inputs, terms.inputs, strict=True))
    for pair in found:
        left, right = (_way_to_matmul(own[core(goal.wanted)], terms) for goal in pair)
        if left is None or left != right:
            return False
    return True


def _way_to_matmul(term: Term, terms: Terms) -> list[object] | None:
    """The elementwise steps from `term` to the matmul that alone uses it, and that matmul."""
    steps: list[object] = []
    while len(users := [x for x in terms.users.get(term, ()) if not x.inside]) == 1:
        operand, term = term, users[0]
        if term.op == "dot_general":
            return [*steps, term]
        if term.op == "view":
            continue
        others = [x.base for x in term.operands if x is not operand]
        if term.op not in ELEMENTWISE or any(x.op != "scalar" for x in others):
            return None
        constants = (fingerprint.of_array(x.constant) for x in others)
        params = fingerprint.of_params(term.eqn) if term.eqn else {}
        steps.append((term.op, term.dtype, term.operands.index(operand), params, *constants))
    return None
