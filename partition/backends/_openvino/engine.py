"""A compiled region, called from XLA on XLA's own buffers."""

import functools
import logging
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from numpy.typing import NDArray

from jaxgraph._analysis.folding import apart
from jaxgraph._core import Region

from .constants import hide_constants
from .denormals import with_denormals
from .hazards import fence_hazards
from .library import ov
from .program import Program
from .support import ENGINE_TYPES, MAX_RANK
from .translate import Translation

_log = logging.getLogger("jaxgraph")


@functools.cache
def _core() -> Any:
    return ov.Core()


def has_bfloat16() -> bool:
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class Engine:
    """A function that stands in for the region."""

    def __init__(self, region: Region, precision: str, program: Program | None = None) -> None:
        self._name = str(region)
        self._program = program = program or Program(region)
        translation = apart(lambda: Translation(program.graph, program.frozen, precision))
        self._inputs, self._outputs = translation.inputs, translation.outputs
        self._result_types, self._is_guarded = translation.result_types, translation.is_guarded
        self._has_warned = False
        # A request serves one call at a time, and XLA may make several at once.
        self._idle_requests: list[Any] = []
        if self._result_types:
            self._compile(translation.model(), precision)

    def _compile(self, model: Any, precision: str) -> None:
        settings = {
            # Left alone, OpenVINO picks bf16 on any CPU that has it.
            "INFERENCE_PRECISION_HINT": precision,
            "PERFORMANCE_HINT": "LATENCY",
            # It shares the cores with XLA, and runs on XLA's threads.
            "ENABLE_CPU_PINNING": False,
        }
        if any(len(x.shape) > MAX_RANK for node in model.get_ops() for x in node.outputs()):
            raise RuntimeError(f"it needs an array of more than {MAX_RANK} axes on the way")
        fence_hazards(model)
        self._hidden = hide_constants(model, keep_order=precision == "f32")
        self._compiled = _core().compile_model(model, "CPU", settings)
        self._idle_requests.append(self._new_request())

    def __call__(self, *inputs: jax.Array) -> list[jax.Array]:
        operands = self._operands([inputs[slot] for slot in self._program.slots])
        return self._as_outputs(jnp, self._call_engine(operands) if self._result_types else [])

    def outputs(self, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]] | None:
        """The engine's own answer for the inputs that are not frozen, or None if it has none."""
        operands = self._operands(inputs)
        results = [np.empty(result.shape, result.dtype) for result in self._result_types]
        trusted = not results or np.isfinite(self._infer(operands, results)).all()
        return self._as_outputs(np, results) if trusted else None

    def _operands(self, inputs: Sequence[Any]) -> list[Any]:
        given = dict(zip(self._program.inputs, inputs, strict=True))
        return [given[var].astype(ENGINE_TYPES[given[var].dtype]) for var in self._inputs]

    def _as_outputs(self, xp: ModuleType, results: Sequence[Any]) -> list[Any]:
        types: list[Any] = [value.aval for value in self._program.graph.outputs]
        return [
            xp.broadcast_to(results[x] if isinstance(x, int) else x, aval.shape).astype(aval.dtype)
            for x, aval in zip(self._outputs, types, strict=True)
        ]

    def _call_engine(self, operands: list[jax.Array]) -> Any:
        def callback(context: object, results: Sequence[Any], *buffers: Any) -> None:
            self._run([np.asarray(x) for x in buffers], [np.asarray(x) for x in results])

        return buffer_callback(callback, self._result_types)(*operands)

    def _run(self, inputs: list[NDArray[Any]], results: list[NDArray[Any]]) -> None:
        if not np.isfinite(self._infer(inputs, results)).all():
            apart(lambda: self._run_on_xla(inputs, results))

    @with_denormals()
    def _infer(self, inputs: list[NDArray[Any]], results: list[NDArray[Any]]) -> NDArray[Any]:
        """Fill in the results, and return the sums of what is watched."""
        try:
            request = self._idle_requests.pop()
        except IndexError:
            request = self._new_request()
        # Once simplified, a result may be an input or another result. They then share the buffer
        # that was set last, so inputs go last, and a result that landed elsewhere is copied.
        for position, array in enumerate(results):
            request.set_output_tensor(position, ov.Tensor(array, shared_memory=True))
        for position, array in enumerate(inputs):
            request.set_input_tensor(position, ov.Tensor(array, shared_memory=True))
        written = request.infer(share_outputs=True).to_tuple()
        for array, actual in zip(results, written, strict=False):
            if not np.may_share_memory(array, actual):
                array[...] = actual
        watched = written[-1].copy() if self._is_guarded else np.zeros(0)
        self._idle_requests.append(request)
        return watched

    def _new_request(self) -> Any:
        request = self._compiled.create_infer_request()
        for position, array in enumerate(self._hidden, len(self._inputs)):
            request.set_input_tensor(position, ov.Tensor(array, shared_memory=True))
        return request

    def _run_on_xla(self, inputs: list[NDArray[Any]], results: list[NDArray[Any]]) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "A NaN, an infinity or a very large integer reached an operation that OpenVINO "
                "gets wrong for such values, in %s. XLA recomputes each call in which that "
                "happens, so those calls are right but slow.",
                self._name,
            )
        outputs = self._program.recompute(self._inputs, inputs)
        for source, array in zip(self._outputs, outputs, strict=True):
            if isinstance(source, int):
                # A result leaves out the axes along which the output only repeats.
                kept = tuple(slice(size) for size in results[source].shape)
                results[source][...] = np.asarray(array)[kept]
