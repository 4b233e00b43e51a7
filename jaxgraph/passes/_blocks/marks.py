"""Which values around one node are wide, and along which two dimensions. These are guesses."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeAlias

from jax.extend.core import Var

from jaxgraph._analysis import Index
from jaxgraph._core import Node
from jaxgraph._jax.types import Value, is_float, shape_of, size_of, variables
from jaxgraph._primitives import ELEMENTWISE, AxisUse, Fate, axis_map, reshape_groups

from .flatten import is_light

# The two dimensions that make a value wide.
Marks: TypeAlias = tuple[int, int]

# How many nodes are searched for a matmul.
_NEAR = 32


def is_outer_kind(node: Node) -> bool:
    """Whether its primitive can make a large array from small ones."""
    is_binary = len(node.eqn.invars) == 2 and (node.op == "dot_general" or node.op in ELEMENTWISE)
    return is_binary or node.op == "scatter-add"


def outer_marks(facts: Index, node: Node) -> Marks | None:
    """The longest axis that each of two operands alone gives to the result, if both give one."""
    if not (is_outer_kind(node) and has_fixed_shapes(node)):
        return None
    # One-hot rows, or the gradient of a few picked numbers.
    is_sparse = node.op == "scatter-add" or not is_float(node.outputs[0])
    if is_sparse and not _feeds_matmul(facts, node):
        return None
    shape, own = shape_of(node.outputs[0]), own_dims(facts, node)
    if not all(own):
        return None
    rows, columns = (max(dims, key=lambda dim: (shape[dim], dim)) for dims in own)
    return rows, columns


def own_dims(facts: Index, node: Node) -> tuple[set[int], set[int]]:
    """For each side of an outer product, the result's axes that only it has."""
    if node.op == "scatter-add":
        dims = set(varying_dims(facts, node.outputs[0]))
        picked = dims.intersection(node.params["dimension_numbers"].inserted_window_dims[-1:])
        return dims - picked, picked
    left, right = (set(varying_dims(facts, value)) for value in node.inputs)
    if node.op == "dot_general":
        shape = shape_of(node.outputs[0])
        left, right = (
            {use.result for use in uses if use.result is not None and shape[use.result] > 1}
            for uses in axis_map(node.eqn) or ()
        )
    return left - right, right - left


def varying_dims(facts: Index, value: Value) -> list[int]:
    """Those along which it is no mere broadcast."""
    node = facts.producer(value)
    if node and node.op == "broadcast_in_dim":
        placed = node.params["broadcast_dimensions"]
        return [int(placed[dim]) for dim in varying_dims(facts, node.inputs[0])]
    return [dim for dim, size in enumerate(shape_of(value)) if size != 1]


def has_fixed_shapes(node: Node) -> bool:
    values = (*node.eqn.invars, *node.eqn.outvars)
    return all(type(size) is int and size for value in values for size in shape_of(value))


def _feeds_matmul(facts: Index, node: Node) -> bool:
    """Whether its result gets to a matmul in a few steps, and is as large there."""
    size = size_of(node.outputs[0])

    def is_as_large(user: Node) -> bool:
        return (
            is_light(user) and has_fixed_shapes(user) and _is_most(size_of(user.outputs[0]), size)
        )

    near = islice(facts.descendants([node], is_as_large), 2 * _NEAR)
    return any(user.op == "dot_general" for user in near)


def _is_most(part: int, whole: int) -> bool:
    return 4 * part > whole


def _shaped_like(
    values: Iterable[Value], shape: Sequence[int], marks: Marks
) -> list[tuple[Var, Marks]]:
    """Those that have axes of the marked lengths, in the same places if they can be."""
    found = []
    for value in variables(values):
        own = shape_of(value)
        if len(own) == len(shape) and all(own[dim] == shape[dim] for dim in marks):
            found.append((value, marks))
        elif sorted(own) == sorted(shape):  # A call under vmap may move its batch.
            rows, columns = ([d for d, n in enumerate(own) if n == shape[m]] for m in marks)
            found.append((value, (rows[-1], columns[-1 - (rows == columns and len(rows) > 1)])))
    return found


