"""The pass that trades computation for memory in the backward pass."""

import itertools
import numbers
from collections.abc import Iterator
from typing import NamedTuple

from jaxgraph._core import Graph, Node, Note
from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short
from jaxgraph._transform import Pass

from .chain import MAX_DEPTH, Chain
from .marks import forced_groups, is_forced, stage_ends
from .saved import RECOMPUTED, Saved
from .scans import Chunking, best_chunking, in_chunks
from .spans import obstacle, recompute, recompute_spans


def rematerialize(budget: float | None = None) -> Pass:
    """A pass that makes the gradient of a function need less memory. Differentiate the result.

    It recomputes the nodes marked `force_mirroring`. With no such marks, or with a budget, it
    chooses cuts itself, at `mirror_stage` marks if it can. With no budget it aims at the square
    root of the memory. With one, in bytes, it recomputes as little as it estimates will fit.

    >>> def loss(x):
    ...     for _ in range(16):
    ...         x = jnp.tanh(x)
    ...     return x.sum()
    >>> transform(loss, rematerialize()).graph(jnp.ones(100)).regions[0].name
    'recompute_0'
    """
    is_number = isinstance(budget, numbers.Real) and not isinstance(budget, bool)
    if budget is not None and not (is_number and budget >= 0):
        raise GraphError(
            f"rematerialize at {short(current_line())} has budget={budget!r}. "
            "Give a number of bytes, such as 512 * 2**20, or None."
        )

    def rematerialize_pass(graph: Graph) -> Graph:
        has_marks = any(map(is_forced, graph.walk()))
        notes = _notes_on_obstacles(graph)
        graph = recompute(graph, list(forced_groups(graph)))
        if budget is not None or not has_marks:
            graph = _choose_and_cut(graph, budget)
        return graph.with_notes(*notes)

    return rematerialize_pass


class _Option(NamedTuple):
    chunkings: dict[int, Chunking]
    chain: Chain
    depth: int


def _choose_and_cut(graph: Graph, budget: float | None) -> Graph:
    saved = Saved(graph)
    plain = Chain(saved, range(len(graph.nodes)), allowed=[]).need(0)
    if budget is None:
        option = _option(saved, scan_depth=1, depth=1, cuts=stage_ends(graph))
        target: float = option.chain.comfortable_need()
    else:
        least = plain
        for candidate in _options_by_cost(saved):
            least = min(least, need := candidate.chain.need(candidate.depth))
            if need <= budget:
                option, target = candidate, budget
                break
        else:
            raise GraphError(
                f"The function called at {short(current_line())} cannot fit its backward pass in "
                f"budget={budget:,.0f} bytes. The least that it can reach is about {least:,} "
                "bytes. Raise the budget, or use a smaller batch."
            )
    spans = option.chain.plan(target)
    chunked = {p: chunking.sizes for p, chunking in option.chunkings.items() if chunking.sizes}
    if not spans and not chunked:
        reason = "it fits the budget" if budget is not None else "no cut would save much"
        return graph.with_notes(Note(f"No cuts are chosen: {reason} (about {plain:,} bytes)."))
    # Named, so that each scan stays one node and the spans keep their positions.
    regions = {
        graph.region([graph.nodes[p]], name=f"chunked_scan_{i}", backend=RECOMPUTED): sizes
        for i, (p, sizes) in enumerate(chunked.items())
    }
    graph = graph.replace({region: in_chunks(region, sizes) for region, sizes in regions.items()})
    summary = (
        f"Recomputation takes the backward pass from about {plain:,} bytes to {int(target):,}."
    )
    return recompute_spans(graph, spans).with_notes(Note(summary))


def _options_by_cost(saved: Saved) -> Iterator[_Option]:
    """Ways to recompute, from the least repeated work to the most. Stage marks come first."""
    stages = stage_ends(saved.level)
    built: dict[tuple[int, bool], _Option] = {}
    scan_depths = range(MAX_DEPTH + 1 if _scans(saved.level) else 1)
    for scan_depth, depth in sorted(itertools.product(scan_depths, range(MAX_DEPTH + 1)), key=sum):
        for at_stages in (True, False) if stages else (False,):
            key = (scan_depth, at_stages)
            if key not in built:
                built[key] = _option(saved, scan_depth, depth, stages if at_stages else None)
            yield built[key]._replace(depth=depth)


def _option(saved: Saved, scan_depth: int, depth: int, cuts: list[int] | None) -> _Option:
    level = saved.level
    chunkings = {
        p: best_chunking(level.nodes[p], scan_depth) for p in _scans(level) if saved.hidden[p]
    }
    hidden = {position: chunking.need for position, chunking in chunkings.items()}
    return _Option(chunkings, Chain(saved, range(len(level.nodes)), cuts, hidden), depth)


def _scans(level: Graph) -> list[int]:
    return [p for p, node in enumerate(level.nodes) if node.op == "scan" and not obstacle(node)]


def _notes_on_obstacles(graph: Graph) -> list[Note]:
    def matters(node: Node) -> bool:
        return bool(node.outputs) or is_forced(node)

    found = ((node, obstacle(node)) for node in graph.walk() if matters(node))
    return [Note(f"not recomputed, as {reason}.", node) for node, reason in found if reason]
