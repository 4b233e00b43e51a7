"""The law that idle rows follow, in the shape for which there is a closed form."""

from dataclasses import dataclass

import jax.numpy as jnp

from jaxgraph._core import Node
from jaxgraph._jax.types import dtype_of

from .._report import Unproved
from . import forms, scalars
from .forms import Curve, Form
from .idle import IdleForms, Opaque
from .rowwise import RowWise
from .scalars import Scalar

_OTHER_OPTIMIZER = "Give the table another optimizer, such as optax.adamw, with optax.partition."


@dataclass(frozen=True)
class Drift:
    """Adds `gains[target] * source * curve` to each target leaf, as Adam's momentum does."""

    source: int
    curve: Curve
    gains: dict[int, Scalar]


class Dynamics:
    """An idle step adds `changes[target, source] * source` to each target, and then the drifts.

    Raises `Unproved` for an optimizer that does anything else.
    """

    def __init__(self, plan: RowWise) -> None:
        idle = IdleForms(plan)
        self._plan = plan
        self.guards_before: dict[Node, int] = {}
        """For each reduction, how many of the guards it rests on."""
        for node in plan.reductions:
            form = idle[node.inputs[0]]
            if isinstance(form, Opaque) or not forms.is_uniform(form):
                raise Unproved(
                    f"the optimizer takes a {node.op} over all its rows, to which idle rows "
                    "contribute too, as in a trust ratio. Only reductions of the gradient, such "
                    f"as its global norm, can skip them. {_OTHER_OPTIMIZER}",
                    node,
                )
            self.guards_before[node] = len(idle.guards)
        self.changes: dict[tuple[int, int], Scalar] = {}
        drifts: dict[forms.Monomial, Drift] = {}
        for target, value in enumerate(plan.after):
            form = self._checked(target, idle[value])
            self.changes[target, target] = -1.0
            for term, factor in form.items():
                if term.leaf is None:
                    raise self._unproved("adds to idle rows a term that does not die away", target)
                if term.curve:
                    drifts.setdefault(term, Drift(term.leaf, term.curve, {})).gains[target] = factor
                else:
                    is_own = term.leaf == target
                    self.changes[target, term.leaf] = (
                        scalars.minus_one(factor) if is_own else factor
                    )
        self.changes = {pair: x for pair, x in self.changes.items() if not scalars.equals(x, 0)}
        self.drifts, self.guards = list(drifts.values()), idle.guards
        self.moving = {target for target, _ in self.changes}
        self.moving.update(target for drift in self.drifts for target in drift.gains)
        for leaf in self.moving:
            if dtype_of(plan.before[leaf]) not in (jnp.float32, jnp.float64):
                raise self._too_narrow(dtype_of(plan.before[leaf]), None)
        for drift in self.drifts:
            self._check(drift)

    def rate_of(self, leaf: int) -> float | None:
        """The factor by which a leaf decays in each step; None if that is not fixed."""
        change = self.changes.get((leaf, leaf), 0.0)
        return 1 + change if isinstance(change, int | float) else None

    def _checked(self, target: int, form: Form | Opaque) -> Form:
        if not isinstance(form, Opaque):
            return form
        node = form.node
        for value in (*node.inputs, *node.outputs) if node else ():
            dtype = dtype_of(value)
            if jnp.issubdtype(dtype, jnp.inexact) and dtype not in (jnp.float32, jnp.float64):
                raise self._too_narrow(dtype, node)
        raise Unproved(
            f"the optimizer keeps changing rows that get no gradient, and the "
            f"{node.op if node else 'array'} that it applies to them has no closed form. Weight "
            "decay in front of an adaptive rule does this; put it behind, as optax.adamw does. "
            "Otherwise give the table another optimizer, with optax.partition.",
            node,
        )

    def _check(self, drift: Drift) -> None:
        curve, target = drift.curve, next(iter(drift.gains))
        fed = {target for target, source in self.changes if target != source}
        fed.update(target for other in self.drifts for target in other.gains)
        if fed & {drift.source, curve.leaf}:
            raise self._unproved("feeds idle rows back into its own adaptive state", target)
        if not curve.offsets or curve.power <= 0:
            raise self._unproved("divides by state that decays to zero, with no epsilon", target)
        rate, scale_rate = self.rate_of(drift.source), self.rate_of(curve.leaf)
        if rate is None or scale_rate is None:
            return
        if not 0 < scale_rate <= 1 or abs(rate) >= scale_rate ** max(-curve.slope, 0):
            raise self._unproved("moves idle rows by steps that never shrink", target)

    def _unproved(self, fault: str, target: int) -> Unproved:
        node = self._plan.update.index.producer(self._plan.after[target])
        return Unproved(f"the optimizer {fault}. {_OTHER_OPTIMIZER}", node)

    @staticmethod
    def _too_narrow(dtype: object, node: Node | None) -> Unproved:
        return Unproved(
            f"the optimizer keeps changing rows that get no gradient, in {dtype}, whose rounding "
            "no closed form follows. Keep the table and its state in float32; cast in the loss.",
            node,
        )
