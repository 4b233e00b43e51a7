"""The law that idle rows follow, in the shape for which there is a closed form."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
from jax.extend.core import Var

from jaxgraph._core import Node
from jaxgraph._jax.types import dtype_of, shape_of, size_of
from jaxgraph._primitives import COMPARISONS

from .._lookups.sums import known_number
from .._report import Unproved
from . import forms, scalars
from .forms import Curve, Form
from .idle import IdleForms, Opaque
from .rowwise import RowWise
from .scalars import Scalar

# For a period of accumulation that the graph does not show.
_USUAL_PERIOD = 16
_OTHER_OPTIMIZER = "Give the table another optimizer, such as optax.adamw, with optax.partition."


@dataclass(frozen=True)
class Drift:
    """Adds `gains[target] * source * curve` to each target leaf, as Adam's momentum does."""

    source: int
    curve: Curve
    gains: dict[int, Scalar]


@dataclass(frozen=True)
class Accumulation:
    """Leaves that gather gradients, and are emptied every few steps, as in `optax.MultiSteps`.

    Rows in which they are not zero count as touched, so for an idle row they are at rest.
    """

    leaves: tuple[int, ...] = ()
    emptying: Mapping[Var, bool] | None = None
    """What the step's flags are when that happens."""
    period: int = 1
    """A guess, on which only speed depends."""

    @classmethod
    def find(cls, plan: RowWise) -> "Accumulation":
        idle, leaves, emptying, periods = IdleForms(plan), [], dict[Var, bool](), []
        for leaf, value in enumerate(plan.after):
            form = idle[value]
            if leaf == 0 or isinstance(form, Opaque) or list(form) != [forms.Monomial(leaf)]:
                continue
            used = (
                x for node in plan.nodes_behind([value]) for x in node.inputs if size_of(x) == 1
            )
            nodes = plan.step.index.ancestors(used, _is_on_scalars)
            tests = [x.outputs[0] for x in nodes if x.op in COMPARISONS and _is_on_scalars(x)]
            for assumed in ({test: outcome} for test in tests for outcome in (True, False)):
                if IdleForms(plan, assumed=assumed)[value] == {}:
                    leaves.append(leaf)
                    emptying |= assumed
                    periods.append(_period(plan, *assumed))
                    break
        return cls(tuple(leaves), emptying, max(periods, default=1))


def _is_on_scalars(node: Node) -> bool:
    return all(size_of(x) == 1 for x in (*node.inputs, *node.outputs))


def _period(plan: RowWise, test: Var) -> int:
    """From `count == period - 1`, or from `count % period` compared with a fixed number."""
    facts, graph = plan.step.index, plan.step.graph
    fixed = [x for v in facts.producers[test].inputs if (x := known_number(graph, v)) is not None]
    nodes = facts.ancestors([test], _is_on_scalars) if fixed else []
    divisors = [known_number(graph, node.inputs[1]) for node in nodes if node.op == "rem"]
    found = [x for x in (*divisors, *(x + 1 for x in fixed)) if x is not None and 1 < x < 2**16]
    return int(max(found, default=_USUAL_PERIOD))


