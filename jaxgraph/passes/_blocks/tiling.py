"""Choosing which axes of a chain to cut, and into what sizes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.ad_checkpoint import checkpoint_name

from jaxgraph._analysis import Index
from jaxgraph._core import Node
from jaxgraph._jax.types import byte_size, dtype_of, shape_of, size_of
from jaxgraph._primitives import Straddles

from .chains import WideChain
from .loops import Stretch, Tiling, steps_behind
from .marks import own_dims
from .sweeps import Axis, Step, Sweeps, Uncuttable, axes_of, factors, follow


class BlockSizes(NamedTuple):
    """In numbers. A CPU's block stays in its cache, and an accelerator's keeps its cores busy."""

    least_chain: int
    block: int
    forward_block: int
    """With no backward pass, fewer arrays of a block are alive at once."""
    least_blocks: int
    least_rows: int
    """With fewer rows, a matmul spends its time reading its other operand."""


_CPU = BlockSizes(2**22, 2**20, 2**21, 16, 256)
_ACCELERATOR = BlockSizes(2**26, 2**25, 2**26, 8, 1024)

_BAND = "jaxgraph_band_"
# A band is run as this many loops, each with only the columns that its rows can see. For a causal
# mask that leaves 5/8 of the work. More would save little, and each is compiled separately.
_SPANS = 4
_SPLIT_K = 64


def sizes_for(platform: str, shrink: int = 1) -> BlockSizes:
    chain, block, forward, blocks, rows = _CPU if platform == "cpu" else _ACCELERATOR
    smaller = (max(size // shrink, 1) for size in (chain // shrink, block, forward))
    return BlockSizes(*smaller, blocks * shrink, max(rows // shrink, 2))  # type: ignore[call-arg]


def as_band(mask: Any, width: int) -> Any:
    """Promises that row `i` of a chain needs only the columns from `i - width + 1` to `i`."""
    return checkpoint_name(mask, f"{_BAND}{width}")


class Tiled(NamedTuple):
    tiling: Tiling
    block: int
    """The numbers in the largest value of a block."""
    skips: bool

    def scratch_bytes(self, platform: str) -> int:
        """About what the loops hold, besides their operands and their results."""
        sweeps = self.tiling.sweeps
        matmuls = [node for node in sweeps.steps if node.op == "dot_general"]
        width = min((dtype_of(node.inputs[0]).itemsize for node in matmuls), default=4)
        array = self.block * max(width, 4 if platform == "cpu" else 2)
        # A weight's gradient is summed in float32. A GPU's matmul adds to it in place, unless the
        # block is very thin. Otherwise each block makes a whole term first.
        totals = [x.node.outputs[0] for x in sweeps.sinks if x.summed and not any(x.outputs[0])]
        term = 4 * max(map(size_of, totals), default=0)
        widened = sum(max(4 * size_of(total) - byte_size(total), 0) for total in totals)
        is_in_place = platform != "cpu" and term < 32 * array
        padded = 0
        if platform == "gpu":
            padded = max((_padded_bytes(sweeps.steps[x], array) for x in matmuls), default=0)
        arrays = max(4 * self.block, array) + padded
        return int(widened + array + max(arrays, term * (not is_in_place)))


def _padded_bytes(matmul: Step, block_bytes: int) -> int:
    """A GPU splits a long sum among its cores, and copies both operands if it does not divide."""
    (summed, _), _ = matmul.node.params["dimension_numbers"]
    length = math.prod(shape_of(matmul.node.inputs[0])[axis] for axis in summed)
    if matmul.summed or length % _SPLIT_K == 0:
        return 0
    return sum(block_bytes if any(x.cuts) else byte_size(x.value) for x in matmul.inputs)


class _AxisCost(NamedTuple):
    axis: Axis
    sweeps: int
    side: int | None
    """The seed's operand that has it. None if both have, as with the batch."""
    reread: int
    """The bytes that every block reads or adds to in full."""
    band: tuple[int, int] | None
    """Its dimension in a band mask, and the band's width."""


