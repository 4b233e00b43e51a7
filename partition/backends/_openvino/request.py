"""One call at a time of a compiled model, on the caller's buffers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .blueprint import Blueprint
from .library import ov
from .outline import SizePattern

# Copying up to this many bytes takes less time than handing OpenVINO a buffer.
_COPIED_BYTES = 2**14


class Request:
    def __init__(self, model: Any, pattern: SizePattern) -> None:
        self._request, self._pattern = model.create_infer_request(), pattern
        self._blueprint: Blueprint | None = None
        self._copies: dict[int, NDArray[Any]] = {}
        """The buffers of its own for small inputs, by position."""
        self._outputs: list[NDArray[Any]] = []
        """Those for small results. OpenVINO does not keep them alive."""

    def run(
        self, blueprint: Blueprint, inputs: Sequence[NDArray[Any]], results: Sequence[NDArray[Any]]
    ) -> Sequence[NDArray[Any]]:
        """Fill in the results, and return the model's further outputs, until the next call."""
        request, is_new = self._request, blueprint is not self._blueprint
        if is_new:
            self._blueprint, self._copies, self._outputs = None, {}, []
            fixed = [*blueprint.hidden, *blueprint.outline.further_inputs(self._pattern)]
            for position, array in enumerate(fixed, len(blueprint.windows)):
                request.set_input_tensor(position, _shared(array))
        # Once simplified, a result may be an input or another result. They then share the buffer
        # that was set last, so inputs go last, and a result that landed elsewhere is copied.
        for position, array in enumerate(results):
            if array.nbytes > _COPIED_BYTES:
                request.set_output_tensor(position, _shared(array))
            elif is_new:
                self._outputs.append(np.empty_like(array))
                request.set_output_tensor(position, _shared(self._outputs[-1]))
        for position, (source, start, shape) in enumerate(blueprint.windows):
            window = inputs[source].reshape(-1)[start : start + math.prod(shape)].reshape(shape)
            if window.nbytes > _COPIED_BYTES:
                request.set_input_tensor(position, _shared(window))
            elif is_new:
                self._copies[position] = window.copy()
                request.set_input_tensor(position, _shared(self._copies[position]))
            else:
                self._copies[position][...] = window
        self._blueprint = blueprint
        written = request.infer(share_outputs=True).to_tuple()
        for array, actual in zip(results, written, strict=False):
            if not np.may_share_memory(array, actual):
                array[...] = actual
        return list(written[len(results) :])


def _shared(array: NDArray[Any]) -> Any:
    return ov.Tensor(array, shared_memory=True)
