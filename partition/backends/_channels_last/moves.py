"""How each primitive runs on arrays whose axes are stored in another order."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax import lax

from jaxgraph._core import Node

from .._nodes import CONVOLUTION, ELEMENTWISE, rebind, shape_of
from .orders import Order, is_moved, original, places, stored, through_reshape, without


class Move(NamedTuple):
    operands: Sequence[Order]
    results: Sequence[Order]
    apply: Callable[..., Sequence[Any]]


# From a node and the orders that its operands come in. None asks for the original orders.
Rule: TypeAlias = Callable[[Node, list[Order]], Move | None]

_WINDOWS = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
# The parameters with an entry for each axis, and those that name axes.
_PER_AXIS = {
    "pad": ("padding_config",),
    "slice": ("start_indices", "limit_indices", "strides"),
    "tile": ("reps",),
    "reduce_window_sum": _WINDOWS,
}
_NAMES_AXES = {"concatenate": "dimension", "rev": "dimensions", "split": "axis"}
_NAMES_AXES |= dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis")
_DROPS_AXES = {f"reduce_{op}": "axes" for op in ("sum", "prod", "max", "min", "and", "or", "xor")}
_DROPS_AXES |= {"argmax": "axes", "argmin": "axes", "squeeze": "dimensions"}
_SELECTING_WINDOWS = (
    "reduce_window_max",
    "reduce_window_min",
    "select_and_scatter_add",
    "select_and_gather_add",
)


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
    names = _WINDOWS if node.op in _SELECTING_WINDOWS else _PER_AXIS.get(node.op, ())
    changes: dict[str, Any] = {
        name: stored(node.params[name], order) for name in names if node.params.get(name)
    }
    if name := _NAMES_AXES.get(node.op):
        axes = node.params[name]
        changes[name] = places(axes, order) if isinstance(axes, Sequence) else order.index(axes)
    return _move(node, operands, order, **changes)


def _selecting_window(node: Node, orders: list[Order]) -> Move | None:
    # Among equal values, the gradient goes to the first in the window as it is stored.
    if is_moved(_alike(node, orders)[1], node.params["window_dimensions"]):
        return None
    return _keeps_axes(node, orders)


def _drops_axes(node: Node, orders: list[Order]) -> Move:
    name = _DROPS_AXES[node.op]
    axes = node.params[name]
    changes: dict[str, Any] = {name: tuple(sorted(places(axes, orders[0])))}
    if "out_sharding" in node.params:
        changes["out_sharding"] = None
    return _move(node, orders, without(axes, orders[0]), **changes)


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
    left, right = map(without, contracted, orders)
    order = (*left, *(len(left) + axis for axis in right))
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
    changes = {k: stored(v, order) for k, v in node.params.items() if k == "slice_sizes"}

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


RULES: dict[str, Rule] = {
    **dict.fromkeys([*ELEMENTWISE, *_PER_AXIS, *_NAMES_AXES], _keeps_axes),
    **dict.fromkeys(_SELECTING_WINDOWS, _selecting_window),
    **dict.fromkeys(_DROPS_AXES, _drops_axes),
    CONVOLUTION: _convolution,
    "dot_general": _dot,
    "transpose": _transpose,
    "reshape": _reshape,
    "broadcast_in_dim": _broadcast,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_slice,
    "gather": _gather,
}
