"""Stacking less between a scan and its backward scan: fewer rows for each step, or fewer steps."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jaxgraph._analysis import index
from jaxgraph._analysis.memory import DeviceModel
from jaxgraph._core import Graph
from jaxgraph._jax.interpreter import Values, rebind
from jaxgraph._jax.types import Value, is_float, size_of, variables
from jaxgraph.passes._blocks.mapped import CARRY, INVARIANT, ROW, Mapped, mapped
from jaxgraph.passes._blocks.residuals import Joined, reader_of_residuals

from ..obstacles import obstacle_in_step
from .emit import with_repeats
from .phases import REPEATED, holds_backward_pass, needs_cotangents
from .schedules import Residuals, Schedule, Stacking


class LoopPair(NamedTuple):
    """A scan and its backward scan, or the two halves of a `shard_map`."""

    first: Mapped
    second: Mapped
    joined: Joined
    residuals: Residuals
    stacked: list[Var]
    """The results of the first that only the second reads."""
    bytes: int
    """What is stacked now, and what a step needs."""


def with_each_pair(
    graph: Graph,
    device: DeviceModel,
    edit: Callable[[Graph, LoopPair], Graph],
    until: Callable[[Graph], bool] = lambda _: False,
) -> Graph:
    """An edit rewires the loops after it, so each pair is sought in the graph as it is by then."""
    loops = [x._lineage for x in index(graph).live if mapped(x) and not holds_backward_pass(x)]
    for lineage in loops:
        if until(graph):
            break
        node = next((x for x in index(graph).live if x._lineage is lineage), None)
        if node and (first := mapped(node)) and (pair := _pair_of(graph, first, device)):
            graph = edit(graph, pair)
    return graph


def _pair_of(graph: Graph, first: Mapped, device: DeviceModel) -> LoopPair | None:
    facts, node = index(graph), first.node
    second = reader_of_residuals(facts, first, lambda value: size_of(value) > 1)
    if not second or not needs_cotangents(second.node):
        return None
    inner = device.within_shards() if node.op == "shard_map" else device
    joined = Joined(graph, first, second)
    residuals = Residuals(joined.graph, inner, _stacking(first, joined))
    stacked = [
        value
        for value, kind in zip(node.outputs, first.gives, strict=True)
        if kind != CARRY and value not in facts.returned
        if facts.live_users(value) == [second.node]
    ]
    rows = [first.body.outputs[node.outputs.index(value)] for value in stacked]
    held = residuals.length * sum(map(inner.size, variables(rows))) + inner.estimate(second.body)
    return LoopPair(first, second, joined, residuals, stacked, held)


def _stacking(first: Mapped, joined: Joined) -> Stacking:
    graph, kinds = joined.graph, dict(zip(first.body.inputs, first.takes, strict=True))
    varying = {value for value, kind in kinds.items() if kind != INVARIANT}
    for node in first.body.nodes:
        varying.update(() if varying.isdisjoint(variables(node.inputs)) else node.outputs)
    return Stacking(
        first.node.params.get("length", 1),
        set(graph.nodes[len(first.body.nodes) :]),
        [value for value, kind in kinds.items() if kind == CARRY],
        sorted(filter(is_float, joined.late), key=size_of)[-1:],
        varying,
    )


def with_fewer_rows(graph: Graph, pair: LoopPair, schedule: Schedule, device: DeviceModel) -> Graph:
    kept = [pair.residuals.buffers.values[number] for number in sorted(schedule.kept)]

    def halves() -> Any:
        return with_repeats(pair.residuals, schedule, device.platform)

    planned = pair.first.inside(halves)
    return (
        graph if planned is pair.joined.graph else graph.replace(pair.joined.apart(planned, kept))
    )


class _Chunks(NamedTuple):
    """The first steps run again, a chunk at a time. Those after them keep their rows."""

    number: int
    size: int


def in_chunks(graph: Graph, pair: LoopPair, excess: float, device: DeviceModel) -> Graph:
    """The forward scan keeps its carry once for each chunk, and the backward scan starts there."""
    first, second = pair.first.node, pair.second.node
    is_mirrored = first.op == "scan" and first.params["reverse"] != second.params["reverse"]
    if not is_mirrored or obstacle_in_step(first) or not (chunks := _chunks(pair, excess, device)):
        return graph
    chunked = _ChunkedScans(pair, chunks)
    results = [value for value in first.outputs if value not in pair.stacked]
    forward = pair.joined.traced(first, chunked.forward, first.inputs)
    saved = [Var(aval) for aval in forward.jaxpr.out_avals[len(results) :]]
    others = [value for value in second.inputs if not _is_among(value, pair.stacked)]
    operands = [*first.inputs, *others, *saved]
    backward = pair.joined.traced(second, chunked.backward, operands)
    inner = [*pair.first.body.nodes, *pair.second.body.nodes]
    return graph.replace(
        {
            pair.joined.region(
                first, pair.first.body.nodes, first.inputs, [*results, *saved]
            ): forward,
            pair.joined.region(second, inner, operands, second.outputs): backward,
        }
    )


def _is_among(value: Value, values: Sequence[Var]) -> bool:
    return any(value is other for other in values)


def _chunks(pair: LoopPair, excess: float, device: DeviceModel) -> _Chunks | None:
    """The fewest repeated steps that save the excess, or else the leanest."""
    first, second, length = pair.first, pair.second, pair.residuals.length

    def total(values: Sequence[Value], kinds: Sequence[Any], kind: str) -> int:
        of_kind = [x for x, its in zip(values, kinds, strict=True) if its == kind]
        return sum(device.size(x) for x in set(variables(of_kind)) if x not in pair.stacked)

    carry = total(first.node.inputs, first.takes, CARRY)
    row = sum(map(device.size, pair.stacked)) / length
    others = total((*first.node.inputs, *second.node.inputs), (*first.takes, *second.takes), ROW)
    others += total(second.node.outputs, second.gives, ROW)

    def need(chunks: _Chunks) -> float:
        last = length - chunks.number * chunks.size
        # Rows that are split between two loops are copied.
        copied = others if last else others / chunks.number
        return chunks.number * carry + max(last, chunks.size) * row + copied

    sizes = range(1, min(length, 4 * math.isqrt(length) + 4))
    ways = [_Chunks(length // size, size) for size in sizes]
    if not ways or need(leanest := min(ways, key=need)) >= length * row:
        return None
    shorter = (_Chunks(count, leanest.size) for count in range(1, leanest.number))
    return next((x for x in shorter if need(x) <= length * row - excess), leanest)


@dataclasses.dataclass
class _ChunkedScans:
    pair: LoopPair
    chunks: _Chunks

    def forward(self, *operands: Any) -> list[Any]:
        """The results that are not only residuals, each chunk's carry, and the last steps' rows."""
        first, stacked = self.pair.first, self.pair.stacked
        given = _Operands(first, operands)
        early, late = self._split(given.rows)

        def chunk(carry: list[Any], rows: list[Any]) -> Any:
            after, made = given.run(carry, rows, self.chunks.size)
            return after, (
                carry,
                {i: x for i, x in made.items() if first.node.outputs[i] not in stacked},
            )

        carry, (starts, made) = self._over_chunks(first, chunk, given.carry, early)
        last: dict[int, Any] = {}
        if self._last_steps:
            carry, last = given.run(carry, late, self._last_steps)
        rows = [self._joined(x, last.get(i)) for i, x in made.items()]
        return [*carry, *rows, *starts, *(x for i, x in last.items() if i not in made)]

    def backward(self, *operands: Any) -> list[Any]:
        first, second, stacked = self.pair.first, self.pair.second, self.pair.stacked
        rest = iter(operands)
        again = _Operands(first, [next(rest) for _ in first.node.inputs])
        inputs = [None if _is_among(x, stacked) else next(rest) for x in second.node.inputs]
        given, starts = _Operands(second, inputs), [next(rest) for _ in again.carry]
        taken = [x for x, kind in zip(second.node.inputs, second.takes, strict=True) if kind == ROW]

        def with_residuals(rows: list[Any], residuals: Values) -> list[Any]:
            return [
                residuals[x] if row is None else row for x, row in zip(taken, rows, strict=True)
            ]

        def chunk(carry: list[Any], parts: Any) -> Any:
            start, forward_rows, rows = parts
            with jax.named_scope(REPEATED):
                _, made = again.run(start, forward_rows, self.chunks.size)
            residuals = Values((first.node.outputs[i], x) for i, x in made.items())
            return given.run(carry, with_residuals(rows, residuals), self.chunks.size)

        early, late = self._split(given.rows)
        carry, last = given.carry, dict[int, Any]()
        if self._last_steps:
            kept = Values(zip(stacked, rest, strict=True))
            carry, last = given.run(carry, with_residuals(late, kept), self._last_steps)
        parts = starts, self._split(again.rows)[0], early
        carry, made = self._over_chunks(second, chunk, carry, parts)
        return [*carry, *(self._joined(x, last.get(i)) for i, x in made.items())]

    @property
    def _last_steps(self) -> int:
        return self.pair.residuals.length - math.prod(self.chunks)

    def _over_chunks(self, scan: Mapped, chunk: Any, carry: Any, rows: Any) -> Any:
        return lax.scan(chunk, carry, rows, self.chunks.number, scan.node.params["reverse"])

    def _split(self, rows: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The rows of the chunks, with an axis for those, and the rows of the last steps."""
        last, is_reversed = self._last_steps, self.pair.first.node.params["reverse"]
        edge = last if is_reversed else math.prod(self.chunks)
        early, late = (slice(edge), slice(edge, None))[:: -1 if is_reversed else 1]
        return (
            jax.tree.map(lambda x: x[early].reshape(*self.chunks, *x.shape[1:]), list(rows)),
            jax.tree.map(lambda x: x[late], list(rows)),
        )

    def _joined(self, chunks: Any, last: Any) -> Any:
        parts = [chunks.reshape(math.prod(self.chunks), *chunks.shape[2:])]
        parts += [] if last is None else [last]
        return jnp.concatenate(parts[:: -1 if self.pair.first.node.params["reverse"] else 1])


class _Operands:
    """A scan's operands by kind, and the scan on some of its rows."""

    def __init__(self, scan: Mapped, operands: Sequence[Any]) -> None:
        self._scan = scan
        self._invariant, self.carry, self.rows = (
            [x for x, its in zip(operands, scan.takes, strict=True) if its == kind]
            for kind in (INVARIANT, CARRY, ROW)
        )

    def run(self, carry: Sequence[Any], rows: Sequence[Any], length: int) -> Any:
        """The carry, and the rows that it makes, by their place among the scan's results."""
        node = self._scan.node
        results = rebind(node, [*self._invariant, *carry, *rows], length=length)
        return list(results[: len(carry)]), dict(list(enumerate(results))[len(carry) :])
