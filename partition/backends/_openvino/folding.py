"""Computing a node whose operands are all constants."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxgraph._core import Node

from .._nodes import shape_of
from . import xla
from .rules import IDENTITIES, RULES

# XLA would compile each of these for each shape, which takes longer than all else in a large model.
_FLOAT32_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: (1 / np.sqrt(x.astype(np.float64))).astype(np.float32),
}


def fold(node: Node, arrays: Sequence[NDArray[Any]]) -> Sequence[Any]:
    """An array has size one along an axis where it only repeats, and a result may too."""
    params, result = node.params, shape_of(node.outputs[0])
    if node.op == "broadcast_in_dim":
        sizes = dict(zip(params["broadcast_dimensions"], arrays[0].shape, strict=True))
        return [arrays[0].reshape([sizes.get(axis, 1) for axis in range(len(result))])]
    types: list[Any] = [value.aval for value in (*node.inputs, *node.outputs)]
    if node.op in _FLOAT32_ARITHMETIC and all(aval.dtype == np.float32 for aval in types):
        with np.errstate(all="ignore"):
            return [_FLOAT32_ARITHMETIC[node.op](*arrays)]
    if RULES[node.op].elementwise and node.op not in IDENTITIES:
        if node.op == "convert_element_type" and arrays[0].dtype == params["new_dtype"]:
            return arrays
        return xla.apply(node, np.broadcast_arrays(*arrays))
    whole = [np.broadcast_to(x, shape_of(v)) for x, v in zip(arrays, node.inputs, strict=True)]
    if node.op == "transpose":
        return [whole[0].transpose(params["permutation"])]
    if node.op == "squeeze" or (node.op == "reshape" and params.get("dimensions") is None):
        return [whole[0].reshape(result)]
    if node.op == "slice":
        steps = params["strides"] or [1] * len(result)
        return [whole[0][*map(slice, params["start_indices"], params["limit_indices"], steps)]]
    return xla.apply(node, whole)
