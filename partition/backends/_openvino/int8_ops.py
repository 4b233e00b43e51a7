"""Spelling a layer so that OpenVINO runs it on its int8 kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import processor, weights
from .constants import ACTIVATIONS
from .layers import LEVELS, Int8Layer, Layer, spread
from .library import Tensor, op, ov
from .rules.tensors import (
    CONVOLUTIONS,
    as_transpose,
    hidden,
    inline,
    is_constant,
    is_int8_weight,
    kernel_fence,
    reshape,
    shape_of,
    transpose,
    untranspose,
)

_CHANNELS_LAST = [0, 2, 3, 1]


def int8_weights(layer: Layer, int8: Int8Layer) -> Tensor:
    shape = int8.weights.shape
    if layer.groups > 1:
        shape = (layer.groups, layer.features // layer.groups, *shape[1:])
    return _dequantised(int8.weights.reshape(shape), int8.scales, 1 + (layer.groups > 1))


def rounded_input(x: Tensor, layer: Layer, int8: Int8Layer) -> Tensor:
    """Rounded before any transpose, so that the kernel that makes `x` can do it."""
    assert int8.bounds is not None
    x, order = as_transpose(x) or (x, list(range(len(shape_of(x)))))
    axes, shape = [order[axis] for axis in layer.data_axes], shape_of(x)
    low, high, new_low, new_high = int8.bounds
    if not layer.groups:  # OpenVINO takes bounds for each channel only along a convolution's.
        x = op.multiply(x, hidden(spread((new_high - new_low) / (high - low), axes, shape)))
        low, high = new_low, new_high = new_low[:1], new_high[:1]
    bounds = [inline(spread(row, axes, shape)) for row in (low, high, new_low, new_high)]
    return transpose(op.fake_quantize(x, *bounds, LEVELS), order)


def fuse_epilogues(model: Any) -> None:
    """Leave one bias after each int8 layer, with any scale moved into that of the weights.

    `hide_constants` must have run, so that all constant arithmetic is an epilogue.
    """
    for node in model.get_ordered_ops():
        if node.get_type_name() in (*CONVOLUTIONS, "MatMul") and is_int8_weight(
            node.input_value(1)
        ):
            _fuse(node)
    model.validate_nodes_and_infer_types()  # A result keeps the shape of its former source.


def round_before_pooling(model: Any) -> None:
    """Rounding keeps the order of numbers, so the layer before a maximum can write int8 at once."""
    for pool in model.get_ordered_ops():
        rounding = pool.get_type_name() == "MaxPool" and _only_reader(pool)
        if rounding and rounding.get_type_name() == "FakeQuantize":
            _, *bounds = rounding.input_values()
            if all(bound.get_node().data.size == 1 for bound in bounds):
                earlier = op.fake_quantize(pool.input_value(0), *bounds, LEVELS)
                pool.set_argument(0, earlier.output(0))
                rounding.output(0).replace(pool.output(0))


def _fuse(node: Any) -> None:
    is_dense = node.get_type_name() == "MatMul"
    x, (widened, scales) = node.input_value(0), node.input_value(1).get_node().input_values()
    integers = widened.get_node().input_value(0).get_node().data
    feature_axes = 1 + (node.get_type_name() == "GroupConvolution")
    last, factors, shifts = _affine_after(node)
    scales = scales.get_node().data.ravel() * factors
    if not scales.all():  # OpenVINO divides the bias by them.
        integers = integers * spread(scales != 0, range(feature_axes), integers.shape)
        scales = np.where(scales == 0, 1, scales)
    activation = _only_reader(last)
    activation = activation if activation and activation.get_type_name() in ACTIVATIONS else None

    def finished(sums: Tensor, axis: int) -> Tensor:
        biased = op.add(sums, inline(spread(shifts, [axis], shape_of(sums))))
        if activation is None:
            return biased
        activation.set_argument(0, biased.output(0))
        activation.validate_and_infer_types()
        return activation

    readers = (activation or last).output(0).get_target_inputs()
    if is_dense and _is_rounded(x) and processor.may_lack_vnni():
        result = _as_convolution(x, _dequantised(integers[..., None, None], scales, 1), finished)
    else:
        node.set_argument(1, _dequantised(integers, scales, feature_axes).output(0))
        result = finished(node, len(node.shape) - 1 if is_dense else 1)
    if not shifts.any() and any(port.get_node().get_type_name() == "Reshape" for port in readers):
        # With no bias in between, OpenVINO moves the scales past a reshape but keeps their axes.
        result = kernel_fence(result)
    for port in readers:
        port.replace_source_output(result.output(0))


def _as_convolution(x: Tensor, kernel: Tensor, finished: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Without VNNI, OpenVINO's int8 matmul is no faster than float32, but its convolution is."""
    result = finished(op.convolution(_as_image(x), kernel, [1, 1], [0, 0], [0, 0], [1, 1]), 1)
    return reshape(transpose(result, _CHANNELS_LAST), [*shape_of(x)[:-1], shape_of(kernel)[0]])


def _as_image(x: Tensor) -> Tensor:
    """Its rows as the pixels of one line. If they just were, they are rounded as they lie."""
    *rows, depth = shape_of(x)
    if (rounding := x.get_node()).get_type_name() == "FakeQuantize":
        scaled, *bounds = rounding.input_values()
        source, factors = scaled.get_node().input_values()
        if (reshaped := source.get_node()).get_type_name() == "Reshape":
            image, order = as_transpose(reshaped.input_value(0)) or (None, None)
            if order == _CHANNELS_LAST and shape_of(image)[:3] == (1, depth, 1):
                scaled = op.multiply(
                    image, reshape(factors, [1, math.prod(shape_of(factors)), 1, 1])
                )
                limits = [inline(bound.get_node().data.reshape(())) for bound in bounds]
                return op.fake_quantize(scaled, *limits, LEVELS)
    return untranspose(reshape(x, [1, 1, math.prod(rows), depth]), _CHANNELS_LAST)


def _affine_after(node: Any) -> tuple[Any, NDArray[Any], NDArray[Any]]:
    """The last of the constant shifts and scales that follow, and the two that they come to."""
    features = node.shape[len(node.shape) - 1 if node.get_type_name() == "MatMul" else 1]
    factors, shifts = np.ones(features, np.float32), np.zeros(features, np.float32)
    while (reader := _only_reader(node)) and reader.get_type_name() in (
        "Add",
        "Subtract",
        "Multiply",
    ):
        known = [x.get_node().data.ravel() for x in reader.input_values() if is_constant(x)]
        if not known:
            break
        if reader.get_type_name() == "Multiply":
            factors, shifts = factors * known[0], shifts * known[0]
        else:
            shifts = shifts + (known[0] if reader.get_type_name() == "Add" else -known[0])
        node = reader
    return node, factors, shifts


def _only_reader(node: Any) -> Any:
    ports = node.output(0).get_target_inputs()
    return next(iter(ports)).get_node() if len(ports) == 1 else None


def _is_rounded(x: Tensor) -> bool:
    while (node := x.get_node()).get_type_name() in ("Reshape", "Transpose"):
        x = node.input_value(0)
    return bool(node.get_type_name() == "FakeQuantize")


def _dequantised(integers: NDArray[Any], scales: NDArray[Any], feature_axes: int) -> Tensor:
    shared = ov.op.Constant(weights.interned(integers), shared_memory=True)
    widened = op.convert(shared, np.float32)
    widened.get_rt_info()["DisableConstantFolding_0"] = ""
    return op.multiply(widened, inline(spread(scales, range(feature_axes), integers.shape)))
