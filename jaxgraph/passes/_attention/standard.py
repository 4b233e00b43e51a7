"""Checking that a chain is standard attention, its gradient, or both, and finding their arrays.

Standard attention is `softmax(scale * q @ k.T) @ v`, with any masks and biases before the softmax.
Neither names nor a spelling are trusted: axes are followed, and one row is computed.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jaxgraph._analysis import index
from jaxgraph._analysis.sameness import SameValues
from jaxgraph._core import Graph
from jaxgraph._jax.types import Value, dtype_of, is_float, shape_of, size_of
from jaxgraph.passes._blocks.chains import WideChain
from jaxgraph.passes._blocks.loops import steps_behind
from jaxgraph.passes._blocks.sweeps import Cuts, Piece, Step, Sweeps, axes_of
from jaxgraph.passes._blocks.tile import factored

from .probe import EMPTY_ROWS, ROWS, NotStandard, Row, RowKind, RowProbe, is_close
from .scores import KnownValues, Logits, ScoreTerm, conjuncts, next_logits, varying_axes_of
from .search import makes_scores

# A mask with a higher fill is a change to the scores like any other.
_HIGHEST_FILL = -1e3


class Role(Enum):
    RESULT = auto()
    QUERY_GRADIENT = auto()
    KEY_GRADIENT = auto()
    VALUE_GRADIENT = auto()
    BIAS_GRADIENT = auto()


class Output(NamedTuple):
    role: Role
    value: Var
    cuts: Cuts
    term: int = 0
    """Which bias it is the gradient of."""


class StandardAttention:
    """Raises `NotStandard` unless `chain`, which is all of the graph `flat`, is that.

    Axes are known by their numbers in `lengths`.
    """

    def __init__(
        self,
        flat: Graph,
        chain: WideChain,
        fixed: Mapping[Var, Any],
        equal: Iterable[tuple[Var, Var]],
    ) -> None:
        self.flat, self._chain, self._facts = flat, chain, index(flat)
        self._known, self._same = KnownValues(flat, fixed), SameValues(self._facts, equal)
        self.value: Piece | None = None
        self.cotangent: Piece | None = None
        sweeps = self._follow_axes()
        self._read_seeds(sweeps)
        self._steps = self._from_seeds(sweeps)
        self.logits = self._read_logits()
        self.outputs = [self._output(sweeps, value) for value in flat.outputs]
        self._check_matmuls()
        widths = list(map(self._band_widths, self.logits.terms))
        self.is_only_band = all(all(its) for its in widths)
        """Whether its terms, if any, say no more than `band`."""
        self.band = min(filter(None, (x for its in widths for x in its)), default=None)
        """A query sees no keys but this many, up to its own."""
        with np.errstate(all="ignore"):
            for kind in ROWS if self.is_only_band else (*ROWS, *EMPTY_ROWS):
                self._compare(sweeps, kind)

    def _follow_axes(self) -> Sweeps:
        axes, obstacles = axes_of(self._facts, self._chain)
        self.lengths = [axis.first.size for axis in axes]
        is_whole = all(size_of(value) == math.prod(self.lengths) for value in self._chain.core)
        if obstacles or not is_whole or any(len(axis.edges) > 2 for axis in axes):
            raise NotStandard("its scores are sliced, padded or mixed")
        sums = [node for node in self._chain.sinks if node.op in ("reduce_max", "reduce_sum")]
        first = min(sums, key=self._facts.positions.__getitem__, default=None)
        summed = [i for i, x in enumerate(axes) if first in x.nodes and x.nodes[first].is_partial]
        if len(summed) != 1:
            raise NotStandard("its softmax does not run along one axis")
        (self.key_axis,) = summed
        sweeps = Sweeps(self._facts, self._chain, axes, complete=summed)
        if sweeps.count > 1 or len(sweeps.sinks) < len(self._chain.sinks):
            raise NotStandard("it needs more than one row of its scores at a time")
        return sweeps

    def _read_seeds(self, sweeps: Sweeps) -> None:
        seeds = [sweeps.steps[node] for node in self._chain.seeds]
        scores = [step for step in seeds if makes_scores(self._facts, step.node)]
        if len(scores) != 1 or len(seeds) > 2:
            raise NotStandard("its scores come from more than one matmul")
        (self._scores,) = scores
        self._slopes = next((step for step in seeds if step is not self._scores), None)
        self.query, self.key = self._by_key_axis(self._scores)
        queries, keys = _axes(self.query.cuts), _axes(self.key.cuts)
        if keys - queries != {self.key_axis} or not queries - keys:
            raise NotStandard("its queries, keys and values do not share their heads and batch")
        in_order = [x for _, x in factored(shape_of(self.query.value), self.query.cuts)]
        self.batch_axes = [axis for axis in in_order if axis is not None and axis in keys]
        length = self.lengths[self.key_axis]
        *self.group_axes, self.query_axis = sorted(
            (axis for axis in in_order if axis is not None and axis not in keys),
            key=lambda axis: (self.lengths[axis] == length, self.lengths[axis]),
        )
        if self._slopes:
            self.cotangent, self.value = self._by_key_axis(self._slopes)

    def _by_key_axis(self, matmul: Step) -> list[Piece]:
        return sorted(matmul.inputs, key=lambda piece: bool(piece.cuts[self.key_axis]))

    def _from_seeds(self, sweeps: Sweeps) -> list[Step]:
        """The steps that come from the seeds, in order."""
        found = {self._scores, *filter(None, [self._slopes])}
        steps = sorted(steps_behind(sweeps.sinks), key=lambda x: self._facts.positions[x.node])
        for step in steps:
            if any(piece.step in found for piece in step.inputs):
                found.add(step)
        return [step for step in steps if step in found]

    def _read_logits(self) -> Logits:
        forms = {self._scores: Logits()}
        for step in self._steps:
            slots = [slot for slot, piece in enumerate(step.inputs) if piece.step in self._steps]
            form = forms.get(step.inputs[slots[0]].step) if len(slots) == 1 else None  # type: ignore[arg-type]
            if form and step.node.op in ("reduce_max", "exp"):
                if form.scale <= 0:
                    raise NotStandard("its scale is not a positive constant")
                if any(x.fill is not None and not x.fill <= _HIGHEST_FILL for x in form.terms):
                    raise NotStandard("its mask leaves weight on the keys that it hides")
                return form
            if form and (after := next_logits(step, slots[0], form, self._known.scalar)):
                forms[step] = after
        raise NotStandard("its scores have another change than a constant scale, a mask or a bias")

    def _output(self, sweeps: Sweeps, value: Value) -> Output:
        node = self._facts.producer(value)
        step = sweeps.steps.get(node) if node else None
        if step is None or step not in self._steps or not isinstance(value, Var):
            raise NotStandard("a statistic of its rows is needed too")
        cuts, queries, keys = step.outputs[0], _axes(self.query.cuts), _axes(self.key.cuts)
        if step.node.op == "reduce_sum" and cuts[self.key_axis]:
            return self._bias_gradient(value, cuts)
        others = [x for x in step.inputs if x.step not in self._steps]
        if step.node.op != "dot_general" or len(others) != 1:
            raise NotStandard("a statistic of its rows is needed too")
        (other,), is_gradient = others, self._slopes in steps_behind([step])
        if (_axes(other.cuts), _axes(cuts)) not in ((keys, queries), (queries, keys)):
            raise NotStandard("its queries, keys and values do not share their heads and batch")
        if cuts[self.key_axis] and not is_gradient:
            role, self.cotangent = Role.VALUE_GRADIENT, self.cotangent or other
            wanted = self.cotangent
        elif not is_gradient:
            wanted, role = self.value or other, Role.RESULT
            self.value = other  # The backward pass may have computed it again.
        elif cuts[self.key_axis]:
            role, wanted = Role.KEY_GRADIENT, self.query
        else:
            role, wanted = Role.QUERY_GRADIENT, self.key
        if not self._is_same(other, wanted):
            raise NotStandard(f"{step.node} is no part of attention or of its gradient")
        return Output(role, value, cuts)

    def _bias_gradient(self, value: Var, cuts: Cuts) -> Output:
        biases = [place for place, term in enumerate(self.logits.terms) if term.fill is None]
        if len(biases) != 1 or not varying_axes_of(
            self._facts, self.logits.terms[biases[0]].piece
        ) <= _axes(cuts):
            raise NotStandard("its scores are summed for another use than the gradient of one bias")
        return Output(Role.BIAS_GRADIENT, value, cuts, biases[0])

    def _check_matmuls(self) -> None:
        if self.value is None or sum(x.role is Role.RESULT for x in self.outputs) > 1:
            raise NotStandard("its weights do not multiply exactly one array of values")
        arrays = [self.query, self.key, self.value, *filter(None, [self.cotangent])]
        for array, like in zip(arrays, (self.query, self.key, self.key, self.query), strict=False):
            parts = factored(shape_of(array.value), array.cuts)
            if _axes(array.cuts) != _axes(like.cuts):
                raise NotStandard("its queries, keys and values do not share their heads and batch")
            if sum(size > 1 and axis is None for size, axis in parts) > 1:
                raise NotStandard("its features lie along several axes")
        # A gradient's matmuls have the precision of the one that they come from.
        precisions = {self._scores.node.params["precision"]}, set[Any]()
        precisions[1].update(step.node.params["precision"] for step in filter(None, [self._slopes]))
        for output in self.outputs:
            node = self._facts.producers[output.value]
            with_values = output.role in (Role.RESULT, Role.VALUE_GRADIENT)
            precisions[with_values].update(
                [node.params["precision"]] if "precision" in node.params else []
            )
        self.precisions = tuple(found.pop() for found in precisions)
        """Of the matmuls with the keys and with the values."""
        if any(precisions) or any(type(x) is tuple and x[0] != x[1] for x in self.precisions):
            raise NotStandard("its matmuls differ in precision")
        if len({dtype_of(array.value) for array in arrays[:3]}) > 1:
            raise NotStandard("its queries, keys and values differ in type")
        own = dtype_of(self.query.value)
        types = {dtype_of(x) for step in self._steps for x in step.node.outputs if is_float(x)}
        if any(jnp.promote_types(own, dtype) != dtype for dtype in types):
            raise NotStandard("it rounds its scores further than its queries are")

    def _band_widths(self, term: ScoreTerm) -> list[int | None]:
        """The widths of the constant bands in a term, and None if there is more to it."""
        low = max(-9e8, float(jnp.finfo(dtype_of(self.query.value)).min) / 2)
        axes = self.query_axis, self.key_axis
        if term.fill is None:
            return [
                self._known.band_width(
                    term.piece, *axes, lambda x: (x == 0, term.factor * x.astype("float32") <= low)
                )
            ]
        if term.fill > low:
            return [None]
        if term.is_inverted:
            return [self._known.band_width(term.piece, *axes, lambda x: (~x, x))]

        def width(piece: Piece) -> int | None:
            return self._known.band_width(piece, *axes, lambda x: (x != 0, x == 0))

        if whole := width(term.piece):
            return [whole]
        # With a mask that arrives as data, the kernel may still skip what a causal part hides.
        return [None, *map(width, conjuncts(term.piece))]

    def _is_same(self, a: Piece, b: Piece) -> bool:
        return a.cuts == b.cuts and self._same(a.value, b.value)

    def _term_of(self, piece: Piece) -> int | None:
        terms = enumerate(self.logits.terms)
        return next((place for place, term in terms if self._is_same(term.piece, piece)), None)

    def _compare(self, sweeps: Sweeps, kind: RowKind) -> None:
        twins = [self._term_of(term.piece) or 0 for term in self.logits.terms]
        probe = RowProbe(self.logits, twins, self.lengths[self.key_axis], kind)

        def leaf(piece: Piece) -> Any:
            if (place := self._term_of(piece)) is not None:
                return probe.terms[place]
            if (number := self._known.scalar(piece.value)) is None:
                raise NotStandard("its weights are more than a plain softmax")
            return number

        sinks = [sweeps.steps[self._facts.producers[output.value]] for output in self.outputs]
        seeds = {self._scores: probe.scores} | (
            {self._slopes: probe.cotangent} if self._slopes else {}
        )
        steps = [step for step in self._steps if step not in sinks]
        rows, expected = probe.run(steps, seeds, leaf, self.key_axis), probe.expected()
        for output, sink in zip(self.outputs, sinks, strict=True):
            wanted: Row = expected.scores_gradient
            if output.role in (Role.RESULT, Role.VALUE_GRADIENT):
                wanted = expected.weights
            elif output.role is Role.BIAS_GRADIENT:
                wanted = expected.term_gradients[output.term]
            found = next(rows[x.value] for x in sink.inputs if x.step in self._steps)
            if not is_close(found, wanted):
                raise NotStandard(f"its weights are more than a plain softmax{kind.name}")


def _axes(cuts: Sequence[Any]) -> set[int]:
    return {axis for axis, cut in enumerate(cuts) if cut}
