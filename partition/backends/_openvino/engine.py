"""A compiled region, called from XLA on XLA's own buffers."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from numpy.typing import NDArray

from jaxgraph._core import Graph, Region

from . import xla
from .library import ov
from .support import ENGINE_TYPES, without_wrappers
from .translate import Translation

_log = logging.getLogger("jaxgraph")


@functools.cache
def _core() -> Any:
    return ov.Core()


def has_bfloat16() -> bool:
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class Engine:
    """A function that stands in for the region."""

    def __init__(self, region: Region, precision: str) -> None:
        self._name = str(region)
        self._graph = graph = without_wrappers(Graph.from_jaxpr(region.jaxpr))
        frozen = dict(zip(graph.jaxpr.jaxpr.constvars, graph.jaxpr.consts, strict=True))
        for slot, value in zip(graph.inputs, region.inputs, strict=True):
            if value in region.constants:
                frozen[slot] = region.constants[value]
        self._frozen = {var: np.asarray(array) for var, array in frozen.items()}
        translation = xla.apart(lambda: Translation(graph, self._frozen, precision))
        self._inputs, self._outputs = translation.inputs, translation.outputs
        self._result_types, self._is_guarded = translation.result_types, translation.is_guarded
        # A request serves one call at a time, and XLA may make several at once.
        self._idle_requests: list[Any] = []
        if self._result_types:
            settings = {
                # Left alone, OpenVINO picks bf16 on any CPU that has it.
                "INFERENCE_PRECISION_HINT": precision,
                "PERFORMANCE_HINT": "LATENCY",
                # It shares the cores with XLA, and runs on XLA's threads.
                "ENABLE_CPU_PINNING": False,
            }
            self._compiled = _core().compile_model(translation.model(), "CPU", settings)
            self._idle_requests.append(self._compiled.create_infer_request())

    def __call__(self, *inputs: jax.Array) -> list[jax.Array]:
        given = dict(zip(self._graph.inputs, inputs, strict=True))
        operands = [given[var].astype(ENGINE_TYPES[given[var].dtype]) for var in self._inputs]
        results = self._call_engine(operands) if self._result_types else []
        types: list[Any] = [value.aval for value in self._graph.outputs]
        return [
            jnp.broadcast_to(results[x] if isinstance(x, int) else x, aval.shape).astype(aval.dtype)
            for x, aval in zip(self._outputs, types, strict=True)
        ]

    def _call_engine(self, operands: list[jax.Array]) -> Any:
        def callback(context: object, results: Sequence[Any], *buffers: Any) -> None:
            self._run([np.asarray(x) for x in buffers], [np.asarray(x) for x in results])

        return buffer_callback(callback, self._result_types)(*operands)

    def _run(self, inputs: list[NDArray[Any]], results: list[NDArray[Any]]) -> None:
        try:
            request = self._idle_requests.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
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
        trusted = not self._is_guarded or np.isfinite(written[-1]).all()
        self._idle_requests.append(request)
        if not trusted:
            xla.apart(lambda: self._run_on_xla(inputs, results))

    def _run_on_xla(self, inputs: list[NDArray[Any]], results: list[NDArray[Any]]) -> None:
        for source, array in zip(self._outputs, self._original(*inputs), strict=True):
            if isinstance(source, int):
                # A result leaves out the axes along which the output only repeats.
                kept = tuple(slice(size) for size in results[source].shape)
                results[source][...] = np.asarray(array)[kept]

    @functools.cached_property
    def _original(self) -> Any:
        _log.warning(
            "A NaN, an infinity or a very large integer reached an operation that OpenVINO gets "
            "wrong for such values, in %s. XLA recomputes each call in which that happens, so "
            "those calls are right but slow.",
            self._name,
        )
        graph, frozen = self._graph, self._frozen
        variables: list[Any] = self._inputs

        @jax.jit
        def original(*inputs: jax.Array) -> list[Any]:
            given = {
                var: x.astype(var.aval.dtype) for var, x in zip(variables, inputs, strict=True)
            }
            return xla.evaluate(graph, frozen, given)

        return original
