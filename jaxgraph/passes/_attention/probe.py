"""Comparing one row of a chain with standard attention and its gradient, on random numbers.

Every step is known to work on one row at a time, so a row says all. Agreement at random points is
proof only for smooth functions, so no others are let in: a clip, say, would go unseen.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxgraph._jax.types import Value, dtype_of, is_float, shape_of
from jaxgraph.passes._blocks.sweeps import Piece, Step

from .scores import Logits, only_rearranges

Row = NDArray[Any]

_SMOOTH: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "exp": np.exp,
    "log": np.log,
    "square": np.square,
}
# What `logsumexp` does to a row's statistics. Rows of either sign are tried.
_OF_STATISTICS: dict[str, Callable[..., Any]] = {"abs": np.abs, "is_finite": np.isfinite}


class NotStandard(Exception):
    """Its argument says why, to follow "as"."""


class Expected(NamedTuple):
    weights: Row
    scores_gradient: Row
    term_gradients: Sequence[Row]


class RowKind(NamedTuple):
    name: str = ""
    """For a note."""
    shift: float = 0.0
    """What is added to every score."""
    hidden: float = 0.3
    """The share of the keys that each mask hides."""
    bias: float = 0.0
    """What is added to every bias."""


# So far out, a guard such as `sum + 1e-30` shows. Code may also treat NaN and infinity its own way.
ROWS = (
    RowKind(),
    RowKind(hidden=0),
    RowKind(" for very low scores", shift=-300),
    RowKind(" for very high scores", shift=300),
    *(RowKind(" for scores that are not finite", shift=x) for x in (np.nan, np.inf, -np.inf)),
)
# Only masks and biases that arrive as data can leave a row no key.
EMPTY_ROWS = (
    RowKind(" in a row that is fully masked", hidden=1),
    RowKind(" in a row that is fully masked", hidden=0, bias=-np.inf),
)


class RowProbe:
    """One row of random scores, cotangents, masks and biases."""

    def __init__(self, logits: Logits, twins: Sequence[int], keys: int, kind: RowKind) -> None:
        """`twins` has, for each term, the first that is the same array."""
        self._random = random = np.random.default_rng(0)
        self._logits, self._keys = logits, keys
        self.scores = (random.normal(size=keys) + kind.shift) / logits.scale
        self.cotangent = random.normal(size=keys)
        self.terms: list[Row] = []
        for place, (term, twin) in enumerate(zip(logits.terms, twins, strict=True)):
            shows = random.random(keys) >= kind.hidden
            if 0 < kind.hidden < 1:
                shows[:2], shows[-1] = True, False
            bias = (random.normal(size=keys) + kind.bias) / term.factor
            fresh = bias if term.fill is None else shows != term.is_inverted
            self.terms.append(fresh if twin == place else self.terms[twin])

    def expected(self) -> Expected:
        terms = list(zip(self._logits.terms, self.terms, strict=True))
        x = self._logits.scale * self.scores
        for term, row in terms:
            if term.fill is None:
                x = x + term.factor * row
            else:
                x = np.where(row != term.is_inverted, x, term.fill)
        weights = (e := np.exp(x - x.max())) / e.sum()
        slope, slopes = weights * (self.cotangent - weights @ self.cotangent), []
        for term, row in reversed(terms):
            slopes.append(term.factor * slope)
            slope = slope if term.fill is None else np.where(row != term.is_inverted, slope, 0)
        return Expected(weights, self._logits.scale * slope, slopes[::-1])

    def run(
        self,
        steps: Sequence[Step],
        seeds: Mapping[Step, Row],
        leaf: Callable[[Piece], Any],
        key: int,
    ) -> dict[Value, Row]:
        """What each of these steps, which all come from the seeds, gives for this row."""
        rows: dict[Step, Row] = dict(seeds)
        for step in steps:
            if step not in rows:
                operands = [rows[x.step] if x.step in rows else leaf(x) for x in step.inputs]
                rows[step] = np.asarray(self._result(step, operands, key, rows))
        return {step.node.outputs[0]: row for step, row in rows.items()}

    def _result(self, step: Step, operands: list[Any], key: int, rows: Mapping[Step, Row]) -> Any:
        node, (first, *_) = step.node, operands
        is_statistic = step.outputs[0][key] is None
        if only_rearranges(node):
            return first
        match node.op:
            case op if op in _SMOOTH and is_float(node.outputs[0]):
                return _SMOOTH[op](*operands)
            case op if op in _OF_STATISTICS and is_statistic:
                return _OF_STATISTICS[op](first)
            case "integer_pow":
                return first ** float(node.params["y"])
            case "stop_gradient":  # It changes no derivative only if its value does not matter.
                return first + self._random.normal(size=np.shape(first))
            case "select_n" if len(operands) == 3:
                return np.where(first, operands[2], operands[1])
            case "max" if any(np.ndim(x) == 0 and x == -np.inf for x in operands):
                return np.maximum(*operands)
            # The derivative of a maximum finds it again.
            case "eq" if _is_with_statistic(step, key) and all(x.step in rows for x in step.inputs):
                return np.equal(*operands)
            case "convert_element_type" if dtype_of(node.inputs[0]) == np.bool_:
                return np.asarray(first, np.float64)
            case "reduce_sum" | "reduce_max":
                count = np.prod([shape_of(node.inputs[0])[dim] for dim in node.params["axes"]])
                if count == 1:
                    return first
                if count == self._keys and step.inputs[0].cuts[key] and is_statistic:
                    row = np.broadcast_to(first, self._keys)
                    return row.sum() if node.op == "reduce_sum" else row.max()
        raise NotStandard(f"{node} is no part of a plain softmax")


def _is_with_statistic(step: Step, key: int) -> bool:
    return sum(piece.cuts[key] is None for piece in step.inputs) == 1


def is_close(found: Row, expected: Row) -> bool:
    """One NaN in a row makes all of its matmul's result NaN."""
    if np.isnan(expected).any():
        return bool(np.isnan(found).any())
    scale = np.abs(expected).max(initial=1e-3)
    return bool(np.allclose(found, expected, rtol=0, atol=1e-11 * scale))
