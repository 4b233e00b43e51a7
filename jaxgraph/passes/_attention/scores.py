"""Reading what a chain does to its scores before the softmax: a scale, masks and biases."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from jaxgraph._analysis import Index, index
from jaxgraph._analysis.folding import apart, fold, on_one_device
from jaxgraph._analysis.sameness import is_copy
from jaxgraph._core import Graph, Node
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.types import Value, dtype_of, shape_of, size_of, variables
from jaxgraph._primitives import ELEMENTWISE, PLACEMENTS
from jaxgraph.passes._blocks.block import Block
from jaxgraph.passes._blocks.marks import varying_dims
from jaxgraph.passes._blocks.sweeps import Piece, Step
from jaxgraph.passes._blocks.tile import Extent, Tile

_REARRANGEMENTS = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "pvary", *PLACEMENTS}
_FLOATS = ("bfloat16", "float16", "float32", "float64")
_MAX_SCALAR_NODES = 16


class ScoreTerm(NamedTuple):
    """A mask or a bias. The logits are the scaled scores with each term applied in turn."""

    piece: Piece
    fill: float | None
    """What a mask puts where it hides a score. None for a bias."""
    factor: float = 1.0
    """What a bias is multiplied by."""
    is_inverted: bool = False
    """Whether a mask hides where it is true."""


class Logits(NamedTuple):
    scale: float = 1.0
    terms: tuple[ScoreTerm, ...] = ()

    def times(self, factor: float) -> "Logits":
        terms = (
            x._replace(factor=x.factor * factor)
            if x.fill is None
            else x._replace(fill=x.fill * factor)
            for x in self.terms
        )
        return Logits(self.scale * factor, tuple(terms))

    def in_range_of(self, dtype: Any) -> "Logits":
        """A fill that is too low for the type becomes minus infinity."""
        lowest = float(jnp.finfo(dtype).min)
        terms = (x._replace(fill=-math.inf) if (x.fill or 0) < lowest else x for x in self.terms)
        return self._replace(terms=tuple(terms))

    def then(self, term: ScoreTerm) -> "Logits":
        return self._replace(terms=(*self.terms, term))


def only_rearranges(node: Node) -> bool:
    """Whether each number of the result is one of the operand's, up to rounding."""
    if node.op == "convert_element_type":
        return all(dtype_of(value).name in _FLOATS for value in (*node.inputs, *node.outputs))
    return node.op in _REARRANGEMENTS or is_copy(node.eqn)


def next_logits(
    step: Step, slot: int, logits: Logits, scalar: Callable[[Value], float | None]
) -> Logits | None:
    """What the step makes of the logits in this operand, if they stay of that form."""
    op, others = step.node.op, [x for place, x in enumerate(step.inputs) if place != slot]
    number = scalar(others[-1].value) if others else None
    if only_rearranges(step.node):
        return logits.in_range_of(dtype_of(step.node.outputs[0]))
    if op == "neg":
        return logits.times(-1)
    if (op == "mul" or (op == "div" and slot == 0)) and number and math.isfinite(number):
        return logits.times(number if op == "mul" else 1 / number)
    if (op == "add" or (op == "sub" and slot == 0)) and number is None:
        return logits.then(ScoreTerm(others[0], None, -1.0 if op == "sub" else 1.0))
    is_mask = op == "select_n" and slot > 0 and dtype_of(others[0].value) == np.bool_
    if is_mask and number is not None:
        return logits.then(ScoreTerm(others[0], number, is_inverted=slot == 1))
    return None


def varying_axes_of(facts: Index, piece: Piece) -> set[int]:
    """The axes along which a mask or bias is no mere broadcast."""
    step, cut = piece.step, {axis for axis, its in enumerate(piece.cuts) if its}
    if step is None:
        dims = varying_dims(facts, piece.value)
        return {axis for axis, its in enumerate(piece.cuts) if its and its.dim in dims}
    if step.node.op == "iota":
        dim = step.node.params["dimension"]
        return {axis for axis, its in enumerate(piece.cuts) if its and its.dim == dim}
    if step.node.op in ELEMENTWISE or step.node.op in _REARRANGEMENTS:
        return set().union(*(varying_axes_of(facts, operand) for operand in step.inputs))
    return cut


