"""From what each layer was given during calibration to its int8 form, through NNCF.

NNCF gets the layers side by side, each with an input of its own, and not the region's model. So its
result is free of any shape, and no mask, index or watch is ever rounded.
"""

import contextlib
import logging
import math
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import processor, weights
from .layers import Int8Layer, Layer, rounded
from .library import import_nncf, op, ov

_MAX_ROWS = 256
_ROWS_PER_CALL = 32
# NNCF holds several copies of the weights that it works on.
_BATCH_BYTES = 2**27
# A dense layer whose results move by more than this share keeps its inputs in float32. Later
# layers and shortcuts dilute an error, so the last one is allowed less.
_MAX_ERROR, _MAX_LAST_ERROR = 0.25, 0.05
# How much of the unevenness of a dense layer's inputs is moved into its weights.
_SMOOTHING = 0.6
# The extremes of fewer rows than this fall well short of those that later calls bring.
_ENOUGH_ROWS = 256
_nncf_lock = threading.Lock()


class Statistics:
    """What one layer has been given, for each of its input channels."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.low: Any = np.inf
        self.high: Any = -np.inf
        self.total: Any = 0.0
        self.count = 0
        self.max_error = _MAX_ERROR
        self.rows: list[NDArray[Any]] = []
        """A random few of the inputs of a dense layer."""
        self._rng, self._offered = np.random.default_rng(0), 0

    def add(self, rows: NDArray[Any]) -> None:
        self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))
        self.total, self.count = self.total + rows.sum(0, np.float64), self.count + len(rows)
        for row in () if self.layer.groups else self._rng.permutation(len(rows))[:_ROWS_PER_CALL]:
            self._offered += 1
            if len(self.rows) < _MAX_ROWS:
                self.rows.append(rows[row].copy())
            elif (place := self._rng.integers(self._offered)) < _MAX_ROWS:
                self.rows[place] = rows[row].copy()

    @property
    def mean(self) -> NDArray[np.float32]:
        return np.asarray(self.total / self.count, np.float32)

    def extremes(self) -> NDArray[np.float32]:
        """A channel that has stayed small may only have been lucky, so it gets the usual range.

        That is the median of the channels' extremes. With few rows, it is the quantile that
        would be the median if there were enough.
        """
        if self.layer.groups > 1:
            return np.stack([self.low, self.high])
        share = 0.5 ** min(1, self.count / _ENOUGH_ROWS)
        low, high = np.quantile(self.low, 1 - share), np.quantile(self.high, share)
        return np.stack([np.minimum(self.low, low), np.maximum(self.high, high)], dtype=np.float32)

    def is_usable(self) -> bool:
        """False if the inputs were all zero, or not all finite."""
        return bool(np.isfinite(self.total).all() and (self.low.any() or self.high.any()))


class Observer:
    """Call it with a layer, whether no other follows it in its region, and one input of it."""

    def __init__(self) -> None:
        self.statistics: dict[str, Statistics] = {}
        self._lock = threading.Lock()

    def __call__(self, layer: Layer, is_last: bool, x: NDArray[Any]) -> None:
        channels = np.moveaxis(x, layer.data_axes, range(-len(layer.data_axes), 0))
        rows = channels.reshape(-1, math.prod(channels.shape[-len(layer.data_axes) :]))
        with self._lock, np.errstate(all="ignore"):
            if (seen := self.statistics.get(layer.key)) is None:
                seen = self.statistics[layer.key] = Statistics(layer)
            seen.max_error = _MAX_LAST_ERROR if is_last else seen.max_error
            seen.add(rows)


def quantise(statistics: Sequence[Statistics]) -> dict[str, Int8Layer]:
    layers: dict[str, Int8Layer] = {}
    usable = sorted(filter(Statistics.is_usable, statistics), key=lambda seen: seen.layer.key)
    # NNCF draws its progress on standard output, which may be the program's own.
    # Two redirections that overlapped would never give it back.
    with _nncf_lock, contextlib.redirect_stdout(sys.stderr):
        for batch in _batches(usable):
            forms = dict(zip(batch, _with_rounded_inputs(batch), strict=True))
            coarse = [seen for seen in batch if _error(seen, forms[seen]) > seen.max_error]
            forms |= zip(coarse, _with_float_inputs(coarse) if coarse else [], strict=True)
            layers |= {seen.layer.key: int8 for seen, int8 in forms.items()}
    return layers


def _batches(statistics: Sequence[Statistics]) -> Iterator[list[Statistics]]:
    batch: list[Statistics] = []
    for seen in statistics:
        batch.append(seen)
        if 4 * sum(x.layer.weights.size for x in batch) >= _BATCH_BYTES or seen is statistics[-1]:
            yield batch
            batch = []


def _with_rounded_inputs(batch: Sequence[Statistics]) -> list[Int8Layer]:
    nncf = import_nncf()
    model = _side_by_side(batch)
    extremes = [
        np.broadcast_to(seen.extremes().reshape(2, -1, *[1] * (len(x.shape) - 2)), x.shape).copy()
        for seen, x in zip(batch, model.inputs, strict=True)
    ]
    # Without VNNI, two products are summed in 16 bits, which holds only weights of 7 bits.
    overflows = processor.may_lack_vnni()
    settings = nncf.AdvancedQuantizationParameters(
        overflow_fix=nncf.OverflowFix.ENABLE if overflows else nncf.OverflowFix.DISABLE,
        disable_bias_correction=True,
        batchwise_statistics=False,
        smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=_SMOOTHING),
    )
    quantised = nncf.quantize(
        model,
        nncf.Dataset([extremes]),
        subset_size=1,
        model_type=nncf.ModelType.TRANSFORMER,
        advanced_parameters=settings,
    )
    return _read_back(batch, quantised)


def _with_float_inputs(batch: Sequence[Statistics]) -> list[Int8Layer]:
    nncf = import_nncf()
    level = nncf.nncf_logger.level
    nncf.set_log_level(max(level, logging.WARNING))
    try:
        mode = nncf.CompressWeightsMode.INT8_SYM
        return _read_back(batch, nncf.compress_weights(_side_by_side(batch), mode=mode))
    finally:
        nncf.set_log_level(level)


def _side_by_side(batch: Sequence[Statistics]) -> Any:
    inputs, results = [], []
    for layer in (seen.layer for seen in batch):
        kernel = np.array(_kernel(layer), np.float32, order="C")
        features, channels, *window = kernel.shape
        x = op.parameter([2, channels * max(layer.groups, 1), *window], np.float32)
        ones, none = [1] * len(window), [0] * len(window)
        if layer.groups > 1:
            kernel = kernel.reshape(layer.groups, features // layer.groups, channels, *window)
        shared = ov.op.Constant(kernel, shared_memory=True)
        convolve = op.group_convolution if layer.groups > 1 else op.convolution
        is_dense = not layer.groups
        results.append(
            op.matmul(x, shared, False, True)
            if is_dense
            else convolve(x, shared, ones, none, none, ones)
        )
        inputs.append(x)
    return ov.Model(results, inputs)


def _read_back(batch: Sequence[Statistics], model: Any) -> list[Int8Layer]:
    layers = []
    for seen, result in zip(batch, model.get_results(), strict=True):
        x, kernel = (y.get_node() for y in result.input_value(0).get_node().input_values())
        integers, scales = _constants_behind(kernel)
        bounds, smoothing, usual = None, np.float32(1), seen.mean
        if x.get_type_name() == "FakeQuantize":
            source, *limits = (y.get_node() for y in x.input_values())
            low, high, new_low, new_high = (limit.data.ravel() for limit in limits)
            if source.get_type_name() == "Multiply":
                smoothing = source.input_value(1).get_node().data.ravel()
            bounds = np.stack(
                np.broadcast_arrays(low / smoothing, high / smoothing, new_low, new_high)
            )
            bounds = bounds[:, :1].copy() if (bounds == bounds[:, :1]).all() else bounds
        elif seen.rows:  # Outliers are why its inputs are not rounded, and they own the mean.
            usual = np.median(seen.rows, 0)
        integers = weights.interned(integers.reshape(_kernel_shape(seen.layer)))
        scales = scales.ravel().astype(np.float32)
        exact = _applied(seen.layer, _kernel(seen.layer), usual)
        shifts = exact - scales * _applied(seen.layer, integers, usual * smoothing)
        layers.append(Int8Layer(integers, scales, shifts, bounds))
    return layers


def _constants_behind(node: Any) -> list[NDArray[Any]]:
    if node.get_type_name() == "Constant":
        return [node.data]
    return [array for x in node.input_values() for array in _constants_behind(x.get_node())]


def _applied(layer: Layer, kernel: NDArray[Any], x: NDArray[Any]) -> NDArray[np.float32]:
    """Each feature, for an input that is `x` in every place."""
    groups = max(layer.groups, 1)
    by_channel = kernel.sum(tuple(range(2, kernel.ndim)), np.float32)
    grouped = by_channel.reshape(groups, -1, kernel.shape[1])
    return np.asarray(np.einsum("gfc,gc->gf", grouped, x.reshape(groups, -1)).ravel())


def _error(seen: Statistics, int8: Int8Layer) -> float:
    """The mean relative error of a dense layer's results."""
    if not seen.rows or int8.bounds is None:
        return 0.0
    rows, some = np.stack(seen.rows), slice(None, None, 1 + seen.layer.features // 1024)
    exact = rows @ _kernel(seen.layer)[some].astype(np.float32).T
    sums = rounded(rows, [1], int8.bounds, np) @ int8.weights[some].astype(np.float32).T
    gaps = np.linalg.norm(sums * int8.scales[some] + int8.shifts[some] - exact, axis=1)
    # What all of a row's results share, as logits do, says nothing.
    sizes = np.linalg.norm(exact - exact.mean(1, keepdims=True), axis=1)
    return float(np.mean(gaps[sizes > 0] / sizes[sizes > 0])) if sizes.any() else 0.0


def _kernel(layer: Layer) -> NDArray[Any]:
    return layer.weights.reshape(_kernel_shape(layer))


def _kernel_shape(layer: Layer) -> tuple[int, ...]:
    dense = (layer.features, layer.weights.size // layer.features)
    return layer.weights.shape if layer.groups else dense
