"""Choosing the spans and the chunks of scans for one graph or body."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jaxgraph._core import Graph

from .chain import MAX_DEPTH, Chain, Span
from .marks import stage_ends
from .obstacles import obstacle
from .saved import Saved
from .scans import Chunking, best_chunking


class Cuts(NamedTuple):
    spans: list[Span]
    # For the scan at each position, the sizes of its chunks.
    chunks: dict[int, tuple[int, ...]]
    need: int
    # The positions of the nodes whose bodies account for much of `need`.
    heavy: list[int]
    ignores_stages: bool = False


class _Option(NamedTuple):
    chunkings: dict[int, Chunking]
    chain: Chain
    depth: int


def plain_need(subjaxpr: Graph) -> int:
    return Chain(Saved(subjaxpr), range(len(subjaxpr.nodes)), allowed=[]).need(0)


def choose(subjaxpr: Graph, budget: float | None) -> Cuts:
    """The cheapest plan that fits, or else the smallest. With no budget, the square-root plan."""
    saved = Saved(subjaxpr)
    if budget is None:
        return _square_root(saved)
    tried = []
    for option in _options_by_cost(saved):
        if (need := option.chain.need(option.depth)) <= budget:
            return _plan(saved, option, budget)
        tried.append((need, option))
    need, option = min(tried, key=lambda pair: pair[0])
    return Cuts([], {}, need, _heavy(saved, option, need))


def _square_root(saved: Saved) -> Cuts:
    def cutting_at(cuts: list[int] | None) -> Cuts:
        option = _option(saved, scan_depth=1, depth=1, cuts=cuts)
        return _plan(saved, option, option.chain.comfortable_need())

    stages = stage_ends(saved.subjaxpr)
    plan = cutting_at(stages)
    if stages and not plan.spans and (free := cutting_at(None)).need < 0.9 * plan.need:
        return free._replace(ignores_stages=True)
    return plan


def _plan(saved: Saved, option: _Option, target: float) -> Cuts:
    chunks = {p: chunking.sizes for p, chunking in option.chunkings.items() if chunking.sizes}
    need = int(min(target, option.chain.need(0)))
    return Cuts(option.chain.plan(target), chunks, need, _heavy(saved, option, need))


def _heavy(saved: Saved, option: _Option, need: int) -> list[int]:
    def share(position: int) -> int:
        chunking = option.chunkings.get(position)
        return (chunking.need if chunking else saved.residuals[position]) + saved.passing[position]

    return [p for p, node in enumerate(saved.subjaxpr.nodes) if node.bodies and share(p) > need / 8]


def _options_by_cost(saved: Saved) -> Iterator[_Option]:
    """Ways to recompute, from the least repeated work to the most. Stage marks come first."""
    stages = stage_ends(saved.subjaxpr)
    built: dict[tuple[int, bool], _Option] = {}
    scan_depths = range(MAX_DEPTH + 1 if _scans(saved.subjaxpr) else 1)
    for scan_depth, depth in sorted(itertools.product(scan_depths, range(MAX_DEPTH + 1)), key=sum):
        for at_stages in (True, False) if stages else (False,):
            key = (scan_depth, at_stages)
            if key not in built:
                built[key] = _option(saved, scan_depth, depth, stages if at_stages else None)
            yield built[key]._replace(depth=depth)


def _option(saved: Saved, scan_depth: int, depth: int, cuts: list[int] | None) -> _Option:
    subjaxpr = saved.subjaxpr
    chunkings = {
        p: best_chunking(subjaxpr.nodes[p], scan_depth)
        for p in _scans(subjaxpr)
        if saved.residuals[p]
    }
    residuals = {position: chunking.need for position, chunking in chunkings.items()}
    return _Option(chunkings, Chain(saved, range(len(subjaxpr.nodes)), cuts, residuals), depth)


def _scans(subjaxpr: Graph) -> list[int]:
    return [p for p, node in enumerate(subjaxpr.nodes) if node.op == "scan" and not obstacle(node)]
