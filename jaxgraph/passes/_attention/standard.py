"""Proving that an attention is the standard one: a fixed scale, and no mask or a causal one."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph._analysis import index
from jaxgraph._analysis.folding import apart, on_one_device
from jaxgraph._core import Graph
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.types import dtype_of, variables
from jaxgraph._primitives import ELEMENTWISE, VIEWS
from jaxgraph.partition import Decline

from .axes import Axis, Role, flat, having
from .search import Attention
from .sharing import structure_of
from .terms import ScoreTerm, bare, constant, logits_of, walk
from .tiles import Block, Tile, Tiles, sources

# What masks and scales are made with. Running anything else while planning might be slow.
_CHEAP = {*ELEMENTWISE, *VIEWS, "iota", "cumsum", "broadcast_in_dim"}
_MAX_NODES = 256
# A closed-over array up to this size is compared by value, as each layer may have its own copy.
_MAX_COMPARED_BYTES = 2**20


class StandardAttention(NamedTuple):
    query: ScoreTerm
    key: ScoreTerm
    value: ScoreTerm
    scale: float
    is_causal: bool


class ConstantTerms:
    """Computes the masks and scales of a graph while planning, once for all that are alike."""

    def __init__(self, graph: Graph) -> None:
        self._facts, self._fixed = index(graph), graph._fixed
        self._answers: dict[Hashable, Any] = {}

    def scalar(self, term: ScoreTerm) -> float:
        """The constant that fills the term's array, or NaN."""
        value = constant(term)
        value = self.ask(_filling, term) if value is None else value
        return math.nan if value is None else float(value)

    def ask(self, question: Callable[..., Any], term: ScoreTerm, *more: Hashable) -> Any:
        """The scalar `question(term, its sources, *more)`. None unless the term is constant."""
        if term.has_scores:
            return None
        terms = walk([term])
        inputs = [x.value for x in terms if x.kind == "input"]
        if not self._facts.constants.issuperset(inputs):
            return None
        nodes = self._facts.ancestors(inputs, limit=_MAX_NODES + 1)
        if len(nodes) > _MAX_NODES or any(node.op not in _CHEAP for node in nodes):
            return None
        read = variables([*inputs, *(value for node in nodes for value in node.inputs)])
        fixed = {value: self._fixed[value] for value in read if value in self._fixed}

        def run(arrays: list[Any]) -> Any:
            values = Values(zip(fixed, arrays, strict=True)).run(nodes, on_one_device)
            return question(term, sources(terms, values, on_one_device), *more)

        eqns = [node.eqn for node in (*nodes, *(x.node for x in terms if x.node))]
        structure = structure_of(eqns, [*fixed, *(x.value for x in terms)])
        key = question, more, structure, tuple(x.dims for x in terms), *map(_key, fixed.values())
        if key not in self._answers:
            # This run is real, while the caller may be tracing on a mesh of absent devices.
            self._answers[key] = apart(
                lambda: jax.jit(run)(jax.device_get([*fixed.values()])).item()
            )
        return self._answers[key]


def _key(array: Any) -> Hashable:
    is_small = isinstance(array, np.ndarray) and array.nbytes <= _MAX_COMPARED_BYTES
    return array.tobytes() if is_small else id(array)


def as_standard(attention: Attention, constants: ConstantTerms) -> StandardAttention | Decline:
    term = logits_of(attention.weights, attention.facts, casts=True, scalar=constants.scalar)
    if term is None:
        return Decline("its weights are more than a plain softmax")
    scale, is_causal = 1.0, False
    if term.op == "select_n" and len(term.operands) == 3:
        mask, off, on = term.operands
        is_inverted = off.has_scores
        fill, term = (on, off) if is_inverted else (off, on)
        if not (
            _hides(fill, constants) and _is_causal(mask, is_inverted, attention.axes, constants)
        ):
            return Decline("its mask is not known to be causal and nothing else")
        is_causal = True
    while (term := bare(term, casts=True)).op in ("mul", "div"):
        scores, other = term.operands
        if term.op == "mul" and other.has_scores:
            scores, other = other, scores
        if not 0 < (factor := constants.scalar(other)) < math.inf:
            return Decline("its scale is not a positive constant")
        scale, term = scale * factor if term.op == "mul" else scale / factor, scores
    if term.kind != "matmul":
        return Decline("its scores have a bias or another change")
    query, key = sorted(term.operands, key=lambda x: bool(having(Role.KEY, flat(x.dims))))
    value = attention.result.operands[1 - attention.side]
    batch, queries, keys = (
        set(having(role, attention.axes)) for role in (Role.BATCH, Role.QUERY, Role.KEY)
    )
    tokens = [{x for x in flat(t.dims) if x.role != Role.FEATURE} for t in (query, key, value)]
    if tokens != [batch | queries, batch | keys, batch | keys] or not queries:
        return Decline("its queries, keys and values do not share their heads and batch")
    return StandardAttention(query, key, value, scale, is_causal)


def _hides(fill: ScoreTerm, constants: ConstantTerms) -> bool:
    """Whether a score of this value has no weight beside any score that a model makes."""
    return constants.scalar(fill) <= max(-9e8, float(jnp.finfo(dtype_of(fill.value)).min) / 2)


def _is_causal(
    mask: ScoreTerm, is_inverted: bool, axes: Sequence[Axis], constants: ConstantTerms
) -> bool:
    queries, keys = sorted(having(Role.QUERY, axes)), having(Role.KEY, axes)
    if not queries or len(keys) != 1 or queries[-1].size != keys[0].size:
        return False
    if dtype_of(mask.value) != np.bool_:
        return False
    return bool(constants.ask(_is_triangle, mask, queries[-1], keys[0], is_inverted))


def _is_triangle(mask: ScoreTerm, given: Tiles, query: Axis, key: Axis, is_inverted: bool) -> Any:
    def row_agrees(row: Any) -> Any:
        tiles = dict(given)
        for term, (array, axes) in given.items():
            if query in axes:
                rest = tuple(axis for axis in axes if axis != query)
                tiles[term] = Tile(jnp.take(array, row, axes.index(query)), rest)
        kept = Block(tiles, {}, on_one_device).tile(mask).spread([key], {}).array != is_inverted
        return jnp.all(kept == (jnp.arange(key.size) <= row))

    # A row at a time, so that the mask is never whole.
    return jax.lax.map(row_agrees, jnp.arange(query.size)).all()


def _filling(term: ScoreTerm, given: Tiles) -> Any:
    tile = Block(given, {}, on_one_device).tile(term)
    return math.nan if tile.axes else tile.array
