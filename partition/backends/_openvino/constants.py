"""Keeping constants out of OpenVINO's sight.

OpenVINO rewrites arithmetic wherever it sees a constant, and no setting stops it. It distributes
(x - a) * b, swaps in an activation for a formula that is merely close to it, and moves a constant
into a neighbouring kernel on the wrong axis or the wrong side. It cannot do so with an input. So
the constant operands of elementwise operations become inputs, which are set once.

The exception is the epilogue of a convolution or matmul: the bias, scale and bounds that follow it,
one for each channel. Its kernel applies those for free, but only if they are constants.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import weights
from .library import op, passes
from .rules.tensors import (
    CONVOLUTIONS,
    is_constant,
    is_hidden,
    is_inline,
    is_int8_weight,
    kernel_fence,
)

_LARGE_SHIFT = 1024
_SHIFTS = ("Add", "Subtract")
_EPILOGUE = (*_SHIFTS, "Multiply", "Maximum", "Minimum")
ACTIVATIONS = ("Clamp", "Gelu", "HSwish", "Relu", "Swish", "Tanh")
_COMPARISONS = ("Equal", "NotEqual", "Less", "LessEqual")
_SUMS = (*CONVOLUTIONS, "MatMul", "ReduceSum")
_EXPOSING = frozenset(
    {
        *("Result", "Floor", "Ceiling", "Round", "Sign", "Convert", *_COMPARISONS),
        *("Sqrt", "Log", "Power", "Divide", "Sin", "Cos", "Tan"),
    }
)
_ELEMENTWISE = frozenset(
    {
        *(*_EPILOGUE, "Divide", "Power", "Select", *_COMPARISONS),
        *("LogicalAnd", "LogicalOr", "LogicalXor", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
    }
)


def hide_constants(model: Any, *, keep_order: bool) -> list[NDArray[Any]]:
    """Give the model further inputs in place of constants, and return their values.

    OpenVINO folds an epilogue into the weights, which adds one rounding of the sums' size. With
    `keep_order` it may not where that could show.
    """
    passes.ConstantFolding().run_on_model(model)
    hidden_ports = []
    channel_axes: dict[int, int] = {}
    nodes = model.get_ordered_ops()
    exposed, depths = _exposed(nodes), _depths(nodes)
    for node in nodes:
        if (axis := _channel_axis(node, channel_axes)) is not None:
            channel_axes[node.get_instance_id()] = axis
            if node.get_instance_id() in exposed or _shows_rounding(node):
                exposed.update(port.get_node().get_instance_id() for port in _readers(node))
                if keep_order:
                    _keep_apart(node)
        elif node.get_type_name() in _ELEMENTWISE:
            for port in node.inputs():
                source = port.get_source_output().get_node()
                if is_constant(source) and not is_inline(source):
                    hidden_ports.append(port)
    return _feed_from_inputs(model, hidden_ports, depths)


def _feed_from_inputs(
    model: Any, ports: Sequence[Any], depths: dict[int, int]
) -> list[NDArray[Any]]:
    """Each input adds microseconds to a call, so equal scalars in different layers share one.

    Other uses get their own, or a long run of operations runs out of registers.
    """
    arrays: dict[object, NDArray[Any]] = {}
    inputs: dict[tuple[object, int], Any] = {}
    uses: Counter[tuple[object, int]] = Counter()
    for port in ports:
        source = port.get_source_output().get_node()
        value = source.data
        is_scalar = value.size == 1
        key = source.get_instance_id()
        if is_scalar:
            # With its neighbours, or one over a length would meet another scalar by chance.
            kinds = [x.get_node().get_type_name() for x in port.get_node().input_values()]
            key = value.shape, value.dtype, value.tobytes(), *kinds
        if key not in arrays:
            arrays[key] = weights.interned(value)
        run = key, depths[port.get_node().get_instance_id()] if is_scalar else 0
        uses[run] += 1
        if (slot := (key, uses[run])) not in inputs:
            inputs[slot] = op.parameter(value.shape, value.dtype)
        port.replace_source_output(inputs[slot].output(0))
    model.add_parameters(list(inputs.values()))
    return [arrays[key] for key, _ in inputs]


def _depths(nodes: Sequence[Any]) -> dict[int, int]:
    """For each node, the most convolutions and matmuls on a path to it."""
    counts: dict[int, int] = {}
    for node in nodes:
        before = (counts[x.get_node().get_instance_id()] for x in node.input_values())
        is_layer = node.get_type_name() in (*CONVOLUTIONS, "MatMul")
        counts[node.get_instance_id()] = max(before, default=0) + is_layer
    return counts


def _exposed(nodes: Sequence[Any]) -> set[int]:
    """The nodes that reach a result, a step or a pole with no sum in between."""
    found: set[int] = set()
    for node in reversed(nodes):
        kind = node.get_type_name()
        if kind in _EXPOSING or (node.get_instance_id() in found and kind not in _SUMS):
            found.update(x.get_node().get_instance_id() for x in node.input_values())
    return found


def _shows_rounding(node: Any) -> bool:
    """Whether it has whole weights, whose sums may be exact, or takes a large offset away."""
    kind = node.get_type_name()
    if kind not in (*_SUMS, *_SHIFTS) or not any(map(is_constant, node.input_values())):
        return False
    values = node.input_value(1 - _computed_port(node).get_index()).get_node().data.ravel()
    if kind in _SHIFTS:
        return bool(abs(values).max() > _LARGE_SHIFT)
    some = values[:: 1 + values.size // 4096]
    return bool((some == np.rint(some)).all())


def _readers(node: Any) -> list[Any]:
    """Those that may continue its epilogue."""
    ports = node.output(0).get_target_inputs()
    return [port for port in ports if port.get_node().get_type_name() in (*_EPILOGUE, *ACTIVATIONS)]


def _channel_axis(node: Any, channel_axes: dict[int, int]) -> int | None:
    """Where its channels are, if the node is a convolution, a dense layer or in their epilogue."""
    kind = node.get_type_name()
    if kind in CONVOLUTIONS:
        return 1
    if kind == "MatMul":
        is_dense = is_constant(node.input_value(1)) or is_int8_weight(node.input_value(1))
        return len(node.shape) - 1 if is_dense else None
    if kind not in (*_EPILOGUE, *ACTIVATIONS):
        return None
    port = _computed_port(node)
    x = port.get_source_output()
    axis = channel_axes.get(x.get_node().get_instance_id())
    if axis is None or len(x.get_target_inputs()) > 1 or x.shape != node.shape:
        return None
    if kind in ACTIVATIONS:
        return axis
    other = node.input_value(1 - port.get_index())
    if not is_constant(other) or is_hidden(other) or (kind == "Subtract" and port.get_index() == 1):
        return None
    value = other.get_node().data
    per_channel = value.ndim == len(node.shape) and value.size == value.shape[axis]
    return axis if np.isfinite(value).all() and (per_channel or value.size == 1) else None


def _computed_port(node: Any) -> Any:
    return node.input(int(is_constant(node.input_value(0))))


def _keep_apart(node: Any) -> None:
    """Keep a scale from moving before a shift or into the weights, and two shifts from merging."""
    kind = node.get_type_name()
    if kind not in (*_SHIFTS, "Multiply"):
        return
    port = _computed_port(node)
    x = port.get_source_output()
    before = x.get_node().get_type_name()
    if before in _SHIFTS or (kind == "Multiply" and before != "Multiply"):
        port.replace_source_output(kernel_fence(x).output(0))
