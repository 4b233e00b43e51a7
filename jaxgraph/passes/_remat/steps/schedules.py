"""What it costs, in memory and in work, to keep some forward values and compute the rest again.

A value that is not kept is computed once more, just before the backward pass first needs it.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from jax.extend.core import Var

from jaxgraph._analysis import index
from jaxgraph._analysis.memory import (
    BARRIER,
    Buffers,
    DeviceModel,
    Instruction,
    Lifetimes,
    lifetimes,
)
from jaxgraph._analysis.work import total_flops
from jaxgraph._core import Graph, Node
from jaxgraph._jax.subjaxprs import equations
from jaxgraph._primitives import TABLE, multiplies

from ..obstacles import is_forced, obstacle_in_step
from .extrema import with_own_extrema
from .phases import holds_backward_pass

# Writing a byte and reading it back takes about as long as this many operations.
_TRAFFIC = 8
# Values that are always kept, being small, come to at most this share of the memory.
_SMALL_SHARE = 0.03


class Schedule(NamedTuple):
    kept: frozenset[int]
    """The values that last from the forward pass to the backward pass."""
    order: list[int]
    """The instructions as they run. `~i` is a repeat of instruction `i`."""
    memory: Lifetimes
    peak: int
    heavy: int
    """The FLOPs of the matmuls and the like that run again."""
    cost: int
    """All that runs again or is stored for it, in FLOPs."""


class Stacking(NamedTuple):
    """For the two bodies of a loop and its backward loop, joined into one graph."""

    length: int
    late: Collection[Node]
    carried: Sequence[Var]
    cotangents: list[Var]
    varying: Collection[Var]
    """The values that differ from step to step. No other is worth a row for each."""


class Residuals:
    """A graph's values and instructions by number, and which of them may be dropped or repeated."""

    def __init__(self, graph: Graph, device: DeviceModel, stacking: Stacking | None = None) -> None:
        self.given, self.device = graph, device
        self.graph, comparisons, self._own_extrema, self.compared = with_own_extrema(graph)
        self.facts = index(self.graph)
        carried = stacking.carried if stacking else ()
        self.buffers = buffers = Buffers(self.facts, device, carried)
        self.instructions, self.nodes = buffers.instructions, buffers.owners
        self.stacking = stacking
        self.length = stacking.length if stacking else 0
        self.plain = buffers.lifetimes()
        self.makers = {x: i for i, step in enumerate(self.instructions) for x in step.results}
        is_late: Callable[[Node], bool] = (
            stacking.late.__contains__ if stacking else holds_backward_pass
        )
        self.is_late = [is_late(comparisons.get(node, node)) for node in self.nodes]
        self.sizes = list(buffers.sizes)
        for value in () if stacking else self.plain.results:
            self.sizes[value] = 0

        # Only forward values are listed as what an instruction reads.
        constants = {buffers.numbers.get(value) for value in self.facts.constants}
        self.early = [x for x in range(len(self.sizes)) if self._is_early(x) and x not in constants]
        early = set(self.early)
        self.reads = [[x for x in step.operands if x in early] for step in self.instructions]
        self.needed = {x for i, late in enumerate(self.is_late) if late for x in self.reads[i]}

        whole = self.plain.usage.max(initial=0)
        self.small = int(_SMALL_SHARE * whole / max(len(early), 32))
        self.can_repeat = [
            not late and node.op != BARRIER and obstacle_in_step(node) is None
            for node, late in zip(self.nodes, self.is_late, strict=True)
        ]
        self.unkept = {x for x in early if self._is_never_kept(x, stacking)}
        self.fixed = {
            x
            for x in early - self.unkept
            if not self.is_repeatable(x) or (self.sizes[x] <= self.small and not self.is_alias(x))
        }
        self.costs = [self._cost(i) if can else 0 for i, can in enumerate(self.can_repeat)]
        self._heavy_flops = [
            total_flops(node.eqn) if can and self.is_heavy(node) else 0
            for node, can in zip(self.nodes, self.can_repeat, strict=True)
        ]
        self.simulated = 0
        """The instructions counted so far, which bound a search alike on every machine."""

    def is_repeatable(self, value: int) -> bool:
        return value in self.makers and self.can_repeat[self.makers[value]]

    def is_alias(self, value: int) -> bool:
        return self.instructions[self.makers[value]].kernel.is_alias

    def is_marked(self, value: int) -> bool:
        return is_forced(self.nodes[self.makers[value]])

    def is_heavy(self, node: Node) -> bool:
        """Whether it is a matmul, a convolution, a loop or something unknown, or holds one."""
        kernel_names = (eqn.primitive.name for eqn in equations(node.eqn))
        wrappers = ("jit", "custom_jvp_call", "custom_vjp_call")
        return multiplies(node.eqn) or any(
            x not in TABLE and x not in wrappers for x in kernel_names
        )

    def storing_cost(self, value: int) -> int:
        """What keeping it adds, if XLA would otherwise never write it to memory."""
        return 0 if value in self.plain.spans else _TRAFFIC * self.sizes[value]

    def schedule(self, keeping: Iterable[int]) -> Schedule:
        """Of these values, those are kept that the backward pass turns out to need."""
        available, count = self.fixed.union(keeping), len(self.sizes)
        kept: set[int] = set()
        repeated: set[int] = set()
        order: list[int] = []
        run: list[Instruction] = []

        def renumbered(i: int) -> list[int]:
            dropped = [x for x in self.reads[i] if x not in available]
            return [x + count * (x in dropped) for x in self.instructions[i].operands]

        for i, step in enumerate(self.instructions):
            if self.is_late[i] and self.reads[i]:
                pending, group = list(self.reads[i]), []
                while pending:
                    if (value := pending.pop()) in available:
                        kept.add(value)
                    elif (maker := self.makers[value]) not in repeated:
                        repeated.add(maker)
                        group.append(maker)
                        pending += self.reads[maker]
                for maker in sorted(group):
                    kernel, _, results = self.instructions[maker]
                    order.append(~maker)
                    run.append(Instruction(kernel, renumbered(maker), [x + count for x in results]))
                step = Instruction(step.kernel, renumbered(i), step.results)
            order.append(i)
            run.append(step)
        self.simulated += len(run)
        memory = lifetimes(run, self.buffers.sizes * 2, self.buffers.returned, kept)
        peak = int(memory.usage.max(initial=0)) + self.length * sum(self.sizes[x] for x in kept)
        heavy = sum(self._heavy_flops[i] for i in repeated)
        cost = sum(self.costs[i] for i in repeated) + sum(map(self.storing_cost, kept))
        return Schedule(frozenset(kept), order, memory, peak, heavy, cost)

    def _is_early(self, value: int) -> bool:
        return value not in self.makers or not self.is_late[self.makers[value]]

    def _is_never_kept(self, value: int, stacking: Stacking | None) -> bool:
        """What an alias stands for is kept in its place."""
        if not self.is_repeatable(value):
            return False
        variable = self.buffers.values[value]
        if variable in self._own_extrema:
            return True
        is_invariant = stacking and variable not in stacking.varying
        return bool(self.is_alias(value) or self.is_marked(value) or is_invariant)

    def _cost(self, i: int) -> int:
        stored = (x for x in self.instructions[i].results if x in self.plain.spans)
        return total_flops(self.nodes[i].eqn) + _TRAFFIC * sum(self.sizes[x] for x in stored)
