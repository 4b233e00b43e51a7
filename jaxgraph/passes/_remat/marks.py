"""What the marks `force_mirroring` and `mirror_stage` ask for."""

import itertools
from collections.abc import Iterator

from jaxgraph._core import Graph, Node

from .chain import Chain
from .obstacles import is_forced, obstacle
from .saved import Saved
from .spans import pieces


def stage_ends(subjaxpr: Graph) -> list[int] | None:
    """The positions that follow a run of nodes with one `mirror_stage`; None if there are none."""
    labels = [node.attrs.get("mirror_stage", False) for node in subjaxpr.nodes]
    pairs = enumerate(itertools.pairwise(labels), 1)
    return [p for p, (a, b) in pairs if a is not False and (b is False or a != b)] or None


def forced_groups(subjaxpr: Graph) -> Iterator[list[Node]]:
    """The groups to recompute, here and in bodies, so that no forced node's result is saved."""
    nodes = subjaxpr.nodes
    forced = [is_forced(node) and obstacle(node) is None for node in nodes]
    for node, taken in zip(nodes, forced, strict=True):
        for body in () if taken else node.bodies:
            yield from forced_groups(body)
    if not any(forced):
        return
    saved, stages = Saved(subjaxpr), stage_ends(subjaxpr)
    starts = [p for p in range(len(nodes)) if forced[p] and not (p and forced[p - 1])]
    for start, limit in itertools.pairwise([*starts, len(nodes)]):
        stop = next((p for p in range(start, limit) if not forced[p]), limit)
        # Recomputed as one, a long run would need all its memory at once.
        chain = Chain(saved, range(start, stop), stages)
        cuts = [span.stop for span in chain.plan(chain.comfortable_need())]
        for first, last in itertools.pairwise([start, *cuts]):
            yield list(nodes[first:last])
        yield from _with_savers(saved, range(max([start, *cuts]), stop), limit)


def _with_savers(saved: Saved, run: range, limit: int) -> list[list[Node]]:
    """The run, with the nodes before `limit` that would otherwise save its results.

    Their own results are not needed again, so taking them in recomputes nothing more.
    """
    nodes = saved.subjaxpr.nodes
    made = {value for position in run for value in nodes[position].outputs}

    def takes(position: int) -> bool:
        node = nodes[position]
        if position in run:
            return True
        is_view = made.issuperset(saved.stored(node.outputs))
        saves = not made.isdisjoint(saved.values[position])
        return (is_view or saves) and not node.bodies and obstacle(node) is None

    return pieces(saved.subjaxpr, range(run.start, limit), takes)
