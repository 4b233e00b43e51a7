"""Recognising terms that are exactly a softmax, for which there are faster ways."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .terms import Term, constant

_FLOATS = ("bfloat16", "float16", "float32", "float64")


def bare(term: Term, *, casts: bool) -> Term:
    """Without the views around it and, if asked, the casts between floating types."""
    while term.kind == "view" or (casts and _is_float_cast(term)):
        (term,) = term.operands
    return term


def logits_of(
    weights: Term, *, casts: bool, scalar: Callable[[Term], Any] = constant
) -> Term | None:
    """`x`, if the weights are `exp(x - max(x))` over its sum, along the keys.

    `scalar` reads the constant that fills a term.
    """

    def parts(term: Term | None, op: str, count: int) -> list[Term] | list[None]:
        if term is None or term.op != op or len(term.operands) != count:
            return [None] * count
        return [bare(operand, casts=casts) for operand in term.operands]

    weights = bare(weights, casts=casts)
    if weights.op == "softmax":
        return parts(weights, "softmax", 1)[0]
    exponential, total = parts(weights, "div", 2)
    logits, top = parts(parts(exponential, "exp", 1)[0], "sub", 2)
    top = parts(top, "stop_gradient", 1)[0] or top
    floor, above = parts(top, "max", 2)
    if floor and scalar(floor) == -np.inf:
        top = above
    is_normalised = parts(total, "reduce_sum", 1) == [exponential]
    return logits if is_normalised and parts(top, "reduce_max", 1) == [logits] else None


def _is_float_cast(term: Term) -> bool:
    types = (x.value.aval.dtype.name for x in (term, *term.operands))
    return term.op == "convert_element_type" and all(name in _FLOATS for name in types)
