"""From a backend's selection to the regions that it accepts, with a note on every other node."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxgraph._analysis import index
from jaxgraph._compose import ENCLOSING, out_of_reach
from jaxgraph._core import Graph, Node, Note, Region
from jaxgraph._core.contraction import Contraction, Refused
from jaxgraph._core.order import CycleError, describe_path, schedule
from jaxgraph._core.report import count
from jaxgraph._errors import GraphError
from jaxgraph._jax.equations import ends_or_starts_ref, moves_between_devices
from jaxgraph._jax.types import is_ref
from jaxgraph._patterns import Match, Matcher, SearchSpace, reach

from ._backend import Backend, Decline
from ._grouping import connected_groups, fewest_groups
from ._select import GroupSelector, PatternProposer


class RegionFinder:
    """Fills `accepted` with regions and their lowerings, and `notes` with the reasons."""

    def __init__(self, backend: Backend, dedup_subgraph: bool, graph: Graph) -> None:
        self.accepted: dict[Region, Callable[..., Any]] = {}
        self.notes: list[Note] = []
        self._backend, self._dedup = backend, dedup_subgraph
        self._earlier_regions = sum(r.backend == backend.name for r in graph.regions)
        propose = getattr(backend.select, "propose", None)
        self._proposer = propose if isinstance(propose, PatternProposer) else None
        self._matcher = Matcher(self._proposer.pattern) if self._proposer else None
        self._matches: dict[tuple[Node, ...], Match] = {}
        self._search(graph)
        if self._matcher:
            self.notes[:0] = self._matcher.findings.notes("matched", graph)
            sought = reach(backend.name, f"backend {backend.name!r}", [self._matcher.pattern])
            self.notes += out_of_reach(sought, graph, graph)

    def _search(self, subjaxpr: Graph) -> None:
        select = self._backend.select
        assert select is not None
        if isinstance(select, GroupSelector):
            groups = self._from_proposals(subjaxpr, select)
        else:
            groups = self._from_predicate(subjaxpr, select)
        taken: set[Node] = set()
        pending = groups[::-1]
        while pending:
            group = pending.pop()
            kept = self._consider(subjaxpr, group)
            if len(kept) == len(group):
                taken.update(subjaxpr.nodes[position] for position in group)
            elif kept:
                pending += self._regroup(subjaxpr, group, kept)[::-1]
        for node in subjaxpr.nodes:
            for body in () if node in taken else node.bodies:
                self._search(body)

    def _from_predicate(self, subjaxpr: Graph, select: Callable[[Node], object]) -> list[list[int]]:
        selected = []
        for node in subjaxpr.nodes:
            verdict = node.region is None and select(node)
            if verdict and (obstacle := self._obstacle(node)):
                verdict = Decline(obstacle)
            if not verdict:
                self._note_unsupported(node, verdict)
            selected.append(bool(verdict))
        return self._group(subjaxpr, range(len(selected)), subjaxpr._predecessors, selected)

    def _from_proposals(self, subjaxpr: Graph, selector: GroupSelector) -> list[list[int]]:
        positions = index(subjaxpr).positions
        proposals = [
            self._checked_nodes(proposal, positions, "its selector", "graph.nodes")
            for proposal in self._proposals(subjaxpr, selector)
        ]
        # A cycle is rare, and one sweep rules it out. Only finding its cause takes a search each.
        groups, reasons = self._admit(subjaxpr, proposals, None)
        try:
            schedule(subjaxpr._predecessors, groups)
        except CycleError:
            groups, reasons = self._admit(subjaxpr, proposals, Contraction(subjaxpr._predecessors))
        taken = {position for group in groups for position in group}
        for position, node in enumerate(subjaxpr.nodes):
            if position not in taken and node in reasons:
                self._leave_out([node], reasons[node])
            elif position not in taken:
                self._note_unsupported(node, False)
        return sorted(groups)

    def _admit(
        self, subjaxpr: Graph, proposals: list[list[Node]], merged: Contraction | None
    ) -> tuple[list[list[int]], dict[Node, str]]:
        """The groups that can be regions, and why the nodes of the others cannot."""
        groups: list[list[int]] = []
        taken: set[Node] = set()
        reasons: dict[Node, str] = {}
        for nodes in filter(None, proposals):
            group = sorted(map(index(subjaxpr).positions.__getitem__, nodes))
            reason = self._fault_in_proposal(nodes, taken)
            if merged and not reason:
                try:
                    merged.merge(group)
                except Refused as cycle:
                    path = describe_path([subjaxpr.nodes[position] for position in cycle.path])
                    reason = f"its group would close a cycle along {path}"
            if reason:
                reasons |= dict.fromkeys(nodes, reason)
            else:
                groups.append(group)
                taken.update(nodes)
        return groups, reasons

    def _proposals(self, subjaxpr: Graph, selector: GroupSelector) -> Iterable[Iterable[Node]]:
        if self._matcher is None:
            return selector.propose(subjaxpr)
        matches = list(self._matcher.matches(SearchSpace(subjaxpr)))
        replaces = bool(self._proposer and self._proposer.replacement) and not self._backend.lower
        for match in matches:
            self._matcher.findings.fire(match, replaces and match.keeps_derivatives)
            self._matches[tuple(match.nodes)] = match
        return [match.nodes for match in matches]

    def _fault_in_proposal(self, nodes: list[Node], taken: set[Node]) -> str | None:
        for node in nodes:
            if node in taken or node.region:
                return f"its group overlaps an earlier region in {node}"
            if obstacle := self._obstacle(node):
                return f"its group holds {node}, and {obstacle}"
        return None

    def _obstacle(self, node: Node) -> str | None:
        """Why the node can be in no region, whatever the backend selects."""
        backend = self._backend
        if backend.annotate is not None:
            return None
        if ends_or_starts_ref(node.eqn):
            return "a Ref must start and end outside a region"
        if moves_between_devices(node.eqn):
            return "a transfer between devices must stay outside a region"
        if backend.lower and not backend.differentiable and any(map(is_ref, node.eqn.invars)):
            return "a lowering can use a Ref only with differentiable=True"
        return None

    def _regroup(self, subjaxpr: Graph, group: list[int], kept: set[Node]) -> list[list[int]]:
        """No path leaves the group and comes back, so any new cycle lies within it."""
        local = {position: place for place, position in enumerate(group)}
        waits_for = [[local[p] for p in subjaxpr._predecessors[n] if p in local] for n in group]
        return self._group(subjaxpr, group, waits_for, [subjaxpr.nodes[n] in kept for n in group])

    def _group(
        self,
        subjaxpr: Graph,
        positions: Sequence[int],
        waits_for: Sequence[Sequence[int]],
        selected: list[bool],
    ) -> list[list[int]]:
        nodes = [subjaxpr.nodes[position] for position in positions]
        if self._backend.connected:
            grouping = connected_groups(waits_for, selected)
        else:
            grouping = fewest_groups(
                waits_for, selected, list(map(index(subjaxpr).is_constant, nodes))
            )
        if self._backend.annotate is None:
            for barrier in grouping.barriers:
                path = describe_path([nodes[place] for place in barrier])
                reason = f"one region would close a cycle along {path}"
                self.notes.append(Note(f"Backend {self._backend.name!r} splits here: {reason}."))
        return [[positions[place] for place in group] for group in grouping.groups]

    def _consider(self, subjaxpr: Graph, group: list[int]) -> set[Node]:
        """The nodes that survive. If that is all of them, the region has been accepted."""
        backend = self._backend
        nodes = [subjaxpr.nodes[position] for position in group]
        if len(nodes) < backend.min_size:
            size = count(len(nodes), "node")
            self._leave_out(nodes, f"too small, with {size} and min_size={backend.min_size}")
            return set()
        name = f"{backend.name}_{self._earlier_regions + len(self.accepted)}"
        region = subjaxpr.region(nodes, name=name, backend=backend.name, dedup_subgraph=self._dedup)
        kept = self._review(region)
        if len(kept) < len(nodes):
            return kept
        lowered = backend.lower(region) if backend.lower else self._default_lowering(region)
        if isinstance(lowered, Decline):
            self._leave_out(nodes, f"rejected when lowering: {lowered.reason}")
            return set()
        self.accepted[region] = lowered
        return kept

    def _default_lowering(self, region: Region) -> Callable[..., Any]:
        replacement = self._proposer.replacement if self._proposer else None
        match = self._matches.get(region.nodes) if replacement else None
        return match.stand_in(replacement, region) if match and replacement else region

    def _review(self, region: Region) -> set[Node]:
        verdict = self._backend.review(region) if self._backend.review else True
        if verdict is None:
            raise GraphError(
                f"The review of {region} returned None. Return True, False or the nodes to keep."
            )
        if isinstance(verdict, Iterable) and not hasattr(verdict, "dtype"):
            kept = set(self._checked_nodes(verdict, set(region.nodes), "review", "region.nodes"))
        else:
            kept = set(region.nodes if verdict else ())
        reason = f": {verdict.reason}" if isinstance(verdict, Decline) else ""
        if reason or not self._backend.quiet:
            self._leave_out(
                (n for n in region.nodes if n not in kept), f"rejected on review{reason}"
            )
        return kept

    def _checked_nodes(self, given: object, allowed: Any, giver: str, home: str) -> list[Node]:
        nodes = list(given) if isinstance(given, Iterable) else None
        if nodes is None or not all(isinstance(n, Node) and n in allowed for n in nodes):
            raise GraphError(
                f"Backend {self._backend.name!r} got {nodes or given!r} from {giver}. "
                f"A group must be a list of nodes from {home}."
            )
        return list(dict.fromkeys(nodes))

    def _note_unsupported(self, node: Node, verdict: object) -> None:
        is_wanted = isinstance(verdict, Decline) or not self._backend.quiet
        if is_wanted and node.region is None and self._backend.annotate is None:
            reason = verdict.reason if isinstance(verdict, Decline) else "it is not selected"
            self._leave_out([node], f"unsupported, as {reason}")
        elif is_wanted and node._maker in ENCLOSING and not node.bodies:
            cure = f"List {self._backend.name!r} before {node._maker!r}"
            self._leave_out([node], f"it does not look inside this region. {cure}")

    def _leave_out(self, nodes: Iterable[Node], reason: str) -> None:
        message = f"left out by backend {self._backend.name!r}: {reason.rstrip('.')}."
        self.notes += [Note(message, node) for node in nodes]
