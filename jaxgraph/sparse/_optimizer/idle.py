"""Reading from an optimizer's graph what one step does to a row whose gradient is zero."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from jaxgraph._core import Node
from jaxgraph._jax.meshes import SHARDINGS, replay_here
from jaxgraph._jax.types import Value, dtype_of, shape_of, size_of, variables
from jaxgraph._primitives import IDENTITIES, REDUCTIONS

from .._lookups.by_row import BY_ELEMENT, COLUMN_MOVES, REPLAYABLE, RESHAPING
from .._lookups.sums import folded
from . import forms, scalars
from .forms import Form, Monomial
from .rowwise import RowWise
from .scalars import Expression, Scalar

_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3}
_GATHERING = RESHAPING | {*SHARDINGS, "convert_element_type", "copy", "concatenate", "stack"}
# Counting the failed tests and comparing that with zero is another way to write `any`.
_LOGIC = {"not", "and", "or", "reduce_and", "reduce_or", "reduce_sum", "add", "gt"}


@dataclass(frozen=True)
class Opaque:
    """A value with no form. That is harmless if it is then multiplied by zero."""

    node: Node | None


class IdleForms:
    """The form of each value, on the assumption that all is finite and that `guards` hold."""

    def __init__(
        self,
        plan: RowWise,
        resting: Collection[int] = (),
        assumed: Mapping[Var, bool] | None = None,
    ) -> None:
        """The `resting` leaves are taken to be zero, and the `assumed` flags to be as given."""
        self._plan, self._facts = plan, plan.step.index
        self._producers, self._constants = self._facts.producers, plan.step.graph._fixed
        self._forms: dict[Var, Form | Opaque] = {grad: {} for grad in plan.grads}
        for leaf, var in enumerate(plan.before):
            self._forms[var] = {} if leaf in resting else {Monomial(leaf): 1.0}
        self._forms.update({var: forms.uniform(x) for var, x in (assumed or {}).items()})
        self._decided, pending = set[Var](), list(assumed or ())
        while pending:
            users = self._facts.live_users(pending.pop())
            found = {x for node in users for x in node.outputs if size_of(x) == 1} - self._decided
            self._decided |= found
            pending += found
        self._when_finite = functools.cache(self._when_finite_uncached)
        self.guards: list[tuple[Scalar, float]] = []
        """Scalars with their assumed values. A step on which one differs visits every row."""

    def __getitem__(self, value: Value) -> Form | Opaque:
        if isinstance(value, Literal):
            return forms.uniform(np.asarray(value.val).item())
        if value not in self._forms:
            self._forms[value] = self._derive(value)
        return self._forms[value]

    def _derive(self, var: Var) -> Form | Opaque:
        node = self._producers.get(var)
        if math.prod(shape_of(var)) == 1:
            return forms.uniform(self._scalar(var))
        if node is None or node.op not in REPLAYABLE or node in self._plan.reductions:
            return Opaque(node)
        if var in self._plan.outside:
            return Opaque(node)
        operands = [self[value] for value in node.inputs]
        form = self._apply(node, operands)
        if form is not None:
            return form
        return next((x for x in operands if isinstance(x, Opaque) and x.node), Opaque(node))

    def _scalar(self, var: Var) -> Scalar:
        """The number if it never changes, so that a literal zero is seen to be one."""
        node = self._producers.get(var)
        if node is None:
            value = self._constants.get(var)
            return var if value is None else np.asarray(value).item()
        is_foldable = var in self._facts.constants or var in self._decided
        if is_foldable and node.op in BY_ELEMENT | RESHAPING:
            operands = [self[value] for value in node.inputs]
            numbers = [forms.constant_of(x) for x in operands if not isinstance(x, Opaque)]
            if all(map(scalars.is_known, numbers)):
                return numbers[0] if node.op in RESHAPING else _on_scalars(node, numbers)
        return var

    def _apply(self, node: Node, operands: Sequence[Form | Opaque]) -> Form | None:
        known = [x for x in operands if not isinstance(x, Opaque)]
        if node.op in SHARDINGS:
            return known[0] if known else None
        if node.op in COLUMN_MOVES:
            return None if any(x != {} for x in operands) else {}
        if node.op == "select_n":
            return self._select(node, operands[0], operands[1:])
        if node.op in BY_ELEMENT and len(known) == len(operands):
            numbers = [forms.constant_of(x) for x in known]
            if all(map(forms.is_uniform, known)) and all(map(scalars.is_known, numbers)):
                return forms.uniform(_on_scalars(node, numbers))
        if (node.op == "mul" and {} in known) or (node.op == "div" and operands[0] == {}):
            return {}
        if len(known) < len(operands):
            return None
        if node.op in RESHAPING:
            return known[0] if self._is_one_number_a_row(known[0]) else None
        if node.op in REDUCTIONS:
            keeps_value = node.op != "reduce_sum" and forms.is_uniform(known[0])
            return known[0] if keeps_value or not known[0] else None
        if all(map(forms.is_uniform, known)):
            value = _on_scalars(node, [forms.constant_of(x) for x in known])
            if node.op in ("max", "min", "clamp") and {} in known:
                # Clipping to bounds that change leaves a zero gradient at zero.
                self.guards.append((value, 0.0))
                return {}
            return forms.uniform(value)
        return _arithmetic(node, known)

    def _is_one_number_a_row(self, form: Form) -> bool:
        shapes = [shape_of(self._plan.before[leaf]) for leaf in forms.leaves_of(form)]
        return all(math.prod(shape[self._plan.rank :]) == 1 for shape in shapes)

    def _select(
        self, node: Node, index: Form | Opaque, cases: Sequence[Form | Opaque]
    ) -> Form | None:
        known = [case for case in cases if not isinstance(case, Opaque)]
        if len(known) == len(cases) and all(case == known[0] for case in known):
            return known[0]
        if isinstance(index, Opaque) or not forms.is_uniform(index):
            return None
        scalar = forms.constant_of(index)
        taken = (
            scalar if scalars.is_known(scalar) else self._when_finite(*variables(node.inputs[:1]))
        )
        if not isinstance(taken, int | float):
            return forms.choose(scalar, known) if len(known) == len(cases) else None
        if taken is not scalar:
            self.guards.append((scalar, taken))
        case = cases[int(taken)]
        return None if isinstance(case, Opaque) else case

    def _when_finite_uncached(self, var: Var) -> bool | None:
        """What a test for NaN or infinity comes to on an ordinary step; None for other tests."""
        node = self._producers.get(var)
        if node is None:
            return None
        if node.op == "is_finite":
            return True
        if node.op in ("eq", "ne"):
            left, right = node.inputs
            if left is right:
                return node.op == "eq"
            is_infinite = any(self._is_infinity(value) for value in node.inputs)
            return node.op == "ne" if is_infinite else None
        if node.op not in _GATHERING | _LOGIC:
            return None
        answers = {self._when_finite(var) for var in variables(node.inputs)}
        answers |= {bool(value.val) for value in node.inputs if isinstance(value, Literal)}
        if node.op in ("and", "or") and (node.op == "or") in answers:
            return node.op == "or"
        answer = answers.pop() if len(answers) == 1 else None
        return answer if answer is None or node.op != "not" else not answer

    def _is_infinity(self, value: Value) -> bool:
        form = self[value]
        return form in (forms.uniform(math.inf), forms.uniform(-math.inf))


def _arithmetic(node: Node, operands: Sequence[Form]) -> Form | None:
    first, last = operands[0], operands[-1]
    types = [dtype_of(value) for value in (node.inputs[0], node.outputs[0])]
    if node.op in IDENTITIES or (node.op in ("add", "sub", "or") and not last):
        return first
    if node.op in ("convert_element_type", "real", "conj") and types[0] == types[1]:
        return first
    # Narrower types round on every step, and no closed form can follow that.
    if not all(dtype in (jnp.float32, jnp.float64) for dtype in types):
        return last if node.op == "add" and not first else None
    match node.op:
        case "add" | "add_any":
            return forms.add(first, last)
        case "sub":
            return forms.add(first, forms.negate(last))
        case "neg":
            return forms.negate(first)
        case "mul":
            return forms.multiply(first, last)
        case "div":
            inverse = forms.power(last, -1)
            return None if inverse is None else forms.multiply(first, inverse)
        case "convert_element_type":
            return first
        case "square":
            return forms.multiply(first, first)
        case "integer_pow":
            return forms.power(first, node.params["y"])
        case "pow":
            exponent = forms.constant_of(last)
            is_fixed = forms.is_uniform(last) and isinstance(exponent, int | float)
            return forms.power(first, exponent) if is_fixed else None  # type: ignore[arg-type]
    return forms.power(first, _EXPONENTS[node.op]) if node.op in _EXPONENTS else None


def _on_scalars(node: Node, operands: Sequence[Scalar]) -> Scalar:
    """Apply an elementwise node to scalars: now if they are known, and otherwise in each step."""

    def run(*numbers: Any) -> Any:
        typed = zip(numbers, node.inputs, strict=True)
        return replay_here(
            node.eqn, [jnp.asarray(x).astype(dtype_of(value)) for x, value in typed]
        )[0]

    if not all(map(scalars.is_known, operands)):
        return Expression(run, tuple(operands))
    return folded(node, *operands)  # type: ignore[arg-type]
