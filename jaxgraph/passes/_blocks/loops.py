"""Running a graph whose chain is cut into blocks: a loop for each sweep, and the rest whole."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from jaxgraph._analysis import index
from jaxgraph._core import Graph, Node
from jaxgraph._jax.fence import unknown_count
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.types import (
    Value,
    is_float,
    shape_of,
    size_of,
    variables,
    varying_axes,
    varying_like,
)

from .block import Block, is_finished, rebind_here
from .shardings import ShardingHints
from .sweeps import Step, Sweeps
from .tile import Extent, Tile, factored
from .totals import Total, total_of


class Stretch(NamedTuple):
    """Blocks of one size along one axis. The last is moved back to fit, and overlaps another."""

    start: int
    stop: int
    step: int

    @property
    def blocks(self) -> int:
        return -(-(self.stop - self.start) // self.step)

    def extent(self, turn: Any) -> Extent:
        if self.blocks == 1:
            return Extent(self.start, self.stop - self.start, self.start)
        wanted = self.start + turn * self.step
        if (self.stop - self.start) % self.step == 0:
            return Extent(wanted, self.step, self.start)
        start = jnp.minimum(wanted, self.stop - self.step)
        return Extent(start, self.step, self.start, wanted - start)


class Tiling(NamedTuple):
    sweeps: Sweeps
    loops: Sequence[Sequence[Stretch]]
    """Each loop has a stretch of each axis. Together they cover all that matters, once."""
    sharded: Collection[Step] = ()
    """The matmuls whose blocks are to be split among devices as the whole result would be."""


def run_in_blocks(graph: Graph, tiling: Tiling, is_one_cpu: bool, *inputs: Any) -> list[Any]:
    sweeps = tiling.sweeps
    whole = Values.of(graph.jaxpr, inputs)
    needed = _needed_whole(graph, sweeps)
    unknown = whole.read(sorted(filter(is_float, graph.inputs), key=size_of)[:1])
    # A CPU's scheduler would fill the totals of all layers at the very start, and hold them.
    waits = is_one_cpu and not any(varying_axes(value.aval) for value in graph.inputs)
    is_due = unknown_count(whole.read(filter(is_float, graph.inputs))) >= 0 if waits else None
    sums: dict[Node, tuple[Total, Sequence[Any]]] = {}

    def run_whole(node: Node, operands: list[Any]) -> Sequence[Any]:
        if node not in sums:
            return rebind_here(node, operands)
        total, arrays = sums[node]
        return total.finish(arrays, whole)

    for sweep in range(sweeps.count + 1):
        whole.run((node for node in needed if sweeps.ready[node.outputs[0]] == sweep), run_whole)
        sinks = [sink for sink in sweeps.sinks if sink.sweep == sweep and sink.node in needed]
        totals = list(map(total_of, sinks))
        results = _sweep(totals, tiling, whole, sweep, unknown, is_due) if totals else []
        sums |= {t.step.node: (t, arrays) for t, arrays in zip(totals, results, strict=True)}
    return whole.arrays(graph.outputs)


def _needed_whole(graph: Graph, sweeps: Sweeps) -> dict[Node, None]:
    """The nodes whose results exist outside the loops, in order."""
    values: set[Var] = set(variables(graph.outputs))
    found = []
    for node in reversed(index(graph).nodes):
        if values.isdisjoint(node.outputs):
            continue
        found.append(node)
        step = sweeps.steps.get(node)
        values.update(variables(read_whole([step]) if step else node.inputs))
    return dict.fromkeys(reversed(found))


def steps_behind(sinks: Iterable[Step]) -> list[Step]:
    """All that a block runs for these sinks of one sweep."""
    steps = list(sinks)
    seen, sweep = set(steps), max((sink.sweep for sink in steps), default=0)
    for step in steps:
        for piece in step.inputs:
            if piece.step and piece.step not in seen and not is_finished(piece.step, sweep):
                seen.add(piece.step)
                steps.append(piece.step)
    return steps


def read_whole(sinks: Sequence[Step]) -> Iterator[Value]:
    steps = dict.fromkeys(steps_behind(sinks))
    for step in steps:
        yield from (piece.value for piece in step.inputs if piece.step not in steps)
        yield from () if step.shift is None else [step.shift]


def _sweep(
    totals: Sequence[Total],
    tiling: Tiling,
    whole: Values,
    sweep: int,
    unknown: Sequence[Any],
    is_due: Any,
) -> list[list[Any]]:
    hints = ShardingHints(tiling.sharded, steps_behind(total.step for total in totals), whole)

    def run_block(spans: Sequence[Stretch], like: Any, turn: Any, carry: Any) -> list[list[Any]]:
        block = Block(_tile(spans, turn), hints.values, sweep, unknown=unknown, guides=like)
        return list(map(_added, itertools.repeat(block), totals, carry))

    carry = [_started(total, is_due) for total in totals]
    for spans in tiling.loops:
        body = partial(run_block, spans, hints.first_blocks(_tile(spans, 0)))
        count = math.prod(span.blocks for span in spans)
        carry = body(0, carry) if count == 1 else lax.fori_loop(np.int32(0), count, body, carry)
    carry = [hints.released(total.step, xs) for total, xs in zip(totals, carry, strict=True)]
    shapes = (shape_of(total.step.node.outputs[0]) for total in totals)
    return [[x.reshape(shape) for x in xs] for xs, shape in zip(carry, shapes, strict=True)]


def _tile(spans: Sequence[Stretch], turn: Any) -> Tile:
    """The last axis turns fastest."""
    extents, stride = [], math.prod(span.blocks for span in spans)
    for span in spans:
        stride //= span.blocks
        turns = 0 if span.blocks == 1 else lax.rem(lax.div(turn, stride), span.blocks)
        extents.append(span.extent(turns))
    return Tile(extents)


def _started(total: Total, is_due: Any) -> list[Any]:
    result = total.step.node.outputs[0]
    shape = [size for size, _ in factored(shape_of(result), total.step.outputs[0])]
    fills = [x if is_due is None else jnp.where(is_due, x, x == 0) for x in total.start()]
    return [varying_like(jnp.full(shape, x, x.dtype), result.aval) for x in fills]


def _added(block: Block, total: Total, arrays: Sequence[Any]) -> list[Any]:
    step, tile = total.step, block.tile
    whole, cuts = shape_of(step.node.outputs[0]), step.outputs[0]
    is_shared = step.summed and not all(tile.holds(piece.cuts) for piece in step.inputs)
    if is_shared or not tile.holds(cuts):
        return list(arrays)
    starts, sizes = tile.window(whole, cuts)
    options = {"allow_negative_indices": False}
    held = [lax.dynamic_slice(x, starts, sizes, **options) for x in arrays]
    parts = total.add(block, [x.reshape(tile.shape(whole, cuts)) for x in held])
    return [
        lax.dynamic_update_slice(x, part.reshape(sizes), starts, **options)
        for x, part in zip(arrays, parts, strict=True)
    ]
