"""What each block computes when a chain is cut along some axes, and how many sweeps that takes.

A sink that sums along a cut axis is known only once a sweep over all blocks has ended. Whatever
needs it goes into the next sweep, which computes the wide values again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from jax.extend.core import Var

from jaxgraph._analysis import Index
from jaxgraph._core import Node
from jaxgraph._jax.types import Value, is_float, shape_of, variables
from jaxgraph._primitives import (
    MOVES,
    REDUCTIONS,
    Cut,
    EquationCut,
    Straddles,
    cut_from_operand,
    cut_from_result,
)

from .chains import WideChain, compared_to_itself

# For each axis that is cut, where it lies in one array.
Cuts: TypeAlias = tuple[Cut | None, ...]

# Their shares can be put together.
_COMBINED = {*REDUCTIONS, "dot_general", "gather", "argmax", "argmin"}


class Uncuttable(Exception):
    def __init__(self, node: Node) -> None:
        self.node = node


class Axis(NamedTuple):
    """One axis of a chain, followed through all of its nodes."""

    first: Cut
    """In the result of the first seed."""
    nodes: dict[Node, EquationCut]

    def cuts(self) -> Iterator[Cut]:
        return (cut for ends in self.nodes.values() for side in ends for cut in side if cut)

    @property
    def edges(self) -> list[int]:
        """The positions at which any array starts or ends."""
        return sorted({edge for cut in self.cuts() for edge in (cut.start, cut.start + cut.size)})


def axes_of(facts: Index, chain: WideChain) -> tuple[list[Axis], list[Node]]:
    """The axes that can be cut, outermost first, and the nodes that stop the others."""
    shape = shape_of(chain.seeds[0].outputs[0])
    pending = [Cut(dim, 1, size, 1) for dim, size in enumerate(shape) if size > 1][::-1]
    axes, obstacles = [], []
    while pending:
        first = pending.pop()
        try:
            axes.append(follow(facts, chain, first))
        except Uncuttable as obstacle:
            obstacles.append(obstacle.node)
        except Straddles as split:
            if split.cut.size == first.size:
                pending += factors(first, split.major)[::-1]
    return axes, obstacles


def factors(cut: Cut, major: int) -> tuple[Cut, Cut]:
    minor = cut.size // major
    return (
        cut._replace(size=major, inner=cut.inner * minor),
        cut._replace(size=minor, outer=cut.outer * major),
    )


def follow(facts: Index, chain: WideChain, first: Cut) -> Axis:
    """Raises `Uncuttable` unless every value of the core has the axis, and in just one place."""
    nodes: dict[Node, EquationCut] = {}
    pending = [chain.seeds[0].outputs[0]]
    known = {pending[0]: first}
    for value in pending:
        maker = facts.producers[value]
        for node in (maker, *facts.users(value)):
            if node in nodes:
                continue
            if node is maker:
                ends = cut_from_result(node.eqn, node.outputs.index(value), known[value])
            else:
                ends = cut_from_operand(node.eqn, node.eqn.invars.index(value), known[value])
            if ends is None or (ends.is_partial and node.op not in _COMBINED):
                raise Uncuttable(node)
            nodes[node] = ends
            pairs = zip((*node.inputs, *node.outputs), (*ends.inputs, *ends.outputs), strict=True)
            for other, cut in pairs:
                if not isinstance(other, Var) or other not in chain.core:
                    continue
                if cut is None or known.get(other, cut) != cut:
                    raise Uncuttable(node)
                if other not in known:
                    known[other] = cut
                    pending.append(other)
    for node in (*chain.makers, *(x for x in chain.sinks if _reads_core(chain, x))):
        if node not in nodes:
            raise Uncuttable(node)
    return Axis(first, nodes | _side_sinks(facts, chain, nodes))


def _reads_core(chain: WideChain, node: Node) -> bool:
    return not chain.core.keys().isdisjoint(variables(node.eqn.invars))


def _side_sinks(
    facts: Index, chain: WideChain, nodes: dict[Node, EquationCut]
) -> dict[Node, EquationCut]:
    """A sink that reads no part of the core is cut like the first use of what it reads."""
    if nodes.keys() >= chain.sinks.keys():
        return {}
    found = dict(nodes)
    pending = list(nodes)
    for node in pending:
        ends = found[node]
        for value, cut in zip((*node.inputs, *node.outputs), (*ends[0], *ends[1]), strict=True):
            if not (cut and isinstance(value, Var) and value in chain.sides):
                continue
            for other in (facts.producers[value], *facts.users(value)):
                if other not in found and (more := _cut_of(other, value, cut)):
                    found[other] = more
                    pending.append(other)
    return {
        sink: found[sink]
        for sink in chain.sinks
        if sink in found and (sink.op in _COMBINED or not found[sink].is_partial)
    }


def _cut_of(node: Node, value: Var, cut: Cut) -> EquationCut | None:
    """The node's cut, given that of one of its operands or results."""
    try:
        if value in node.eqn.outvars:
            return cut_from_result(node.eqn, node.eqn.outvars.index(value), cut)
        return cut_from_operand(node.eqn, node.eqn.invars.index(value), cut)
    except Straddles:
        return None


class Piece(NamedTuple):
    """A block's part of a value."""

    value: Value
    cuts: Cuts
    step: Step | None
    """What computes it in the block. None if it is taken from the whole array."""


