"""Moving transposes past the operations that do not care, until they cancel.

The engine convolves channels-first, so a channels-last model has a transpose on each side of
every convolution. Left in place they take a third of the time, and keep the convolution from
taking in the bias, norm and activation that follow it.
"""

import math
from collections.abc import Callable

from jaxgraph._core import Node
from jaxgraph._primitives import reordered_params

from .library import Tensor
from .rules import RULES, EngineRule, Site
from .rules.tensors import as_transpose, shape_of, transpose, untranspose

# These take operands that are not broadcast yet, but do not combine them point by point.
_NOT_POINTWISE = (RULES["copy"], RULES["broadcast_in_dim"])


def build_under_transposes(
    node: Node, rule: EngineRule, site: Site, operands: list[Tensor]
) -> Tensor | list[Tensor]:
    """Apply the rule. If its large operands share a transpose, apply it before that."""
    movable = rule.takes_any_order or (rule.elementwise and rule not in _NOT_POINTWISE)
    order = _shared_order(site, operands) if movable else None
    if order is None:
        return rule.build(site, *operands)
    if rule.takes_any_order:
        stored = [order.index(axis) for axis in range(len(order))]
        site.params = {**site.params, **reordered_params(node.eqn, stored)}
    site.shape = tuple(site.shape[order.index(axis)] for axis in range(len(order)))
    result = rule.build(site, *(untranspose(x, order) if shape_of(x) else x for x in operands))
    return transpose(result, order) if shape_of(result) else result


def under_transpose(function: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
    """Apply an elementwise function, before the transpose that makes `x` if there is one."""
    if (found := as_transpose(x)) is None:
        return function(x, *others)
    stored, order = found
    return transpose(function(stored, *(untranspose(other, order) for other in others)), order)


def _shared_order(site: Site, operands: list[Tensor]) -> list[int] | None:
    computed = [x for x, known in zip(operands, site.constants, strict=True) if known is None]
    if not computed:
        return None
    largest = max(math.prod(shape_of(x)) for x in computed)
    found = [as_transpose(x) for x in computed if math.prod(shape_of(x)) == largest]
    first = found[0]
    return first[1] if first and all(other and other[1] == first[1] for other in found) else None
