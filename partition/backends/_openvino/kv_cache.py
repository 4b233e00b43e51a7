"""Reading and updating a large array, such as a key-value cache, without copying it.

The engine cannot write to an input, so XLA makes the update, in place. If only matmuls read the
result, they take the old array and the update apart, and XLA writes after the region. Otherwise
it writes between two regions.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn
from numpy.typing import NDArray

from jaxgraph._analysis import index
from jaxgraph._core import Graph, Node
from jaxgraph._jax.types import Value, dtype_of, shape_of, size_of

IN_PLACE = "XLA updates this array in place, and the engine would copy it"
# Copying fewer numbers takes less time than leaving the engine.
_MIN_SIZE = 2**13
_MIN_RATIO = 4


def is_cache_sized(value: Value, above: int = 0) -> bool:
    """Whether it is large, and much larger than `above`."""
    size = size_of(value)
    return isinstance(size, int) and size >= max(_MIN_SIZE, _MIN_RATIO * above)


def is_small_write(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "dynamic_update_slice":
        return False
    cache, update = eqn.invars[:2]
    return isinstance(size := size_of(update), int) and is_cache_sized(cache, above=size)


def axis_read_apart(graph: Graph, write: Node) -> int | None:
    """The one axis along which it writes to an input, if matmuls can read it without the write."""
    facts, (cache, update, *_) = index(graph), write.inputs
    if not is_small_write(write.eqn) or cache not in graph.inputs or dtype_of(cache) != np.float32:
        return None
    axis, *more = (a for a, size in enumerate(shape_of(cache)) if shape_of(update)[a] != size)
    readers = facts.live_users(write.outputs[0])
    for reader in readers:
        if reader.op != "dot_general":
            return None
        side = reader.inputs.index(write.outputs[0])
        other = facts.producer(reader.inputs[1 - side])
        is_written = other is not None and other.op == "dynamic_update_slice"
        if is_written or axis in reader.params["dimension_numbers"][1][side]:
            return None
    return axis if readers and not more else None


def updates_in_place(graph: Graph) -> Iterator[Node]:
    """The writes to a large input or loop state that must lie between regions, in bodies too."""
    facts = index(graph)
    in_xla = set(graph.inputs) - facts.constants
    for node in graph.nodes:
        if is_small_write(node.eqn) and node.inputs[0] in in_xla:
            if axis_read_apart(graph, node) is None:
                in_xla.update(node.outputs)
                yield node
        elif node.bodies or node.op.startswith("scatter"):
            in_xla.update(node.outputs)
        for body in node.bodies:
            yield from updates_in_place(body)


def offset_of_view(node: Node, known: Sequence[NDArray[Any] | None]) -> int | None:
    """Where the result starts in the first operand, if it is one stretch of that one's memory."""
    if node.op == "squeeze" or (node.op == "reshape" and node.params.get("dimensions") is None):
        return 0
    whole, part = shape_of(node.inputs[0]), shape_of(node.outputs[0])
    if node.op == "slice" and max(node.params["strides"] or [1]) == 1:
        starts = node.params["start_indices"]
    elif node.op == "dynamic_slice" and all(start is not None for start in known[1:]):
        starts = np.clip(np.array(known[1:], np.int64), 0, np.subtract(whole, part))
    else:
        return None
    first = next((axis for axis, size in enumerate(part) if size > 1), len(part))
    if part[first + 1 :] != whole[first + 1 :]:
        return None
    return sum(int(start) * math.prod(whole[axis + 1 :]) for axis, start in enumerate(starts))
