"""Running attention a block of queries at a time.

A block has all the keys, so its rows are computed just as the original's are. Each block is a
`jax.checkpoint`, so JAX derives a backward pass that also holds one block at a time.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxgraph._core import Region
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.types import dtype_of, shape_of

from .axes import Axis, Role, flat, having, volume
from .search import Attention
from .sharing import Bind
from .terms import ScoreTerm, logits_of
from .tiles import Block, Tile, Tiles, sources

# Each loop's axis and step, outermost first. Only the last step can be more than 1.
Loops: TypeAlias = Sequence[tuple[Axis, int]]
_RunBlock: TypeAlias = Callable[[Tiles, Mapping[Axis, int], Any], list[Any]]

# The scores in a block, and the fewest that gain from blocks. A CPU's block stays in its
# cache. An accelerator's must keep all of its cores busy.
_CPU_SCORES, _ACCELERATOR_SCORES = (2**21, 2**24), (2**26, 2**28)
# With fewer rows, a matmul spends its time reading the keys.
_MIN_ROWS = 128
# Causal attention is run as this many loops, each with only the keys that its queries can see.
# That leaves 5/8 of the work. More would save little, and each is compiled separately.
_SPANS = 4


def plan_loops(attention: Attention, block_size: int | None, platform: str) -> Loops:
    """No loops if it is best left whole."""
    if block_size is None:
        in_block, worth_cutting = _CPU_SCORES if platform == "cpu" else _ACCELERATOR_SCORES
        if volume(attention.axes) < worth_cutting:
            return []
        block_size = max(in_block // volume(having(Role.KEY, attention.axes)), _MIN_ROWS)
    outer = _rows(attention)
    while outer and outer[-1].size <= block_size:
        block_size //= outer.pop().size
    return [(axis, _step(axis.size, block_size) if axis == outer[-1] else 1) for axis in outer]


def _step(size: int, most: int) -> int:
    """An even split if one is near, since a last, shorter block is compiled separately."""
    fewest = -(-size // most)
    even = (size // count for count in range(fewest, min(2 * fewest, size)) if size % count == 0)
    return next(even, -(-size // fewest))


def has_spans(attention: Attention, loops: Loops) -> bool:
    """Whether the last loop cuts the tokens finely enough to skip keys, were it causal."""
    axis, step = loops[-1]
    return step > 1 and axis.size // step >= _SPANS and axis == max(_rows(attention))


def _rows(attention: Attention) -> list[Axis]:
    return sorted(axis for axis in attention.axes if axis.role != Role.KEY)


def in_blocks(
    attention: Attention, loops: Loops, region: Region, bind: Bind, *, is_causal: bool
) -> Callable[..., list[Any]]:
    causal_keys = having(Role.KEY, attention.axes)[0] if is_causal else None
    by_value = {term.value: term for term in attention.terms if term.node}
    results = [by_value[value] for value in dict.fromkeys(region.outputs)]
    dropped = {axis for axis, step in loops if step == 1}
    logits = _logits_to_divide_late(attention)
    multiplied = {x for term in attention.terms if term.kind == "matmul" for x in term.operands}

    def block(given: Tiles, sizes: Mapping[Axis, int], turn: Any) -> list[Any]:
        @partial(jax.checkpoint, prevent_cse=False)  # type: ignore[attr-defined]
        def run(arrays: list[Any], turn: Any) -> list[Any]:
            tiles = {}
            for (term, tile), array in zip(given.items(), arrays, strict=True):
                if term not in multiplied and tile.axes:
                    # Or JAX would lift a mask out of the loop over heads, and store all of it.
                    array, _ = lax.optimization_barrier((array, turn))
                if array.dtype != dtype_of(term.value):
                    array = array.astype(dtype_of(term.value))
                tiles[term] = Tile(array, tile.axes)
            part = Block(tiles, sizes, bind)
            if logits:
                part.divide_late(attention.result, attention.side, logits)
            return [part.tile(t).spread(set(flat(t.dims)) - dropped, sizes).array for t in results]

        return run([tile.array for tile in given.values()], turn)

    def blocked(*inputs: Any) -> list[Any]:
        given = sources(attention.terms, Values(zip(region.inputs, inputs, strict=True)), bind)
        given = {term: _widened(tile, loops) for term, tile in given.items()}
        arrays = {
            term.value: Tile(array, tuple(sorted(flat(term.dims)))).arranged(
                term.dims, shape_of(term.value)
            )
            for term, array in zip(results, _loop(block, loops, causal_keys, given, 0), strict=True)
        }
        return [arrays[value] for value in region.outputs]

    return blocked


def _logits_to_divide_late(attention: Attention) -> ScoreTerm | None:
    """In half precision the sums could overflow, and the weights would round differently."""
    result = attention.result
    if {dtype_of(x.value).name for x in (result, *result.operands)} in ({"float32"}, {"float64"}):
        return logits_of(attention.weights, attention.facts, casts=False)
    return None


def _widened(tile: Tile, loops: Loops) -> Tile:
    """The gradient of what many blocks read is a sum over them, which needs float32."""
    dtype = tile.array.dtype
    is_reread = any(axis not in tile.axes for axis, _ in loops)
    if is_reread and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        return Tile(tile.array.astype(jnp.float32), tile.axes)
    return tile


def _loop(
    block: _RunBlock, loops: Loops, causal_keys: Axis | None, given: Tiles, turn: Any
) -> list[Any]:
    """The loops' axes come first in every tile that has them, and in every result."""
    if not loops:
        return block(given, {}, turn)
    (axis, step), *inner = loops
    cut = [term for term, tile in given.items() if axis in tile.axes]

    def one(xs: Any) -> list[Any]:
        tiles = {t: Tile(x, given[t].axes[1:]) for t, x in zip(cut, xs[0], strict=True)}
        return _loop(block, inner, causal_keys, {**given, **tiles}, turn + xs[1])

    def span(start: int, stop: int) -> list[Any]:
        size = min(step, stop - start)
        count, sizes, seen = (stop - start) // size, {axis: size}, dict(given)
        if causal_keys:
            sizes[causal_keys] = stop
            for term, (array, axes) in given.items():
                seen[term] = Tile(array[..., :stop] if causal_keys in axes else array, axes)

        def several(xs: Any) -> list[Any]:
            tiles = {t: Tile(x, given[t].axes) for t, x in zip(cut, xs[0], strict=True)}
            return block({**seen, **tiles}, sizes, turn + xs[1])

        parts = (seen[term].array[start:stop] for term in cut)
        stacks = [x.reshape(count, size, *x.shape[1:]) for x in parts]
        results = lax.map(several, (stacks, jnp.arange(count)))
        return [y.reshape(count * size, *y.shape[2:]) for y in results]

    if step == 1:
        return lax.map(one, ([given[term].array for term in cut], jnp.arange(axis.size)))
    # A last, shorter block is not padded: that could make NaN, which would reach the gradient.
    spans = _SPANS if causal_keys else 1
    edges = {axis.size // step * i // spans * step for i in range(spans + 1)} | {axis.size}
    results = itertools.starmap(span, itertools.pairwise(sorted(edges)))
    return [jnp.concatenate(parts) for parts in zip(*results, strict=True)]
