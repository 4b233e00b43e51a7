"""Finding chains: connected values that all run along both long axes of an outer product.

Such a value is *wide*. This search is only a guess at what is worth cutting. `sweeps` proves
that a cut is right.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from jax.extend.core import Var

from jaxgraph._analysis import Index
from jaxgraph._core import Node
from jaxgraph._jax.subjaxprs import equations, primal_of
from jaxgraph._jax.types import Value, byte_size, dtype_of, shape_of, size_of, variables
from jaxgraph._primitives import COMPARISONS, ELEMENTWISE, axis_map

from .flatten import is_light
from .marks import Marks, has_fixed_shapes, outer_marks, wide_beside, wide_operands, wide_results

# How far a mask or a cotangent is followed away from the chain, and past how many readers.
_MAX_DETOUR, _MAX_READERS = 16, 8


@dataclass(eq=False)
class WideChain:
    seeds: list[Node] = field(default_factory=list)
    """The outer products that it starts from. A backward pass adds its own."""
    core: dict[Var, Marks] = field(default_factory=dict)
    """The wide values that come from the seeds."""
    sides: dict[Var, Marks] = field(default_factory=dict)
    """The wide values that are made from small ones alone, as masks are. Chains may share them."""
    makers: dict[Node, None] = field(default_factory=dict)
    """The nodes that make the core."""
    sinks: dict[Node, None] = field(default_factory=dict)
    """The nodes that make small values from wide ones."""
    escapes: list[tuple[Var, Node | None]] = field(default_factory=list)
    """Values of the core that are needed whole, each with a reader, or None if it is returned."""

    @property
    def nodes(self) -> list[Node]:
        return [*self.makers, *self.sinks]

    @property
    def size(self) -> int:
        """The numbers in its largest value."""
        return int(max(map(size_of, (*self.core, *self.sides))))

    @property
    def lengths(self) -> tuple[int, int]:
        """Of its two long axes."""
        value = self.seeds[0].outputs[0]
        rows, columns = (shape_of(value)[dim] for dim in self.core[value])
        return rows, columns

    def is_wide(self, value: Value) -> bool:
        return isinstance(value, Var) and (value in self.core or value in self.sides)


def find_chains(facts: Index, is_seed: Callable[[Node], bool]) -> list[WideChain]:
    """The chains that start at the outer products which `is_seed` accepts, matmuls first."""
    chains: list[WideChain] = []
    seen: set[Var] = set()
    for is_matmul in (True, False):
        for node in facts.live:
            is_new = node.eqn.outvars and node.eqn.outvars[0] not in seen
            is_tried = is_new and (node.op == "dot_general") == is_matmul and is_seed(node)
            if is_tried and (marks := outer_marks(facts, node)):
                chains.append(chain := _ChainSearch(facts, node, marks).chain)
                seen.update(chain.core, chain.sides)
    return chains


def holds_exponential(node: Node) -> bool:
    inside = equations(node.eqn) if primal_of(node.eqn) else [node.eqn]
    return any(eqn.primitive.name in ("exp", "exp2") for eqn in inside)


def compared_to_itself(facts: Index, chain: WideChain, node: Node) -> list[Node]:
    """If the node compares the core with a threshold that comes from it, the nodes that make that.

    The gradient of a maximum looks for the number that equals it. Computed again with another
    rounding, no number would.
    """
    if node.op not in COMPARISONS:
        return []
    others = [value for value in variables(node.eqn.invars) if value not in chain.core]
    near = facts.ancestors(others, lambda x: is_light(x) and x not in chain.sinks, 2 * _MAX_DETOUR)
    path: list[Node] = []
    for other in near:
        if other in chain.sinks or (
            is_light(other) and any(facts.producer(x) in path for x in other.inputs)
        ):
            path.append(other)
    return path


class _ChainSearch:
    def __init__(self, facts: Index, seed: Node, marks: Marks) -> None:
        self.chain, self._facts = WideChain(), facts
        self._from_matmul = seed.op not in ELEMENTWISE
        self._pending: list[Var] = []
        self._operands: list[tuple[Var, Marks]] = []
        self._add_seed(seed, marks)
        # An operand is known to be no part of the core only once the core has stopped growing.
        while self._pending or self._operands:
            if self._pending:
                self._forward(self._pending.pop())
            else:
                self._backward(*self._operands.pop())
        self._keep_needed_sides()
        self._add_side_sinks()

    def _add_seed(self, node: Node, marks: Marks) -> None:
        self.chain.seeds.append(node)
        self.chain.makers[node] = None
        self._add_core(node.outputs[0], marks)
        if node.op != "dot_general":
            self._operands += wide_operands(node, 0, marks)

    def _add_core(self, value: Var, marks: Marks) -> None:
        if value not in self.chain.core:
            self.chain.sides.pop(value, None)
            self.chain.core[value] = marks
            self._pending.append(value)

    def _forward(self, value: Var) -> None:
        chain, marks = self.chain, self.chain.core[value]
        if value in self._facts.returned:
            chain.escapes.append((value, None))
        for node in self._facts.live_users(value):
            if node in chain.makers or node in chain.sinks:
                continue
            if not (node.op == "dot_general" or is_light(node)):
                chain.escapes.append((value, node))
                continue
            slot = node.eqn.invars.index(value)
            results = wide_results(self._facts, node, slot, marks, self._from_matmul)
            (chain.makers if results else chain.sinks)[node] = None
            for result, carried in results:
                self._add_core(result, carried)
            self._operands += wide_beside(node, slot, marks)

    def _backward(self, value: Var, marks: Marks) -> None:
        if self.chain.is_wide(value) or (node := self._facts.producer(value)) is None:
            return
        if node in self.chain.sinks or (node.op == "dot_general" and marks[0] == marks[1]):
            return
        if node.op == "dot_general":
            uses = axis_map(node.eqn) or ()
            holders = [{use.result for use in axes}.issuperset(marks) for axes in uses]
            if not any(holders) and has_fixed_shapes(node):
                self._add_seed(node, marks)
                return
            if size_of(value) > 2 * max(map(size_of, node.inputs)):
                return
        elif not is_light(node):
            return
        self.chain.sides[value] = marks
        self._operands += wide_operands(node, node.eqn.outvars.index(value), marks)

    def _keep_needed_sides(self) -> None:
        """What is smaller than the whole arrays that it is made from is best made outside."""
        chain, facts = self.chain, self._facts
        whole: dict[Var, int] = {}
        for value in sorted(chain.sides, key=lambda side: facts.positions[facts.producers[side]]):
            node = facts.producers[value]
            operands = wide_operands(node, node.eqn.outvars.index(value), chain.sides[value])
            read = sum(whole.get(x, byte_size(x)) for x, _ in operands)
            if read <= byte_size(value):
                whole[value] = read
        reached = facts.ancestors(
            (x for node in chain.nodes for x in variables(node.eqn.invars) if x in whole),
            lambda node: not whole.keys().isdisjoint(node.eqn.outvars),
        )
        kept = {value for node in reached for value in node.eqn.outvars if value in whole}
        chain.sides = {value: marks for value, marks in chain.sides.items() if value in kept}

    def _add_side_sinks(self) -> None:
        """A backward pass also sums its one-hot labels, which would then have to exist whole."""
        chain = self.chain
        for value, marks in list(chain.sides.items()):
            readers = self._facts.live_users(value)
            for node in (
                readers if dtype_of(value) != np.bool_ and len(readers) <= _MAX_READERS else ()
            ):
                if found := self._detour(node, value, marks):
                    chain.sides.update(found[0])
                    chain.sinks.update(dict.fromkeys(found[1]))

    def _detour(
        self, first: Node, value: Var, marks: Marks
    ) -> tuple[dict[Var, Marks], list[Node]] | None:
        """The sides and sinks that follow from one reader, if they need no other wide value."""
        chain, sides, sinks = self.chain, dict[Var, Marks](), []
        pending = [(first, value, marks)]
        for node, value, marks in pending:
            if node in chain.makers or node in chain.sinks or chain.is_wide(node.outputs[0]):
                continue
            slot = node.eqn.invars.index(value)
            others = (x for x, _ in wide_beside(node, slot, marks) if x not in sides)
            # A scatter by such indices is the gradient of a table, and comes after the chain.
            is_indexed = node.op.startswith("scatter") and slot == 1
            if len(pending) > _MAX_DETOUR or is_indexed or not is_light(node):
                return None
            if not all(map(chain.is_wide, others)):
                return None
            if not (results := wide_results(self._facts, node, slot, marks, self._from_matmul)):
                sinks.append(node)
            for result, carried in results:
                if result in self._facts.returned:
                    return None
                sides[result] = carried
                pending += [(user, result, carried) for user in self._facts.live_users(result)]
        return sides, sinks