class Dynamics:
    """An idle step adds `changes[target, source] * source` to each target, and then the drifts.

    Raises `Unproved` for an optimizer that does anything else.
    """

    def __init__(
        self,
        plan: RowWise,
        resting: tuple[int, ...] = (),
        assumed: Mapping[Var, bool] | None = None,
    ) -> None:
        self._plan, self.resting = plan, resting
        self._idle = idle = IdleForms(plan, resting, assumed)
        self.guards_before: dict[Node, int] = {}
        """For each reduction, how many of the guards it rests on."""
        for node in plan.reductions:
            idle[node.inputs[0]]
            self.guards_before[node] = len(idle.guards)
        self.changes: dict[tuple[int, int], Scalar] = {}
        drifts: dict[forms.Monomial, Drift] = {}
        for target, value in enumerate(plan.after):
            if target in resting:
                continue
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

        self.reductions: dict[Node, Form] = {}
        """What an idle row adds to each reduction for which that has a closed form."""
        self.squared: set[int] = set()
        """The leaves whose inner products over all rows those need."""
        for node in plan.reductions:
            self._add_reduction(node, idle[node.inputs[0]])

    def _add_reduction(self, node: Node, form: Form | Opaque) -> None:
        leaves = None if isinstance(form, Opaque) else self._leaves_to_square(node, form)
        if leaves is not None and not isinstance(form, Opaque):
            self.reductions[node] = form
            self.squared |= leaves
            return
        plan, (operand,) = self._plan, node.inputs
        is_stopped = plan.is_stopped(operand) and not plan.needs_gradient(operand)
        if node in plan.step.index.ancestors(plan.after) and not is_stopped:
            doer = "optimizer" if "jvp" not in str(node.eqn.source_info.name_stack) else "loss"
            cure = (
                _OTHER_OPTIMIZER
                if doer == "optimizer"
                else "Apply it to the rows after the lookup."
            )
            raise Unproved(
                f"the {doer} takes a {node.op} over all its rows, to which idle rows contribute "
                "too, as in a trust ratio or a normalization. Only reductions of the gradient, "
                f"such as its global norm, can skip them. {cure}",
                node,
            )
        if plan.needs_gradient(operand):
            raise Unproved(
                f"this {node.op} runs over all rows of its update or its new value, as a metric "
                "of their norm does, and idle rows contribute too. Compute that now and then, "
                "outside the step. A norm of the gradient costs nothing.",
                node,
            )

    def _leaves_to_square(self, node: Node, form: Form) -> set[int] | None:
        """A sum of squares follows a linear law if the leaves do. None for any other reduction."""
        if forms.is_uniform(form):
            return set()
        is_total = node.op == "reduce_sum" and not shape_of(node.outputs[0])
        if not is_total or any(x.second is None and x != forms.CONSTANT for x in form):
            return None
        leaves = forms.leaves_of(form)
        for _ in self._plan.before:
            leaves |= {source for target, source in self.changes if target in leaves}
        shapes = {shape_of(self._plan.before[leaf]) for leaf in leaves | self.squared}
        is_drifting = any(leaves.intersection(drift.gains) for drift in self.drifts)
        return None if is_drifting or shapes != {shape_of(node.inputs[0])} else leaves

    def rate_of(self, leaf: int) -> float | None:
        """The factor by which a leaf decays in each step; None if that is not fixed."""
        change = self.changes.get((leaf, leaf), 0.0)
        return 1 + change if isinstance(change, int | float) else None

    def _checked(self, target: int, form: Form | Opaque) -> Form:
        if not _is_nonlinear(form):
            return form  # type: ignore[return-value]
        plan = self._plan
        node = (
            form.node if isinstance(form, Opaque) else plan.step.index.producer(plan.after[target])
        )
        for value in (*node.inputs, *node.outputs) if node else ():
            dtype = dtype_of(value)
            if jnp.issubdtype(dtype, jnp.inexact) and dtype not in (jnp.float32, jnp.float64):
                raise self._too_narrow(dtype, node)
        is_decay_in_front = any(
            plan.before[0] in plan.leaves_behind([new]) and _is_nonlinear(self._idle[new])
            for old, new in zip(plan.before[1:], plan.after[1:], strict=True)
            if old in plan.leaves_behind(plan.after[:1])
        )
        cure = (
            "A penalty on the whole table, or weight decay in front of an adaptive rule, does "
            "this. Use weight decay and put it behind, as optax.adamw does."
            if is_decay_in_front
            else _OTHER_OPTIMIZER
        )
        raise Unproved(
            f"the optimizer may change rows that get no gradient, and the "
            f"{node.op if node else 'array'} that it applies to them has no closed form. {cure}",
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
        node = self._plan.step.index.producer(self._plan.after[target])
        return Unproved(f"the optimizer {fault}. {_OTHER_OPTIMIZER}", node)

    @staticmethod
    def _too_narrow(dtype: object, node: Node | None) -> Unproved:
        return Unproved(
            f"the optimizer keeps changing rows that get no gradient, in {dtype}, whose rounding "
            "no closed form follows. Keep the table and its state in float32; cast in the loss.",
            node,
        )


def _is_nonlinear(form: Form | Opaque) -> bool:
    return isinstance(form, Opaque) or any(term.second is not None for term in form)
