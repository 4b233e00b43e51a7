"""An algebra for the values of an idle row, as functions of that row's table entry and state.

The entry and the state are the row's leaves, numbered from 0. A form is a sum of terms, each a
scalar times at most one leaf and either a curve or a second leaf. An operation whose result is no
such sum gives None.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from . import scalars
from .scalars import Scalar


@dataclass(frozen=True)
class Curve:
    """A nonlinear function of one leaf, such as 1 / (sqrt(leaf / c) + eps).

    It starts as `scale * leaf ** power`, and each stage turns y into `(y + offset) ** exponent`.
    """

    leaf: int
    power: float = 1.0
    scale: Scalar = 1.0
    offsets: tuple[Scalar, ...] = ()
    exponents: tuple[float, ...] = ()

    @property
    def slope(self) -> float:
        """The steepest that it can be, as a power of the leaf."""
        return self.power * math.prod(self.exponents)

    def times(self, factor: Scalar) -> Curve:
        """Move a positive factor inside, through every stage."""
        offsets = []
        for offset, exponent in zip(self.offsets[::-1], self.exponents[::-1], strict=True):
            factor = scalars.power(factor, 1 / exponent)
            offsets.append(scalars.multiply(factor, offset))
        scale = scalars.multiply(factor, self.scale)
        return replace(self, scale=scale, offsets=tuple(offsets[::-1]))


class Monomial(NamedTuple):
    leaf: int | None = None
    curve: Curve | None = None
    second: int | None = None


CONSTANT = Monomial()
Form: TypeAlias = Mapping[Monomial, Scalar]


def uniform(value: Scalar) -> Form:
    return {} if scalars.equals(value, 0) else {CONSTANT: value}


def is_uniform(form: Form) -> bool:
    return all(term == CONSTANT for term in form)


def constant_of(form: Form) -> Scalar:
    return form.get(CONSTANT, 0.0)


def leaves_of(form: Form) -> set[int]:
    plain = {leaf for term in form for leaf in (term.leaf, term.second) if leaf is not None}
    return plain | {term.curve.leaf for term in form if term.curve}


def add(a: Form, b: Form) -> Form:
    total = {term: scalars.add(a.get(term, 0.0), b.get(term, 0.0)) for term in (*a, *b)}
    return {term: factor for term, factor in total.items() if not scalars.equals(factor, 0)}


def negate(a: Form) -> Form:
    return {term: scalars.multiply(factor, -1.0) for term, factor in a.items()}


def multiply(a: Form, b: Form) -> Form | None:
    product: Form = {}
    for left, x in a.items():
        for right, y in b.items():
            factors = (left.leaf, left.second, right.leaf, right.second)
            leaves = sorted(leaf for leaf in factors if leaf is not None)
            curves = [curve for curve in (left.curve, right.curve) if curve]
            if len(curves) > 1 or len(leaves) + len(curves) > 2:
                return None
            first, second, *_ = *leaves, None, None
            term = Monomial(first, left.curve or right.curve, second)
            product = add(product, {term: scalars.multiply(x, y)})
    return product


def power(form: Form, exponent: float) -> Form | None:
    if exponent == 1:
        return form
    offset = constant_of(form)
    if is_uniform(form):
        return uniform(scalars.power(offset, exponent))
    if exponent == 2:
        return multiply(form, form)
    (term, factor), *others = [item for item in form.items() if item[0] != CONSTANT]
    curve = term.curve if term.leaf is None else None if term.curve else Curve(term.leaf)
    # A curve is for leaves that are never negative, which a square does not suggest.
    is_whole = exponent >= 0 and float(exponent).is_integer()
    if others or curve is None or term.second is not None or is_whole:
        return None
    if not scalars.equals(offset, 0):
        curve = curve.times(factor)
        offsets, exponents = (*curve.offsets, offset), (*curve.exponents, exponent)
        return {Monomial(curve=replace(curve, offsets=offsets, exponents=exponents)): 1.0}
    if curve.exponents:
        curve = replace(curve, exponents=(*curve.exponents[:-1], curve.exponents[-1] * exponent))
    else:
        curve = Curve(curve.leaf, curve.power * exponent)
    return {Monomial(curve=curve): scalars.power(factor, exponent)}


def choose(index: Scalar, cases: Sequence[Form]) -> Form:
    terms = dict.fromkeys(term for case in cases for term in case)
    return {term: scalars.choose(index, *(case.get(term, 0.0) for case in cases)) for term in terms}
