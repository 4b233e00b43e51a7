"""How each primitive runs on arrays whose axes are stored in another order."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax import lax

from jaxgraph._core import Node
from jaxgraph._jax.interpreter import rebind
from jaxgraph._jax.types import shape_of
from jaxgraph._primitives import (
    CONVOLUTION,
    ELEMENTWISE,
    SELECTING_WINDOWS,
    TABLE,
    axis_map,
    reordered_params,
)

from .orders import Order, is_moved, original, places, stored, through_reshape, without


class Move(NamedTuple):
    operands: Sequence[Order]
    results: Sequence[Order]
    apply: Callable[..., Sequence[Any]]


# From a node and the orders that its operands come in. None asks for the original orders.
Rule: TypeAlias = Callable[[Node, list[Order]], Move | None]


def is_channels_first(node: Node) -> bool:
    if node.op != CONVOLUTION or not _maps_images(node):
        return False
    images, _, result = node.params["dimension_numbers"]
    return min(images[1], result[1]) != len(images) - 1


def _maps_images(node: Node) -> bool:
    """False for the gradient of a kernel, in which batch and channels have changed places."""
    batch, channels, *_ = node.params["dimension_numbers"].lhs_spec
    return batch < channels


def _move(node: Node, operands: Sequence[Order], result: Order, **changes: Any) -> Move:
    return Move(operands, [result] * len(node.outputs), lambda *xs: rebind(node, xs, **changes))


def _alike(node: Node, orders: list[Order]) -> tuple[list[Order], Order]:
    """The order of the largest moved operand, for all that are not scalars."""
    shapes = map(shape_of, node.inputs)
    moved = [(math.prod(s), o) for s, o in zip(shapes, orders, strict=True) if is_moved(o, s)]
    _, lead = max(moved, key=lambda pair: pair[0])
    return [lead if order else () for order in orders], lead


def _keeps_axes(node: Node, orders: list[Order]) -> Move:
    operands, order = _alike(node, orders)
    return _move(node, operands, order, **reordered_params(node.eqn, order))


def _selecting_window(node: Node, orders: list[Order]) -> Move | None:
    # Among equal values, the gradient goes to the first in the window as it is stored.
    if is_moved(_alike(node, orders)[1], node.params["window_dimensions"]):
        return None
    return _keeps_axes(node, orders)


def _drops_axes(node: Node, orders: list[Order]) -> Move:
    changes = reordered_params(node.eqn, orders[0])
    if "out_sharding" in node.params:
        changes["out_sharding"] = None
    return _move(node, orders, _following(node, orders), **changes)


def _following(node: Node, orders: list[Order]) -> Order:
    """The order of a result whose axes are stored as those of the operands that they come from."""
    pairs = zip(axis_map(node.eqn) or (), orders, strict=True)
    results = (uses[axis].result for uses, order in pairs for axis in order)
    return tuple(axis for axis in results if axis is not None)


def _convolution(node: Node, orders: list[Order]) -> Move:
    specs = images, kernel, result = node.params["dimension_numbers"]
    if _maps_images(node):
        orders = [(images[0], *images[2:], images[1]), (*kernel[2:], kernel[1], kernel[0])]
        order = (result[0], *result[2:], result[1])
    else:
        order = original(len(result))  # The optimizer's state has the kernel's order.
    numbers = lax.ConvDimensionNumbers(*map(places, specs, [*orders, order]))
    return _move(node, orders, order, dimension_numbers=numbers, out_sharding=None)


def _dot(node: Node, orders: list[Order]) -> Move | None:
    """A dense layer or an interpolation. A product of two activations ends the region."""
    contracted, batch = node.params["dimension_numbers"]
    if batch[0] or all(map(is_moved, orders, map(shape_of, node.inputs))):
        return None
    order = _following(node, orders)
    numbers = (tuple(map(places, contracted, orders)), batch)
    return _move(node, orders, order, dimension_numbers=numbers, out_sharding=None)


def relabelled(node: Node, order: Order) -> Order:
    """The order in which the operand of a `transpose` already is its result."""
    return places(order, tuple(node.params["permutation"]))


def _transpose(node: Node, orders: list[Order]) -> Move:
    return Move(orders, [relabelled(node, orders[0])], lambda x: [x])


def _reshape(node: Node, orders: list[Order]) -> Move | None:
    old, new = shape_of(node.inputs[0]), shape_of(node.outputs[0])
    operand, result = through_reshape(old, new, orders[0])
    if node.params["dimensions"] is not None or not is_moved(operand, old):
        return None
    return _move(node, [operand], result, new_sizes=stored(new, result), sharding=None)


def _broadcast(node: Node, orders: list[Order]) -> Move:
    shape, targets = node.params["shape"], node.params["broadcast_dimensions"]
    axes = [targets[axis] for axis in orders[0]]
    for axis in range(len(shape)):
        if axis not in targets:  # It follows its neighbour, since `repeat` merges the two next.
            axes.insert(axes.index(axis - 1) + 1 if axis else 0, axis)
    order = tuple(axes)
    changes = {"shape": stored(shape, order), "sharding": None}
    dimensions = places(stored(targets, orders[0]), order)
    return _move(node, orders, order, broadcast_dimensions=dimensions, **changes)


def _dynamic_slice(node: Node, orders: list[Order]) -> Move:
    """Also `dynamic_update_slice`. The last operands are the start along each axis."""
    operands, order = _alike(node, orders)
    changes = reordered_params(node.eqn, order)

    def apply(*xs: Any) -> Sequence[Any]:
        return rebind(node, [*xs[: -len(order)], *stored(xs[-len(order) :], order)], **changes)

    return Move(operands, [order], apply)


def _gather(node: Node, orders: list[Order]) -> Move | None:
    """Indexing, as in resizing. The axes of the indices go where the first indexed axis was."""
    numbers, order = node.params["dimension_numbers"], orders[0]
    indexed = numbers.collapsed_slice_dims
    if numbers.operand_batching_dims or not is_moved(order, shape_of(node.inputs[0])):
        return None
    kept = stored(numbers.offset_dims, without(indexed, order))
    new = [a for a in range(len(shape_of(node.outputs[0]))) if a not in numbers.offset_dims]
    start = min(places(indexed, order), default=0)
    result = (*kept[:start], *new, *kept[start:])
    changed = numbers._replace(
        offset_dims=places(kept, result),
        collapsed_slice_dims=tuple(sorted(places(indexed, order))),
        start_index_map=places(numbers.start_index_map, order),
    )
    operands = [order, original(len(orders[1]))]
    sizes = stored(node.params["slice_sizes"], order)
    return _move(node, operands, result, dimension_numbers=changed, slice_sizes=sizes)


_RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _keeps_axes),
    **dict.fromkeys(SELECTING_WINDOWS, _selecting_window),
    CONVOLUTION: _convolution,
    "dot_general": _dot,
    "transpose": _transpose,
    "reshape": _reshape,
    "broadcast_in_dim": _broadcast,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_slice,
    "gather": _gather,
}


def rule_for(op: str) -> Rule | None:
    """Any other primitive moves if the table knows which of its parameters speak of axes."""
    traits = TABLE.get(op)
    if op in _RULES or not (traits and (traits.per_axis or traits.names_axes)):
        return _RULES.get(op)
    return _by_params


def _by_params(node: Node, orders: list[Order]) -> Move:
    keeps_rank = len(shape_of(node.outputs[0])) == len(orders[0])
    return (_keeps_axes if keeps_rank else _drops_axes)(node, orders)
