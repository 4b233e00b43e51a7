"""Proving that an attention is the standard one: a fixed scale, and no mask or a causal one."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from jaxgraph._core import Graph, Node
from jaxgraph._primitives import ELEMENTWISE
from jaxgraph.partition import Decline

from .axes import Axis, Role, flat, having
from .search import Attention
from .softmax import bare, logits_of
from .terms import Term, constant, walk
from .tiles import Block, Tile, sources

# What masks and scales are made with. Running anything else while planning might be slow.
_CHEAP = {*ELEMENTWISE, "iota", "cumsum", "broadcast_in_dim", "reshape", "squeeze", "transpose"}
_MAX_NODES = 256


class Standard(NamedTuple):
    query: Term
    key: Term
    value: Term
    scale: float
    is_causal: bool


def as_standard(attention: Attention, level: Graph) -> Standard | Decline:
    side = attention.side
    weights, value = attention.result.operands[side], attention.result.operands[1 - side]
    if (term := logits_of(weights, casts=True, scalar=partial(_scalar, level=level))) is None:
        return Decline("its weights are more than a plain softmax")
    scale, is_causal = 1.0, False
    if term.op == "select_n" and len(term.operands) == 3:
        mask, off, on = term.operands
        is_inverted = off.has_scores
        fill, term = (on, off) if is_inverted else (off, on)
        if not (_hides(fill, level) and _is_causal(mask, is_inverted, attention.axes, level)):
            return Decline("its mask is not known to be causal and nothing else")
        is_causal = True
    while (term := bare(term, casts=True)).op in ("mul", "div"):
        scores, other = term.operands
        if term.op == "mul" and other.has_scores:
            scores, other = other, scores
        if not 0 < (factor := _scalar(other, level)) < math.inf:
            return Decline("its scale is not a positive constant")
        scale, term = scale * factor if term.op == "mul" else scale / factor, scores
    if term.kind != "product":
        return Decline("its scores have a bias or another change")
    query, key = sorted(term.operands, key=lambda x: bool(having(Role.KEY, flat(x.layout))))
    batch, queries, keys = (
        set(having(role, attention.axes)) for role in (Role.BATCH, Role.QUERY, Role.KEY)
    )
    tokens = [{x for x in flat(t.layout) if x.role != Role.FEATURE} for t in (query, key, value)]
    if tokens != [batch | queries, batch | keys, batch | keys] or not queries:
        return Decline("its queries, keys and values do not share their heads and batch")
    return Standard(query, key, value, scale, is_causal)


def _hides(fill: Term, level: Graph) -> bool:
    """Whether a score of this value has no weight beside any score that a model makes."""
    return _scalar(fill, level) <= max(-9e8, float(jnp.finfo(fill.value.aval.dtype).min) / 2)


def _is_causal(mask: Term, is_inverted: bool, axes: Sequence[Axis], level: Graph) -> bool:
    queries, keys = sorted(having(Role.QUERY, axes)), having(Role.KEY, axes)
    if not queries or len(keys) != 1 or queries[-1].size != keys[0].size:
        return False
    if mask.value.aval.dtype != bool:
        return False

    query, (key,) = queries[-1], keys

    def row_agrees(given: dict[Term, Tile], row: Any) -> Any:
        tiles = dict(given)
        for term, (array, axes) in given.items():
            if query in axes:
                rest = tuple(axis for axis in axes if axis != query)
                tiles[term] = Tile(jnp.take(array, row, axes.index(query)), rest)
        kept = Block(tiles, {}, _off_mesh).tile(mask).spread(keys, {}).array != is_inverted
        return jnp.all(kept == (jnp.arange(key.size) <= row))

    def agrees(given: dict[Term, Tile]) -> Any:  # a row at a time, so that it is never whole
        return jax.lax.map(partial(row_agrees, given), jnp.arange(query.size)).all()

    return bool(_measure(mask, level, agrees))


def _scalar(term: Term, level: Graph) -> float:
    """The constant that fills the term's array, or NaN."""

    def read(given: dict[Term, Tile]) -> Any:
        tile = Block(given, {}, _off_mesh).tile(term)
        return math.nan if tile.axes else tile.array

    value = constant(term)
    value = _measure(term, level, read) if value is None else value
    return math.nan if value is None else float(value)


def _measure(term: Term, level: Graph, function: Any) -> Any:
    """The function of the term's sources, computed now. None unless they are constant."""
    terms = walk([term])
    needed = {x.value for x in terms if x.kind == "input"}
    if term.has_scores:
        return None
    nodes = []
    for node in reversed(level.nodes):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(value for value in node.inputs if not isinstance(value, Literal))
            if node.op not in _CHEAP or len(nodes) > _MAX_NODES:
                return None
    region = level.region([*nodes, *(x.node for x in terms if x.node)] or level.nodes[:1])
    made = {value for node in nodes for value in node.outputs}
    if not needed - made <= region.constants.keys():
        return None

    def run(constants: list[Any]) -> Any:
        values = dict(zip(region.constants, constants, strict=True))
        for node in reversed(nodes):
            operands = [v.val if isinstance(v, Literal) else values[v] for v in node.inputs]
            values.update(zip(node.outputs, _off_mesh(node, operands), strict=True))
        return function(sources(terms, values, _off_mesh))

    def compute(x64: bool) -> Any:
        with (
            jax.enable_x64(x64),
            jax.disable_jit(False),
            jax.debug_infs(False),
            jax.debug_nans(False),
            jax.transfer_guard("allow"),
        ):
            return jax.jit(run)(list(region.constants.values())).item()

    # This run is real, while the caller may be tracing on a mesh of devices that are absent.
    # Only another thread can leave a mesh from inside `shard_map`.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(compute, jax.enable_x64.value).result()


def _off_mesh(node: Node, operands: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """The node's results on one device, whatever mesh it was traced on."""
    if node.op == "pvary":
        return operands
    primitive = node.eqn.primitive
    unplaced = {key: None for key in ("sharding", "out_sharding") if key in node.params}
    result = primitive.bind(*operands, **(node.eqn.params | unplaced | changes))
    return result if primitive.multiple_results else [result]