@dataclass(eq=False, repr=False)  # Steps share their inputs, so a repr would grow exponentially.
class Step:
    """A node as a block runs it. One that makes a mask has a step for each way that it is cut."""

    node: Node
    inputs: Sequence[Piece]
    outputs: Sequence[Cuts]
    sweep: int
    """The first in which it can run."""
    is_pinned: bool = False
    """Whether it must give the same bits each time that it runs. See `compared_to_itself`."""
    is_sink: bool = False
    summed: tuple[int, ...] = ()
    """The axes along which it gives only a share of its results."""
    shift: Value | None = None
    """For `sum(exp(x - shift))` that reads `x` itself, and so need not wait for `shift`."""


class Sweeps:
    """`ready` has the first sweep that can read each value whole, and `count` the number of them.

    Along the `complete` axes, a block holds all that matters, so its sums are whole.
    """

    def __init__(
        self, facts: Index, chain: WideChain, axes: Sequence[Axis], complete: Collection[int] = ()
    ) -> None:
        self.sinks: list[Step] = []
        self.steps: dict[Node, Step] = {}
        self.ready: dict[Var, int] = {}
        self._facts, self._chain, self._axes, self._complete = facts, chain, axes, complete
        self._others: dict[tuple[Var, Cuts], Step | None] = {}
        # The values that come from wide ones, and so are not there before the loops.
        self._inner: set[Var] = set(chain.sides)
        compared = (
            x for n in chain.makers if compared_to_itself(facts, chain, n) for x in n.inputs
        )
        self._pinned = {
            n
            for n in facts.ancestors(compared)
            if is_float(n.outputs[0]) and n.op not in MOVES - {"convert_element_type"}
        }
        for node in facts.nodes:
            is_cut = all(node in axis.nodes for axis in axes)
            if is_cut or not self._inner.isdisjoint(variables(node.eqn.invars)):
                self._inner.update(node.eqn.outvars)
            if is_cut:
                self._add(node)
            else:
                self.ready |= dict.fromkeys(node.outputs, self._when_whole(node.inputs))
        self.count = 1 + max((sink.sweep for sink in self.sinks), default=0)

    def _when_whole(self, values: Iterable[Value]) -> int:
        return max((self.ready.get(value, 0) for value in variables(values)), default=0)

    def _add(self, node: Node) -> None:
        ends = [axis.nodes[node] for axis in self._axes]
        step = self.steps[node] = self._step(node, ends)
        if node not in self._chain.sinks:
            return
        step.is_sink = True
        partial = (axis for axis, cuts in enumerate(ends) if cuts.is_partial)
        step.summed = tuple(axis for axis in partial if axis not in self._complete)
        if step.summed and node.op == "reduce_sum":
            _sum_exponentials_online(step)
        self.sinks.append(step)
        shifts = [] if step.shift is None else [step.shift]
        self.ready |= dict.fromkeys(node.outputs, max(step.sweep + 1, self._when_whole(shifts)))

    def _step(self, node: Node, ends: Sequence[EquationCut]) -> Step:
        by_operand = ([x.inputs[slot] for x in ends] for slot in range(len(node.inputs)))
        inputs = list(map(self._piece, node.inputs, map(tuple, by_operand)))
        outputs = [tuple(x.outputs[slot] for x in ends) for slot in range(len(node.outputs))]
        sweeps = (x.step.sweep if x.step else self._when_whole([x.value]) for x in inputs)
        return Step(node, inputs, outputs, max(sweeps, default=0), node in self._pinned)

    def _piece(self, value: Value, cuts: Cuts) -> Piece:
        if not isinstance(value, Var) or value not in self._inner:
            return Piece(value, cuts, None)
        node = self._facts.producers[value]
        if step := self.steps.get(node):
            is_aligned = step.outputs[node.outputs.index(value)] == cuts and not step.summed
            return Piece(value, cuts, step if is_aligned else None)
        if (value, cuts) not in self._others:
            whole = EquationCut((None,) * len(node.inputs), (None,) * len(node.outputs))
            ends = [whole if cut is None else _cut_of(node, value, cut) for cut in cuts]
            can_cut = any(cuts) and all(map(_has_no_edge, ends, cuts))
            self._others[value, cuts] = self._step(node, [*filter(None, ends)]) if can_cut else None
        return Piece(value, cuts, self._others[value, cuts])


def _has_no_edge(ends: EquationCut | None, result: Cut | None) -> bool:
    """Whether the operands reach as far as the result. Blocks stop only at the core's edges."""
    return ends is not None and all(
        cut.start <= result.start and cut.start + cut.size >= result.start + result.size
        for cut in ends.inputs
        if cut and result
    )


def _sum_exponentials_online(total: Step) -> None:
    """`sum(exp(x - c))` is `exp(m - c) * sum(exp(x - m))`, with `m` the maximum so far.

    That spares a softmax along a cut axis one sweep.
    """
    exp = total.inputs[0].step
    sub = exp.inputs[0].step if exp and exp.node.op == "exp" else None
    if not (sub and sub.node.op == "sub" and is_float(sub.node.outputs[0])):
        return
    (x, shift), shape = sub.inputs, shape_of(sub.node.outputs[0])
    rows = tuple(1 if dim in total.node.params["axes"] else n for dim, n in enumerate(shape))
    fits = shape_of(x.value) == shape and shape_of(shift.value) in (rows, ())
    if fits and x.step and x.step.sweep < total.sweep:
        total.inputs, total.sweep, total.shift = [x], x.step.sweep, shift.value
