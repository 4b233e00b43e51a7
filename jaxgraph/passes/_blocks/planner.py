"""Turning the chains of a graph, and of all its bodies, into regions that run in blocks."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from jax.extend.core import Var

from jaxgraph._analysis import index
from jaxgraph._analysis.sameness import structure_of
from jaxgraph._core import Graph, Node, Note, Region
from jaxgraph._core.call import Call, Flat
from jaxgraph._core.edit import replace_bodies, without_dead_nodes
from jaxgraph._core.order import CycleError, schedule
from jaxgraph._jax.subjaxprs import primal_of
from jaxgraph._jax.types import Value, is_float, shape_of

from .callee import Blocked, Blocking
from .chains import WideChain, find_chains
from .flatten import flattened
from .mapped import Mapped, mapped
from .marks import outer_marks
from .masks import with_masks_inside
from .residuals import Joined, is_recomputation, reader_of_residuals, with_recomputation_inlined
from .stages import between, find_stages, stage_regions, tail, with_wide_sources
from .tiling import Tiled


class Proposal(NamedTuple):
    region: Region
    function: Flat
    remarks: Sequence[str]
    """What is true of the region, each to follow its name. With none, it is no region."""


class Refusal(NamedTuple):
    reason: str


class BlockPlanner:
    """One run of a pass. The pass says which chains it wants, and may run some its own way."""

    label: str
    too_small: str
    """The reason to give for a chain that would be one block."""
    takes_tails = False
    """Whether a chain that ends in a loss takes that in, for a gradient with no second sweep."""

    def __init__(self, blocking: Blocking, platform: str, graph: Graph, dedup: bool = True) -> None:
        self.blocking, self.platform, self.dedup = blocking, platform, dedup
        self.notes: list[Note] = []
        self.regions = 0
        self._earlier = sum(region.backend == blocking.maker for region in graph.regions)
        # The nodes of the other chains and regions in the graph or body at hand.
        self._taken: set[Node] = set()
        self._plans: dict[Hashable, Tiled | int | None] = {}

    def wants(self, graph: Graph, chain: WideChain) -> bool:
        raise NotImplementedError

    def describe(self, chain: WideChain, plan: Tiled | None) -> str | None:
        """How a region runs. None if it is to be no region."""
        raise NotImplementedError

    def run(self, graph: Graph) -> Graph:
        result = self._planned(graph, ())
        return (result if self.regions else graph).with_notes(*self.notes)

    def propose(
        self, graph: Graph, chain: WideChain, stages: Sequence[Sequence[Node]]
    ) -> Sequence[Proposal] | Refusal:
        """A call in blocks for each stage."""
        facts, parts = index(graph), []
        for nodes in stages:
            own = {*nodes, *between(facts, chain, nodes, filter(chain.sinks.__contains__, nodes))}
            if self.takes_tails and len(stages) == 1 and not any(n._is_backward for n in nodes):
                own |= tail(facts, own, self._taken)
            parts.append((own, with_wide_sources(facts, chain, own)))
        proposals = []
        for region in stage_regions(graph, parts, self.dedup):
            plan = self._plan(region) if region.outputs else None
            if isinstance(plan, Node):
                return Refusal(
                    f"no axis of its large array can be cut. The first is lost at {plan}"
                )
            if region.outputs and plan is None and len(stages) > 1:
                return Refusal(self.too_small)
            remark = self.describe(chain, plan) if region.outputs else None
            if region.outputs and remark is None:
                return []
            callee = Blocked(
                self.blocking, self._loss(graph, region), plan and plan.scratch_bytes(self.platform)
            )
            function: Any = Call(callee, region.jaxpr) if plan else region
            proposals.append(Proposal(region, function, [remark] if remark else []))
        return proposals

    def leave_out(self, reason: str, node: Node | None) -> None:
        self.notes.append(Note(f"left out by {self.label}: {reason}.", node))

    def _planned(self, graph: Graph, late: Collection[Var]) -> Graph:
        """`late` are inputs that come only once the first stage of every chain has run."""
        before = self.regions
        result = self._with_own_chains(without_dead_nodes(graph), late)
        if any(node.bodies or node.op == "shard_map" for node in result.nodes):
            result = self._with_bodies(result)
        return result if self.regions > before else graph

    def _with_own_chains(self, graph: Graph, late: Collection[Var]) -> Graph:
        facts = index(graph)
        found = find_chains(facts, partial(self.blocking.is_seed, facts))
        chains = [chain for chain in found if self.wants(graph, chain)]
        hidden: dict[Node, list[Var]] = {}
        for value, node in (escape for chain in chains for escape in chain.escapes):
            if node and is_recomputation(node):
                hidden.setdefault(node, []).append(value)
        if hidden:
            inlined = with_recomputation_inlined(graph, hidden)
            return self._with_own_chains(without_dead_nodes(inlined), late)
        for chain in chains:
            if chain.escapes:
                self.leave_out(_why_whole(chain.escapes[0][1], chain.seeds[0]), chain.seeds[0])
        stages = find_stages(facts, [chain for chain in chains if not chain.escapes], late)
        replacements = {}
        for proposal in self._without_cycles(graph, dict(self._proposals(graph, stages))):
            region = proposal.region
            if proposal.remarks:
                name = f"{self.blocking.maker}_{self._earlier + self.regions}"
                region = dataclasses.replace(region, name=name, backend=self.blocking.maker)
                self.notes += (Note(f"Region {name} {remark}.") for remark in proposal.remarks)
                self.regions += 1
            is_as_written = proposal.function is proposal.region
            replacements[region] = region if is_as_written else proposal.function
        return without_dead_nodes(graph.replace(replacements))

    def _proposals(
        self, graph: Graph, stages: dict[WideChain, list[list[Node]] | None]
    ) -> Iterator[tuple[WideChain, Sequence[Proposal]]]:
        owned: set[Node] = set()
        used: set[Node] = set()
        self._taken = {node for chain in stages for node in chain.nodes}
        for chain, its in stages.items():
            too_spread = Refusal("its large array is read at too many places, far apart")
            verdict = self.propose(graph, chain, its) if its else too_spread
            if isinstance(verdict, Refusal):
                self.leave_out(verdict.reason, chain.seeds[0])
                continue
            members = {node for x in verdict for node in x.region.nodes}
            own = {node for x in verdict for node in _own_nodes(x.region)}
            if shared := (own & used) | (members & owned):
                first = min(shared, key=index(graph).positions.get)  # type: ignore[arg-type]
                self.leave_out(f"{first} is part of another region already", chain.seeds[0])
                continue
            owned |= own
            used |= members
            self._taken |= members
            yield chain, verdict

    def _without_cycles(
        self, graph: Graph, proposals: dict[WideChain, Sequence[Proposal]]
    ) -> list[Proposal]:
        positions = index(graph).positions
        while len(proposals) > 0:
            chains = {
                tuple(map(positions.__getitem__, _own_nodes(proposal.region))): chain
                for chain, its in proposals.items()
                for proposal in its
            }
            try:
                schedule(graph._predecessors, chains)
                break
            except CycleError as cycle:
                chain = [x for group, x in chains.items() if set(group) & set(cycle.path)][-1]
                self.leave_out("it and another region would wait for each other", chain.seeds[0])
                del proposals[chain]
        return [proposal for its in proposals.values() for proposal in its]

    def _plan(self, region: Region) -> Tiled | Node | None:
        """Identical layers share the answer."""
        eqns = [node.eqn for node in region.nodes]
        key = structure_of(eqns, (*region.inputs, *region.outputs))
        if key not in self._plans:
            plan = self.blocking.plan(flattened(region.jaxpr), self.platform)
            if isinstance(plan, Node):
                return plan
            self._plans[key] = plan
        return self._plans[key]  # type: ignore[return-value]

    def _loss(self, graph: Graph, region: Region) -> int | None:
        """The first scalar that the graph returns from the region."""
        if not self.takes_tails or any(node._is_backward for node in region.nodes):
            return None
        scalars = [x for x in region.outputs if is_float(x) and not shape_of(x)]
        returned = [x for x in graph.outputs if isinstance(x, Var) and x in scalars]
        return next((region.outputs.index(value) for value in (*returned, *scalars)), None)

    def _with_bodies(self, graph: Graph) -> Graph:
        if not (lengths := self._long_axes(graph)):
            return graph

        def is_wide(value: Value) -> bool:
            shape = list(shape_of(value))
            return any(a in shape and shape.count(b) > (a == b) for a, b in lengths)

        graph = with_masks_inside(graph, is_wide)
        facts = index(graph)
        bodies: dict[Node, Sequence[Graph]] = {}
        halves: dict[Region, Flat] = {}
        joined: set[Node] = set()
        for node in facts.nodes:
            if node in joined:
                continue
            first = mapped(node)
            second = first and reader_of_residuals(facts, first, is_wide)
            if first and second and second.node not in joined:
                joined.add(second.node)
                pair = Joined(graph, first, second)
                planned = first.inside(partial(self._planned, pair.graph, pair.late))
                halves |= {} if planned is pair.graph else pair.apart(planned)
            elif old := (first.body,) if first else node.bodies:
                inside: Callable[..., Any] = first.inside if first else lambda work: work()
                if (new := tuple(inside(partial(self._planned, x, ())) for x in old)) != old:
                    bodies[node] = new
        # The halves' nodes are left as they are by the first edit.
        return replace_bodies(graph, bodies).replace(halves)

    def _long_axes(self, graph: Graph, is_body: bool = False) -> set[tuple[int, int]]:
        """Their lengths, for each chain that may be in a body."""
        facts, found = index(graph), set()
        for node in facts.live:
            shards: Mapped | None = mapped(node) if node.op == "shard_map" else None
            for body in (shards.body,) if shards else node.bodies:
                found |= self._long_axes(body, is_body=True)
            if (
                is_body
                and self.blocking.is_seed(facts, node)
                and (marks := outer_marks(facts, node))
            ):
                found.add(
                    (shape_of(node.outputs[0])[marks[0]], shape_of(node.outputs[0])[marks[1]])
                )
        return found


def _own_nodes(region: Region) -> list[Node]:
    return [node for node in region.nodes if node not in region._borrowed]


def _why_whole(reader: Node | None, seed: Node) -> str:
    if reader is None and seed._enclosing:
        return (
            "its large array leaves the loop or branch that makes it. If only the backward pass "
            "needs it, put jax.checkpoint around that body"
        )
    if reader is None:
        return "its large array is also needed as an output, and stays whole unless you return less"
    if reader.region:
        return f"{reader} reads its large array. Run this pass before the one that made that"
    if primal_of(reader.eqn):
        return f"{reader} has a custom derivative, and is more than blocks can run"
    if reader.bodies:
        return f"its large array is passed into {reader}. Compute it in there"
    return f"its large array is also needed by {reader}, so it must exist in full"
