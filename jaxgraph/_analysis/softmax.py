"""Recognising `exp(x - max(x)) / sum(exp(x - max(x)))`, for which there are faster ways."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.extend.core import Literal

from jaxgraph._core import Node
from jaxgraph._jax.types import Value, shape_of
from jaxgraph._primitives import ELEMENTWISE, VIEWS, Fate, axis_map

from .index import Index

_REARRANGEMENTS = (VIEWS - ELEMENTWISE) | {"broadcast_in_dim"}

# A value, and then each value that it is a mere copy of.
_Trail: TypeAlias = list[Value]


class Softmax(NamedTuple):
    logits: Value
    axes: tuple[int, ...]


def match_softmax(facts: Index, node: Node) -> Softmax | None:
    """The softmax that ends in this node, if any."""

    def copied(step: Node) -> Value | None:
        return step.inputs[0] if step.op in _REARRANGEMENTS else None

    def same_maximum(step: Node) -> Value | None:
        if step.op == "max":
            for floor, other in (step.inputs, step.inputs[::-1]):
                if _literal(facts, floor) == -math.inf:
                    return other
        # The shift cancels, so its derivative does not matter.
        return step.inputs[0] if step.op == "stop_gradient" else copied(step)

    def trail(value: Value, back: Callable[[Node], Value | None] = copied) -> _Trail:
        step = facts.producer(value)
        earlier = back(step) if step else None
        return [value] if earlier is None else [value, *trail(earlier, back)]

    def source(values: _Trail, op: str) -> Node | None:
        step = facts.producer(values[-1])
        return step if step and step.op == op else None

    if node.op != "div":
        return None
    numerator, total = map(trail, node.inputs)
    if not (exp := source(numerator, "exp")) or not (adding := source(total, "reduce_sum")):
        return None
    summed, shifted = trail(adding.inputs[0]), trail(exp.inputs[0])
    if summed[-1] is not numerator[-1] or not (shift := source(shifted, "sub")):
        return None
    top = trail(shift.inputs[1], same_maximum)
    if not (maximum := source(top, "reduce_max")):
        return None
    scores, compared = trail(shift.inputs[0]), trail(maximum.inputs[0])
    if scores[-1] is not compared[-1]:
        return None
    logits = next(value for value in scores if value in compared)
    scores, compared = (values[: values.index(logits)] for values in (scores, compared))

    axes, shape = tuple(adding.params["axes"]), shape_of(node.outputs[0])
    is_direct = len(numerator) == len(summed) == len(shifted) == 1 and not (scores or compared)
    is_aligned = (
        is_direct
        and shape_of(logits) == shape == shape_of(exp.outputs[0])
        and tuple(maximum.params["axes"]) == axes
        and all(_lines_up(facts, values, shape, axes) for values in (total, top))
    )
    return Softmax(logits, axes) if is_aligned else None


def _literal(facts: Index, value: Value) -> Any:
    while (node := facts.producer(value)) and node.op in ("broadcast_in_dim", "pvary"):
        value = node.inputs[0]
    return value.val if isinstance(value, Literal) and not shape_of(value) else None


def _lines_up(facts: Index, trail: _Trail, shape: Sequence[Any], axes: Sequence[int]) -> bool:
    """Whether each row gets back its own entry of the reduction at the end of the trail."""
    places = {axis: axis for axis in range(len(shape_of(trail[0])))}
    for value, operand in itertools.pairwise(trail):
        node = facts.producers[value]  # type: ignore[index]
        if (uses := axis_map(node.eqn)) is None:
            return False
        kept = enumerate(uses[node.inputs.index(operand)])
        places = {
            a: places[x.result] for a, x in kept if x.fate is Fate.KEPT and x.result in places
        }
    rows = [axis for axis in range(len(shape)) if axis not in axes]
    return all(places.get(a) == axis for a, axis in enumerate(rows) if shape[axis] != 1)
