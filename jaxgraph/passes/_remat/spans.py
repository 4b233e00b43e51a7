"""Turning spans of nodes into regions that are recomputed."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from jaxgraph._analysis import index
from jaxgraph._core import Graph, Node, Region

from .chain import Span
from .checkpoint import checkpoint
from .obstacles import obstacle
from .saved import RECOMPUTED

Path = tuple[tuple[int, int], ...]
"""The way down to a body, as each node's position and the index of its body."""


def subjaxpr_at(graph: Graph, path: Path) -> Graph:
    for position, body in path:
        graph = graph.nodes[position].bodies[body]
    return graph


def pieces(subjaxpr: Graph, positions: range, takes: Callable[[int], bool]) -> list[list[Node]]:
    """The taken nodes, split wherever a path leaves them and comes back."""
    stage: dict[int, int] = {}
    taken = {position for position in positions if takes(position)}
    groups = defaultdict(list)
    for position in positions:
        earlier = (p for p in subjaxpr._predecessors[position] if p in stage)
        leaves = position not in taken
        stage[position] = max((stage[p] + (leaves and p in taken) for p in earlier), default=0)
        if not leaves:
            groups[stage[position]].append(subjaxpr.nodes[position])
    return list(groups.values())


def recompute(graph: Graph, groups: Sequence[Sequence[Node]]) -> Graph:
    """A graph in which each group is one region, which saves only its inputs."""
    regions = [
        graph.region(group, name=name, backend=RECOMPUTED)
        for group, name in zip(groups, free_names(graph, "recompute"), strict=False)
    ]
    return graph.replace({region: checkpoint(region) for region in regions})


def recompute_spans(graph: Graph, path: Path, spans: Sequence[Span]) -> Graph:
    """Recompute the spans, the innermost first, leaving out what must run once."""
    subjaxpr = subjaxpr_at(graph, path)
    position_of = dict(index(subjaxpr).positions)
    rounds = []
    while spans:
        rounds.append(spans)
        spans = [inner for span in spans for inner in span.inner]
    for spans in reversed(rounds):
        # A region runs where its first node did, so each span's nodes stay together.
        owner = {p: span.start for span in spans for p in range(span.start, span.stop)}
        owners = [owner.get(position_of[node]) for node in subjaxpr.nodes]
        groups = []
        for start, run in itertools.groupby(range(len(owners)), owners.__getitem__):
            if start is not None:
                now = list(run)
                groups += pieces(subjaxpr, range(now[0], now[-1] + 1), _is_free(subjaxpr))
        graph = recompute(graph, groups)
        subjaxpr = subjaxpr_at(graph, path)
        for node in subjaxpr.nodes:
            if node not in position_of and node.region:
                position_of[node] = position_of[node.region.nodes[0]]
    return graph


def _is_free(subjaxpr: Graph) -> Callable[[int], bool]:
    return lambda position: obstacle(subjaxpr.nodes[position]) is None


def free_names(graph: Graph, prefix: str) -> Iterator[str]:
    def names(region: Region) -> Iterator[str | None]:
        yield region.name
        for node in region.nodes:
            yield from names(node.region) if node.region else ()

    used = {name for region in graph.regions for name in names(region)}
    return (name for n in itertools.count() if (name := f"{prefix}_{n}") not in used)