def plan_tiling(
    facts: Index, chain: WideChain, sizes: BlockSizes, block_size: int | None, shards: int = 1
) -> Tiled | Node | None:
    """The plan, or a node that stands in its way, or None if the chain is best left whole."""
    axes, obstacles = axes_of(facts, chain)
    if shards > 1:
        axes = list(_within_shards(facts, chain, axes, shards))
    candidates = [_candidate(facts, chain, axis) for axis in axes]
    if not candidates:
        return obstacles[0] if obstacles else None
    fewest = min(candidate.sweeps for candidate in candidates)
    ranked = sorted(
        (x for x in candidates if x.sweeps == fewest),
        key=lambda x: (x.side is not None, x.reread, x.side is not None and -x.axis.first.size),
    )
    band = {x.band[0]: x for x in candidates if x.band and shards == 1}
    rows = [_rows(facts, chain, side) for side in range(2)]
    if block_size is None:
        least_rows = sizes.least_rows
        is_forward = not any(node._is_backward for node in chain.sinks)
        block = sizes.forward_block if is_forward else sizes.block
        wanted = min(block * shards, chain.size // sizes.least_blocks)
    else:
        side = next((x.side for x in ranked if x.side is not None), 0)
        ranked = [x for x in ranked if x.side in (None, side)]
        least_rows = 1
        wanted = block_size * rows[1 - side] * chain.size // size_of(chain.seeds[0].outputs[0])

    steps: list[tuple[Axis, int]] = []
    block = chain.size
    if len(band) == 2 and band[0] in ranked and block > wanted:
        queries = band[0].axis.first.size
        most = min(queries // _SPANS, max(wanted // band[1].axis.first.size, least_rows))
        if skips := most >= max(least_rows // 2, 2):
            ranked.remove(band[0])
            steps.append((band[0].axis, _even(queries, most)))
            block = block // queries * steps[0][1]
    else:
        skips = False
    for x in ranked:
        length = x.axis.first.size
        most = length * wanted // block
        if x.side is not None and not skips:
            most = max(most, -(-length * least_rows // rows[x.side]))
        chosen = [*(axis for axis, _ in steps), x.axis]
        if most < length and (len(chosen) == 1 or Sweeps(facts, chain, chosen).count == fewest):
            steps.append((x.axis, step := _even(length, max(most, 1))))
            block = block // length * step
            if x.side is not None:
                rows[x.side] = rows[x.side] // length * step
    if not steps or (block_size is None and 2 * block > chain.size):
        return obstacles[0] if obstacles else None
    if skips:
        return Tiled(_along_band(facts, chain, steps, band[1]), block, True)
    spans = [_spans(axis, step) for axis, step in steps]
    sweeps = Sweeps(facts, chain, [axis for axis, _ in steps])
    sharded = [sweeps.steps[x] for x in chain.seeds if shards > 1 and x.op == "dot_general"]
    return Tiled(Tiling(sweeps, list(itertools.product(*spans)), sharded), block, False)


def _within_shards(
    facts: Index, chain: WideChain, axes: Sequence[Axis], shards: int
) -> Iterator[Axis]:
    """Under `jit` any axis may be split among devices. A block takes a part of every shard."""
    for axis in axes:
        size, parts = axis.first.size, math.gcd(axis.first.size, shards)
        if parts == 1:
            yield axis
        elif len(axis.edges) > 2:
            # A shifted axis has no common shards. It is a sequence, unless it is the first.
            yield from [axis] * (axis.first.dim > 0 or axis.first.outer > 1)
        elif parts < size:
            try:
                yield follow(facts, chain, factors(axis.first, parts)[1])
            except (Uncuttable, Straddles):
                continue


def _candidate(facts: Index, chain: WideChain, axis: Axis) -> _AxisCost:
    sweeps = Sweeps(facts, chain, [axis])
    steps = [step for sink in sweeps.sinks for step in steps_behind([sink])]
    whole = [x.value for step in steps for x in step.inputs if not (x.step or x.cuts[0])]
    whole += [value for sink in sweeps.sinks if sink.summed for value in sink.node.outputs]
    sides = [side for side in range(2) if axis.first.dim in own_dims(facts, chain.seeds[0])[side]]
    band = None
    for step in steps:
        name, cut = str(step.node.params.get("name")), step.outputs[0][0]
        if step.node.op == "name" and name.startswith(_BAND) and cut and cut.outer * cut.inner == 1:
            band = cut.dim, int(name.removeprefix(_BAND))
    reread = max(map(byte_size, whole), default=0)
    return _AxisCost(axis, sweeps.count, sides[0] if sides else None, reread, band)


def _rows(facts: Index, chain: WideChain, side: int) -> int:
    shape = shape_of(chain.seeds[0].outputs[0])
    return math.prod(shape[dim] for dim in own_dims(facts, chain.seeds[0])[side])


def _even(length: int, most: int) -> int:
    """A step that divides the length if one is near, and otherwise one that overlaps least."""
    fewest = -(-length // most)
    counts = range(fewest, min(fewest + fewest // 3, length) + 1)
    return next((length // n for n in counts if length % n == 0), -(-length // fewest))


def _spans(axis: Axis, step: int) -> list[Stretch]:
    """A block never crosses the edge of an array."""
    pieces = itertools.pairwise(axis.edges)
    return [Stretch(start, stop, _even(stop - start, step)) for start, stop in pieces]


def _along_band(
    facts: Index, chain: WideChain, steps: Sequence[tuple[Axis, int]], keys: _AxisCost
) -> Tiling:
    (queries, step), *others = steps
    assert keys.band
    length, width = queries.first.size, keys.band[1]
    outer = [Stretch(0, axis.first.size, size) for axis, size in others]
    edges = [length // step * i // _SPANS * step for i in range(_SPANS)]
    loops = []
    for start, stop in itertools.pairwise([*edges, length]):
        # XLA would merge a lone block with its copy in the backward pass, and keep it until then.
        most = step if outer else min(step, -(-(stop - start) // 2))
        first = max(start - width + 1, 0)
        rows = Stretch(start, stop, _even(stop - start, most))
        loops.append([*outer, rows, Stretch(first, stop, stop - first)])
    axes = [*(axis for axis, _ in others), queries, keys.axis]
    return Tiling(Sweeps(facts, chain, axes, complete=[len(axes) - 1]), loops)
