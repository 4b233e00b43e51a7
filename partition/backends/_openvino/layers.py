"""Dense and convolution layers, and what each becomes in int8.

A layer is known by its weights, so one calibration serves every shape and every region.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxgraph._analysis.precision import is_exempt
from jaxgraph._core import Node
from jaxgraph._jax.types import shape_of
from jaxgraph._primitives import CONTRACTIONS

from . import weights

LEVELS = 256


class Layer(NamedTuple):
    """A matmul or convolution of a computed array with a frozen one."""

    key: str
    weights: NDArray[Any]
    """A view with the axes of the results first, and then those that are summed."""
    order: tuple[int, ...]
    """The transpose that gives this view."""
    features: int
    groups: int
    """Zero for a dense layer."""
    data_position: int
    data_axes: tuple[int, ...]
    """The channels of the computed operand."""
    result_axes: tuple[int, ...]

    @classmethod
    def of(cls, node: Node, arrays: Sequence[NDArray[Any] | None]) -> "Layer | None":
        """`arrays` has each operand that is known."""
        if node.op not in CONTRACTIONS or is_exempt(node):
            return None
        data_position = int(arrays[0] is not None)
        array, shape = arrays[1 - data_position], shape_of(node.inputs[1 - data_position])
        if array is None or array.shape != shape or not weights.is_finite(array):
            return None
        numbers, rank = node.params["dimension_numbers"], len(shape_of(node.outputs[0]))
        if node.op == "dot_general":
            summed, (batch, _) = numbers
            free = [axis for axis in range(array.ndim) if axis not in summed[1 - data_position]]
            order, groups, data_axes = (*free, *summed[1 - data_position]), 0, summed[data_position]
            features = math.prod(shape[axis] for axis in free)
            result_axes = tuple(
                range(len(free)) if data_position else range(rank - len(free), rank)
            )
            if batch or not 1 < features < array.size:
                return None
        else:
            order, groups = tuple(numbers.rhs_spec), node.params["feature_group_count"]
            data_axes, result_axes = numbers.lhs_spec[1:2], numbers.out_spec[1:2]
            features = shape[order[0]]
            # OpenVINO's int8 is wrong where each input channel gives several features of its own.
            multiplies_channels = 1 < groups < features and shape[order[1]] == 1
            if data_position or max(node.params["lhs_dilation"]) > 1 or multiplies_channels:
                return None
        view = array.transpose(order)
        stored, back = weights.as_stored(view)
        form = (weights.digest(stored), array.dtype.name, view.shape, back, features, groups)
        key = hashlib.sha256(repr(form).encode()).hexdigest()
        return cls(key, view, order, features, groups, data_position, tuple(data_axes), result_axes)


class Int8Layer(NamedTuple):
    weights: NDArray[np.int8]
    """(features, depth), or (features, channels, *window) for a convolution."""
    scales: NDArray[np.float32]
    """Of the weights, one for each feature."""
    shifts: NDArray[np.float32]
    """What rounding the weights takes from each feature on average, to be added back."""
    bounds: NDArray[np.float32] | None
    """(4, channels or 1). The input goes from between the first two to one of `LEVELS` steps
    between the last two. None if only the weights are rounded."""


class Int8Layers(NamedTuple):
    key: str
    """Equal only for equal layers."""
    by_key: Mapping[str, Int8Layer]

    @classmethod
    def of(cls, layers: Mapping[str, Int8Layer]) -> "Int8Layers":
        arrays = [x for key in sorted(layers) for x in layers[key] if x is not None]
        text = repr((sorted(layers), weights.digests(arrays)))
        return cls(hashlib.sha256(text.encode()).hexdigest(), layers)


class Rounding(NamedTuple):
    """How a node differs in int8."""

    layer: Layer
    int8: Int8Layer
    position: int
    """The operand that is rounded as the layer's input is."""
    is_layer: bool
    """False for a sum that only shares that input."""


def rounded(x: Any, axes: Sequence[int], bounds: Any, xp: Any = jnp) -> Any:
    """`x` as a layer with these `Int8Layer.bounds` reads it. `axes` are its channels."""
    low, high, new_low, new_high = (spread(row, axes, x.shape) for row in bounds)
    steps = xp.round((xp.clip(x, low, high) - low) * ((LEVELS - 1) / (high - low)))
    return steps * ((new_high - new_low) / (LEVELS - 1)) + new_low


def rounding_errors(x: NDArray[Any], axes: Sequence[int], bounds: NDArray[Any]) -> list[float]:
    """What `rounded` loses by clipping, and with its steps too, relative to the size of `x`."""
    low, high, new_low, new_high = bounds
    with np.errstate(all="ignore"):
        exact = x * spread((new_high - new_low) / (high - low), axes, x.shape)
        clipped = np.clip(exact, spread(new_low, axes, x.shape), spread(new_high, axes, x.shape))
        parts = exact, clipped - exact, rounded(x, axes, bounds, np) - exact
        size, *lost = (np.square(part).sum(dtype=np.float64) for part in parts)
        return [math.sqrt(squares / size) if size else 0.0 for squares in lost]


def spread(vector: Any, axes: Sequence[int], shape: Sequence[int]) -> Any:
    """One number for each channel, or for all, shaped to broadcast along these axes of a shape."""
    if vector.size == 1:
        return vector.reshape([1] * len(shape))
    channels = vector.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes))
    return channels.reshape([size if axis in axes else 1 for axis, size in enumerate(shape)])