def wide_results(
    facts: Index, node: Node, slot: int, marks: Marks, from_matmul: bool
) -> list[tuple[Var, Marks]]:
    """The results that are wide, given that this operand is."""
    outputs, old = node.eqn.outvars, shape_of(node.eqn.invars[slot])
    if node.op in ELEMENTWISE:
        return [(outputs[0], marks)]
    if node.op == "reshape":
        return [(outputs[0], _regrouped(old, shape_of(outputs[0]), marks))]
    if (uses := axis_map(node.eqn)) is None:
        return _shaped_like(outputs, old, marks)
    rows, columns = (uses[slot][dim].result for dim in marks)
    is_reduction = any(use.fate is Fate.REDUCED for use in uses[slot])
    if rows is None or columns is None:
        return []
    if node.op == "dot_general" and size_of(outputs[0]) > 2 * math.prod(old):
        return []  # It starts a chain of its own.
    if is_reduction and from_matmul:
        # A sum over the batch is the gradient of a bias, unless it only undoes a broadcast.
        is_as_large = size_of(outputs[0]) == math.prod(old)
        if not (is_as_large and _feeds_matmul(facts, node)):
            return []
    kept = [(value, shape_of(value)) for value in outputs]
    return [
        (value, (rows, columns))
        for value, new in kept
        if _is_most(new[rows], old[marks[0]]) and _is_most(new[columns], old[marks[1]])
    ]


def wide_operands(node: Node, slot: int, marks: Marks) -> list[tuple[Var, Marks]]:
    """The operands that are wide, given that this result is."""
    shape = shape_of(node.eqn.outvars[slot])
    if node.op == "reshape":
        old = shape_of(node.eqn.invars[0])
        return _only_variables([(node.eqn.invars[0], _regrouped(shape, old, marks))])
    if node.op in ELEMENTWISE or (uses := axis_map(node.eqn)) is None:
        return _shaped_like(node.eqn.invars, shape, marks)
    wanted = [(AxisUse(Fate.KEPT, dim), shape[dim]) for dim in marks]
    return _only_variables(_having(node, uses, wanted))


def wide_beside(node: Node, slot: int, marks: Marks) -> list[tuple[Var, Marks]]:
    """The operands that are wide, given that this one is."""
    shape = shape_of(node.eqn.invars[slot])
    if len(node.eqn.invars) == 1:
        return []
    if node.op in ELEMENTWISE or (uses := axis_map(node.eqn)) is None:
        return _shaped_like(node.eqn.invars, shape, marks)
    return _only_variables(_having(node, uses, [(uses[slot][d], shape[d]) for d in marks]))


def _having(
    node: Node, uses: Sequence[Sequence[AxisUse]], wanted: Sequence[tuple[AxisUse, int]]
) -> Iterator[tuple[Value, Marks]]:
    """The operands with two axes that go where the `wanted` ones go, and are about as long."""
    for value, axes in zip(node.eqn.invars, uses, strict=True):
        dims = [
            dim
            for target, length in wanted
            for dim, (use, size) in enumerate(zip(axes, shape_of(value), strict=True))
            if use[1:] == target[1:] != (None, None) and size > 1 and _is_most(size, length)
        ]
        if len(dims) == 2:
            yield value, (dims[0], dims[1])


def _only_variables(found: Iterable[tuple[Any, Marks]]) -> list[tuple[Var, Marks]]:
    return [(value, marks) for value, marks in found if isinstance(value, Var)]


def _regrouped(old: Sequence[int], new: Sequence[int], marks: Marks) -> Marks:
    """An axis that is split goes on as its longest part."""
    parts = {dim: made for taken, made in reshape_groups(old, new) for dim in taken}
    rows, columns = (sorted(parts[dim], key=lambda d: (-new[d], -d)) for dim in marks)
    return rows[0], columns[rows == columns and len(columns) > 1]