def conjuncts(piece: Piece) -> Iterator[Piece]:
    """Arrays that are all other than zero exactly where this one is."""
    step = piece.step
    if step and step.node.op == "and" and dtype_of(piece.value) == np.bool_:
        return (part for operand in step.inputs for part in conjuncts(operand))
    return conjuncts(step.inputs[0]) if step and _keeps_truth(step.node) else iter([piece])


def _keeps_truth(node: Node) -> bool:
    if node.op == "ne":
        zero = node.inputs[1]
        return isinstance(zero, Literal) and not shape_of(zero) and bool(zero.val == 0)
    has_bool = np.bool_ in (dtype_of(value) for value in (*node.inputs, *node.outputs))
    return node.op in _REARRANGEMENTS or (node.op == "convert_element_type" and has_bool)


class KnownValues:
    """Computes scales and masks while planning. `fixed` has the graph's inputs that are known."""

    def __init__(self, flat: Graph, fixed: Mapping[Var, Any]) -> None:
        self._facts, self._fixed = index(flat), {**flat._fixed, **fixed}
        self._scalars: dict[Var, float | None] = {}

    def scalar(self, value: Value) -> float | None:
        """The number that fills the array, if that is plain to see."""
        if isinstance(value, Literal):
            return float(np.asarray(value.val).item()) if size_of(value) == 1 else None
        if value not in self._scalars:
            self._scalars[value] = self._filling(value)
        return self._scalars[value]

    def _filling(self, value: Var) -> float | None:
        nodes = self._facts.ancestors([value], limit=_MAX_SCALAR_NODES)
        while (node := self._facts.producer(value)) and node.op in _REARRANGEMENTS:
            if isinstance(source := node.inputs[0], Literal):
                return self.scalar(source)
            value, nodes = source, [other for other in nodes if other is not node]
        is_uniform = all(n.op in ELEMENTWISE or n.op == "broadcast_in_dim" for n in nodes)
        sources = self._sources([value], nodes)
        if not is_uniform or sources is None or any(size_of(x) != 1 for x in sources):
            return None

        def folded(node: Node, operands: list[Any]) -> Any:
            pairs = zip(operands, node.inputs, strict=True)
            return fold(node, [np.asarray(x).astype(dtype_of(v)) for x, v in pairs])

        result = apart(lambda: np.asarray(Values(sources).run(nodes, folded)[value]))
        return float(result.item()) if result.size == 1 else None

    def _sources(self, values: Collection[Value], nodes: Collection[Node]) -> dict[Var, Any] | None:
        """The arrays that these nodes compute the values from. None unless all are known."""
        made = {result for node in nodes for result in node.outputs}
        read = set(variables([*values, *(x for node in nodes for x in node.inputs)])) - made
        return {value: self._fixed[value] for value in read} if read <= self._fixed.keys() else None

    def band_width(
        self, piece: Piece, query: int, key: int, judge: Callable[[Any], tuple[Any, Any]]
    ) -> int | None:
        """`w`, if the piece is a constant that lets query `i` see just keys `i - w + 1` to `i`.

        `judge` tells of each entry whether it shows a key, and whether it hides one.
        """
        rows, columns = piece.cuts[query], piece.cuts[key]
        if not (rows and columns) or rows.size != columns.size:
            return None
        nodes = self._facts.ancestors([piece.value])
        sources = self._sources([piece.value], nodes)
        if sources is None or varying_axes_of(self._facts, piece) != {query, key}:
            return None
        length = rows.size

        def width(arrays: list[Any]) -> Any:
            whole = Values(zip(sources, arrays, strict=True)).run(nodes, on_one_device)

            def row(i: Any) -> tuple[Any, Any]:
                extents = [Extent(0, 1)] * len(piece.cuts)
                extents[query], extents[key] = Extent(i, 1), Extent(0, length)
                return judge(Block(Tile(extents), whole, bind=on_one_device).read(piece).ravel())

            found = row(length - 1)[0].sum()

            def agrees(i: Any) -> Any:
                distance, (shows, hides) = i - jnp.arange(length), row(i)
                return jnp.where((distance >= 0) & (distance < found), shows, hides).all()

            # A row at a time, so that the mask is never whole.
            return jnp.where(jax.lax.map(agrees, jnp.arange(length)).all(), found, 0)

        # This run is real, while the caller may be tracing on a mesh of absent devices.
        return apart(lambda: int(jax.jit(width)(jax.device_get([*sources.values()])))) or None
