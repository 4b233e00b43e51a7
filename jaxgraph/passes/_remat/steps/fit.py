"""Fitting a whole graph into a budget: its own nodes, its loops, and the bodies in it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from jaxgraph._analysis import index
from jaxgraph._analysis.memory import Buffers, DeviceModel
from jaxgraph._analysis.work import graph_flops
from jaxgraph._core import Graph, Node
from jaxgraph._core.edit import replace_bodies
from jaxgraph.passes._blocks.mapped import mapped

from .emit import with_repeats
from .loops import LoopPair, in_chunks, with_each_pair, with_fewer_rows
from .phases import holds_backward_pass
from .pooling import with_pooling_by_example
from .schedules import Residuals
from .search import KeptSearch

# How often a value may be computed again. Each round treats the repeats before it as forward work.
_ROUNDS = 3
_CORRECTIONS = 3


class _Means(NamedTuple):
    heavy: bool
    """Matmuls and attention may run again."""
    chunks: bool = False
    """A loop may run again, a chunk of its steps at a time."""
    rounds: int = 1


_ONCE = _Means(heavy=True), _Means(heavy=False, chunks=True)
_BY_COST = [_Means(heavy=False)], _ONCE, [_Means(heavy=True, chunks=True, rounds=_ROUNDS)]


def with_square_root(graph: Graph, device: DeviceModel) -> Graph:
    """About the least memory for which each node runs at most once more."""
    fitter = Fitter(device)
    ways = [fitter.fit(graph, None, means) for means in _ONCE]
    best = ways[device.estimate(ways[1]) < 0.7 * device.estimate(ways[0])]
    return best if device.estimate(best) < 0.9 * device.estimate(graph) else graph


def with_marks(graph: Graph, device: DeviceModel) -> Graph:
    """With what is marked `force_mirroring` computed again."""

    def marked(search: Residuals) -> bool:
        return any(search.is_marked(value) for value in search.unkept)

    def in_loop(graph: Graph, pair: LoopPair) -> Graph:
        if not marked(pair.residuals):
            return graph
        return with_fewer_rows(graph, pair, KeptSearch(pair.residuals).best(float("inf")), device)

    graph = with_each_pair(graph, device, in_loop)
    graph = _with_bodies(graph, graph.nodes, lambda _, body: with_marks(body, device))
    if not marked(residuals := Residuals(graph, device)):
        return graph
    return with_repeats(residuals, KeptSearch(residuals).best(float("inf")), device.platform)


class Fitter:
    """Loops and bodies each take what they can of the excess, and then the graph's own nodes."""

    def __init__(self, device: DeviceModel) -> None:
        self._device = device
        self._pooled: dict[Graph, Graph] = {}
        self._searches: dict[Graph, tuple[Residuals, KeptSearch]] = {}
        self._edits: dict[tuple[Graph, float | None, bool], tuple[Graph, float]] = {}

    def fitted(self, graph: Graph, budget: float, repeats: int = _ROUNDS) -> Graph:
        """With the least recomputation whose estimate is within the budget, or else the leanest.

        A matmul runs again at most `repeats` times.
        """
        tried, has_loops = [], any(node.op == "scan" for node in graph.walk())
        for tier in _BY_COST[: repeats + 1]:
            ways = [x for x in tier if has_loops or x.heavy or not x.chunks]
            tried += [self.fit(graph, budget, means) for means in ways]
            if fitting := [x for x in tried if self._device.estimate(x) <= budget]:
                return min(fitting, key=graph_flops)
        return min(tried, key=self._device.estimate)

    def fit(self, graph: Graph, budget: float | None, means: _Means) -> Graph:
        """With no budget, each part aims at the square root of its memory."""
        if self._excess(graph, budget) <= 0:
            return graph
        if graph not in self._pooled:
            self._pooled[graph] = with_pooling_by_example(graph, self._device)
        graph = self._with_loops(self._pooled[graph], budget, means)
        graph = self._with_heavy_bodies(graph, budget, means)
        for _ in range(means.rounds):
            if self._excess(graph, budget) <= 0:
                break
            if graph not in self._searches:
                residuals = Residuals(graph, self._device)
                self._searches[graph] = residuals, KeptSearch(residuals)
            if (key := (graph, budget, means.heavy)) not in self._edits:
                self._edits[key] = self._with_own_repeats(*self._searches[graph], *key[1:])
            edited, goal = self._edits[key]
            before, after = map(self._device.estimate, (graph, edited))
            if after >= before or (after > 0.98 * before and after > goal):
                break
            graph = edited
        return graph

    def _with_own_repeats(
        self, residuals: Residuals, search: KeptSearch, budget: float | None, heavy: bool
    ) -> tuple[Graph, float]:
        aim = goal = search.square_root_bytes if budget is None else budget
        for _ in range(_CORRECTIONS):
            schedule = search.best(aim, heavy)
            edited = with_repeats(residuals, schedule, self._device.platform)
            # The barriers keep a few values in memory that the schedule did not count.
            size = self._device.estimate(edited)
            if size <= goal or schedule.peak > aim or budget is None:
                break
            aim = schedule.peak - (size - goal)
        return edited, goal

    def _excess(self, graph: Graph, budget: float | None) -> float:
        return self._device.estimate(graph) - (budget or 0)

    def _with_loops(self, graph: Graph, budget: float | None, means: _Means) -> Graph:
        def fits(graph: Graph) -> bool:
            return self._excess(graph, budget) <= 0

        def fewer_rows(graph: Graph, pair: LoopPair) -> Graph:
            search, excess = KeptSearch(pair.residuals), self._excess(graph, budget)
            goal = search.square_root_bytes if budget is None else pair.bytes - excess
            edited = with_fewer_rows(graph, pair, search.best(goal, means.heavy), self._device)
            return min(graph, edited, key=self._device.estimate)

        def fewer_steps(graph: Graph, pair: LoopPair) -> Graph:
            edited = in_chunks(graph, pair, self._excess(graph, budget), self._device)
            return min(graph, edited, key=self._device.estimate)

        graph = with_each_pair(graph, self._device, fewer_rows, fits)
        return with_each_pair(graph, self._device, fewer_steps, fits) if means.chunks else graph

    def _with_heavy_bodies(self, graph: Graph, budget: float | None, means: _Means) -> Graph:
        """Such as a loop that accumulates gradients, or the backward half of a checkpoint."""
        buffers = Buffers(index(graph), self._device)
        usage = buffers.lifetimes().usage
        limit = usage.max(initial=0) / 2 if budget is None else budget
        room = {
            node: None if budget is None else budget - used + step.kernel.scratch
            for node, step, used in zip(buffers.owners, buffers.instructions, usage, strict=True)
            if used > limit and step.kernel.scratch > limit / 8
        }
        return _with_bodies(graph, room, lambda node, body: self.fit(body, room[node], means))


def _with_bodies(
    graph: Graph, nodes: Iterable[Node], edit: Callable[[Node, Graph], Graph]
) -> Graph:
    bodies: dict[Node, tuple[Graph, ...]] = {}
    for node in nodes:
        shards = mapped(node) if node.op == "shard_map" else None
        old = (shards.body,) if shards else node.bodies
        if not (old and holds_backward_pass(node)):
            continue
        new = tuple(
            shards.inside(lambda: edit(node, body)) if shards else edit(node, body)  # noqa: B023
            for body in old
        )
        bodies |= {node: new} if new != old else {}
    return replace_bodies(graph, bodies)
