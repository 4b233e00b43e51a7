"""The first, loose comparison: operations only, whatever their shapes, dtypes and parameters.

It only suggests what the arguments might be. `proof` decides.
"""

from collections.abc import Callable, Iterator

import numpy as np

from .search import COMMUTATIVE, MET, Attempt, Goal, Outcome, differ
from .terms import Term

# Whether a pattern has these depends on the types that it is traced with.
_INCIDENTAL = frozenset({"view", "convert_element_type", "reshape"})


def descent(term: Term, literal: bool = False) -> Iterator[Term]:
    """The term, and those below it down to the first that computes something."""
    while term.op in _INCIDENTAL and not literal:
        yield term
        term = term.operands[0]
    yield term


def core(term: Term, literal: bool = False) -> Term:
    while term.op in _INCIDENTAL and not literal:
        term = term.operands[0]
    return term


def root_op(term: Term, literal: bool) -> str:
    """What a term is indexed by."""
    term = core(term, literal)
    while term.inside:
        term = core(term.inside)
    return term.op


def outline_step(literal: bool) -> Callable[[Goal, Attempt], Outcome]:
    def step(goal: Goal, attempt: Attempt) -> Outcome:
        wanted, found = core(goal.wanted, literal), core(goal.found, literal)
        if not wanted.varies:
            return differ(wanted, found) if found.varies else MET
        if wanted.op == "input":
            return attempt.bind(wanted, "scalar" if found.op == "scalar" else found)
        ways = []
        if wanted.op == found.op and len(wanted.operands) == len(found.operands):
            orders = [found.operands, found.operands[::-1]][: 1 + (wanted.op in COMMUTATIVE)]
            in_product = wanted.op == "dot_general"
            for order in orders:
                pairs = zip(wanted.operands, order, strict=True)
                ways.append([Goal(a, b, in_product=in_product, reader=found) for a, b in pairs])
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
