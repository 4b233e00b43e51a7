"""Making weights constants of the regions that read them.

A region sees as constant only what it computes from closed-over arrays by itself. So a scan over
stacked layers is unrolled, and weights that are computed elsewhere are computed now.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from jax.extend.core import Var

from jaxgraph._analysis import index
from jaxgraph._analysis.folding import apart, fold
from jaxgraph._core import Graph, Node, Note
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.subjaxprs import bodies_of, equations
from jaxgraph._jax.types import dtype_of, shape_of, size_of, variables
from jaxgraph._primitives import multiplies

from ..._grouping import fewest_groups
from . import weights
from .kv_cache import updates_in_place
from .rules import RULES
from .support import select
from .unroll import scans_weights, unrolled

# Compiling takes about a second for each thousand.
MAX_UNROLLED_NODES = 20_000


def freeze_weights(graph: Graph) -> Graph:
    """Outer graphs go first, since their bodies may then have more that is constant."""
    while True:
        notes: list[Note] = []
        edits = dict(_edits(graph, notes))
        if not edits:
            return graph.with_notes(*notes)
        regions = {node: graph.region([node]) for node in edits}
        graph = graph.replace({r: partial(edits[node], r) for node, r in regions.items()})


def _edits(graph: Graph, notes: list[Note]) -> list[tuple[Node, Callable[..., Any]]]:
    """Those of the graph, or if it needs none, of its bodies."""
    if not any(multiplies(node.eqn) for node in graph.nodes):
        return []
    updates = set(updates_in_place(graph))
    taken = [not node.region and node not in updates and bool(select(node)) for node in graph.nodes]
    if all(taken):
        return []
    pairs = zip(graph.nodes, taken, strict=True)
    hosts = [node for node, whole in pairs if node.bodies and not whole and multiplies(node.eqn)]
    edits: list[tuple[Node, Callable[..., Any]]] = []
    for scan in (node for node in hosts if node.op == "scan" and scans_weights(graph, node)):
        size = scan.params["length"] * sum(1 for _ in equations(scan.eqn))
        if size <= MAX_UNROLLED_NODES:
            edits.append((scan, unrolled))
        else:
            notes.append(_too_long(scan, size))
    if edits:
        return edits
    passed = (x for host in hosts for body in bodies_of(host.eqn) for x in body.invariants)
    if known := _computed(graph, [*variables(passed), *_between_regions(graph, taken)]):
        return [(node, lambda *_, results=results: results) for node, results in known.items()]
    if stale := [host for host in hosts if _has_news_for_bodies(graph, host)]:
        return [(host, lambda region, *inputs: region(*inputs)) for host in stale]
    return [edit for host in hosts for body in host.bodies for edit in _edits(body, notes)]


def _has_news_for_bodies(graph: Graph, host: Node) -> bool:
    """Bodies learn which of their inputs are frozen when their node is made, and not later."""
    return host.op in ("scan", "while", "cond", "remat2") and any(
        isinstance(outer, Var) and outer in graph._fixed and inner not in body._fixed
        for body, held in zip(host.bodies, bodies_of(host.eqn), strict=True)
        for inner, outer in zip(body.inputs, held.invariants, strict=False)
    )


def _too_long(scan: Node, size: int) -> Note:
    return Note(
        f"its layers' weights are not constants of the engine, which would take unrolling it to "
        f"{size:,} nodes, above the limit of {MAX_UNROLLED_NODES:,}. Split it into shorter scans.",
        scan,
    )


def _between_regions(graph: Graph, taken: list[bool]) -> Iterator[Var]:
    """The constant matrices that one region would compute on every call, and pass to another."""
    facts = index(graph)
    constant = list(map(facts.is_constant, graph.nodes))
    groups = fewest_groups(graph._predecessors, taken, constant).groups
    group_of = {graph.nodes[at]: place for place, group in enumerate(groups) for at in group}
    for node, place in group_of.items():
        for value in node.outputs if facts.is_constant(node) else ():
            others = {group_of.get(user, place) for user in facts.live_users(value)} - {place}
            if others and len(shape_of(value)) >= 2:
                yield value


def _computed(graph: Graph, values: Iterable[Var]) -> dict[Node, list[Any]]:
    """The results of the nodes that make these values, if they are frozen arrays reworked."""
    facts = index(graph)

    def sources(nodes: Iterable[Node]) -> set[Var]:
        return {x for node in nodes for x in variables(node.inputs) if x in graph._fixed}

    def is_reworked(value: Var) -> bool:
        nodes = facts.ancestors([value]) if value in facts.constants and shape_of(value) else []
        if not (nodes and all(node.op in RULES and select(node) for node in nodes)):
            return False
        return bool(size_of(value) <= sum(map(size_of, sources(nodes))))

    wanted = list(filter(is_reworked, dict.fromkeys(values)))
    nodes = facts.ancestors(wanted)
    known = Values((x, weights.snapshot(graph._fixed[x], dtype_of(x))) for x in sources(nodes))

    def folded(node: Node, operands: list[Any]) -> list[Any]:
        arrays = [np.asarray(x, dtype_of(v)) for x, v in zip(operands, node.inputs, strict=True)]
        results = zip(fold(node, arrays), node.outputs, strict=True)
        return [np.broadcast_to(np.asarray(x), shape_of(value)) for x, value in results]

    if nodes:
        apart(lambda: known.run(nodes, folded))
    return {
        node: [weights.snapshot(known[x], dtype_of(x)) for x in node.outputs]
        for node in dict.fromkeys(facts.producers[value] for value in wanted)
    }
