"""A compiled region, called from XLA on XLA's own buffers."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from numpy.typing import NDArray

from jaxgraph._analysis.folding import apart
from jaxgraph._core import Node, Region
from jaxgraph._errors import MismatchError

from . import pool
from .blueprint import Blueprint, draw_up
from .check import SelfCheck
from .denormals import with_denormals
from .disk_cache import DiskCache
from .layers import Int8Layers, Layer, Rounding, rounding_errors
from .library import ov
from .outline import SizePattern, generalised
from .program import Program
from .support import ENGINE_TYPES
from .translate import Translation

_log = logging.getLogger("jaxgraph")
# How many kernels of a kind, each for one size, a model that serves many sizes keeps. Those of one
# size take about a megabyte, and a few milliseconds to make again.
_MAX_KERNELS = 128
# Comparing an input with the calibrated range takes time, so only some calls do it.
_SAMPLE_EVERY = 256
_MAX_CLIPPING_ERROR, _MAX_ROUNDING_ERROR = 0.1, 0.3


@functools.cache
def _core() -> Any:
    return ov.Core()


def has_bfloat16() -> bool:
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def has_int8() -> bool:
    return "INT8" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def persistent_store() -> DiskCache | None:
    return DiskCache.of_jax(_core())


class Settings(NamedTuple):
    precision: str
    check: bool
    max_copies: int
    layers: Int8Layers | None = None
    observe: Callable[[Layer, bool, NDArray[Any]], None] | None = None
    """On each call it is given each layer, whether that is a last one, and its input."""
    is_passing: bool = False
    """It runs once, so it is not stored, and shares no model with one that stays."""


class _Translated(NamedTuple):
    blueprint: Blueprint
    model: Any
    roundings: Mapping[Node, Sequence[Rounding]]
    observed: Sequence[tuple[Layer, bool]]


class Engine:
    """A function that stands in for the region.

    Making one raises `MismatchError` if it disagrees with XLA, and `RuntimeError` if OpenVINO
    refuses it. `plan` is a token that regions share if they run in one call.
    """

    def __init__(self, region: Region, settings: Settings, plan: object) -> None:
        self._name, self._settings, self._plan = str(region), settings, plan
        self._program = Program(region)
        self._calls, self._warnings = itertools.count(1), set[str]()
        self._store = None if settings.is_passing else persistent_store()
        self._options = (settings.precision, settings.check, settings.is_passing)
        self._observed: Sequence[tuple[Layer, bool]] = ()
        self.was_compared = False
        self._build(region)
        self._program.forget_graph()
        if not self.blueprint.outline.is_small:
            pool.return_free_memory()

    def _build(self, region: Region) -> None:
        """Do only what neither the pool nor the store has done already."""
        settings, store = self._settings, self._store
        translated = functools.cache(self._translate)
        check = SelfCheck(self._program, settings.precision) if settings.check else None
        layers = settings.layers.key if settings.layers else None
        key = store and (self._program.key(), self._options, layers)
        if stored := store and store.load(key):
            self.blueprint, self.was_compared = Blueprint.restored(stored[0]), stored[1]
        else:
            if check and not layers:
                check.start({})
            self.blueprint, _, roundings, self._observed = translated()
            if check:
                check.start(roundings)
        if not self.blueprint.results:
            self.was_compared = True
            return
        outline = self.blueprint.outline
        own = outline.pattern
        # A small model is faster for its exact sizes, and costs little to keep.
        self._key = repr((outline.key, self._options, own if outline.is_small else None))
        held = outline.weights or ([] if outline.is_small else [_source_lines(region)])
        self._holds = [(self._options, name) for name in held]

        def tried(pattern: SizePattern, compiled: pool.Compiled | None) -> tuple[pool.Family, bool]:
            compiled = compiled if compiled and compiled.pattern == pattern else self._load(pattern)
            is_new = compiled is None
            compiled = compiled or self._compile(translated().model, pattern)
            self._family = pool.Family(self._holds, compiled)
            if check and (is_new or not stored):
                check.start(translated().roundings)
                self.was_compared = check.compare(self.outputs)
            return self._family, is_new

        family = pool.find(self._key)
        known = family.pattern if family else SizePattern.restored(stored[2]) if stored else own
        try:
            candidate, is_new = tried(known.merged(own), family.compiled if family else None)
        except (RuntimeError, MismatchError) as error:
            if known.merged(own) == own:
                raise
            _log.info("%s gets a model for its own sizes alone: %s", self._name, error)
            # OpenVINO has other kernels and other faults for fixed sizes.
            candidate, is_new = tried(own, None)
        if store and candidate.compiled:
            model_key = (self._key, candidate.pattern)
            if is_new or not store.has(model_key):
                exported = candidate.compiled.model.export_model()
                store.save(model_key, np.frombuffer(exported.getbuffer(), np.uint8))
            if is_new or not stored:
                store.save(key, (self.blueprint, self.was_compared, candidate.pattern))
        self._family = pool.join(self._key, candidate, self._plan, settings.max_copies)

    def release(self) -> None:
        """Free the compiled model now, since JAX's caches may keep the engine for long."""
        if self.blueprint.results:
            self._family.compiled = None

    def _translate(self) -> _Translated:
        program, (precision, _, _, layers, observe, _) = self._program, self._settings

        def translate() -> _Translated:
            known = layers.by_key if layers else {}
            translation = Translation(graph, program.frozen, precision, known, bool(observe))
            blueprint, model = draw_up(translation, precision)
            return _Translated(blueprint, model, translation.roundings, translation.observed)

        graph = program.graph  # It is traced in this thread, under the caller's mesh.
        return apart(translate)

    def _compile(self, model: Any, pattern: SizePattern) -> pool.Compiled:
        if pattern != self.blueprint.outline.pattern:
            model = generalised(model, pattern)
        compiled = _core().compile_model(model, "CPU", self._properties())
        for given, wanted in zip(compiled.outputs, model.outputs, strict=True):
            if not given.partial_shape.compatible(wanted.partial_shape):
                raise RuntimeError(f"it made {given.partial_shape} of {wanted.partial_shape}")
        return pool.Compiled(compiled, pattern)

    def _load(self, pattern: SizePattern) -> pool.Compiled | None:
        exported = self._store.load((self._key, pattern)) if self._store else None
        if exported is None:
            return None
        try:
            tensor = ov.Tensor(exported, shared_memory=True)
            model = _core().import_model(tensor, "CPU", self._properties())
            return pool.Compiled(model, pattern, tensor)
        except RuntimeError as error:
            _log.warning("OpenVINO cannot read its stored model for %s: %s", self._name, error)
            return None

    def _properties(self) -> dict[str, Any]:
        # Left alone, each compiled model starts a pool of threads of its own.
        threads: dict[str, Any] = {"EXCLUSIVE_ASYNC_REQUESTS": True}
        return {
            **({"NUM_STREAMS": 0} if self.blueprint.outline.is_small else threads),
            # Left alone, OpenVINO picks bf16 on any CPU that has it.
            "INFERENCE_PRECISION_HINT": "bf16" if self._settings.precision == "bf16" else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "PERFORMANCE_HINT": "LATENCY",
            # It shares the cores with XLA, and runs on XLA's threads.
            "ENABLE_CPU_PINNING": False,
            "CPU_RUNTIME_CACHE_CAPACITY": str(_MAX_KERNELS),
        }

    def __call__(self, *inputs: jax.Array) -> list[jax.Array]:
        given = [inputs[slot] for slot in self._program.slots]
        results = self._call_engine(self._operands(given)) if self.blueprint.results else []
        return self._program.finish(given, self._as_outputs(jnp, results))

    def outputs(self, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]] | None:
        """The engine's own answer for the inputs that are not frozen, or None if it has none."""
        results = [np.empty(shape, dtype) for shape, dtype in self.blueprint.results]
        trusted = not results or _are_finite(self._infer(self._operands(inputs), results))
        return self._as_outputs(np, results) if trusted else None

    def _operands(self, inputs: Sequence[Any]) -> list[Any]:
        return [inputs[i].astype(ENGINE_TYPES[inputs[i].dtype]) for i in self.blueprint.inputs]

    def _as_outputs(self, xp: ModuleType, results: Sequence[Any]) -> list[Any]:
        return [
            xp.broadcast_to(results[x] if isinstance(x, int) else x, aval.shape).astype(aval.dtype)
            for x, aval in zip(self.blueprint.outputs, self._program.output_types, strict=True)
        ]

    def _call_engine(self, operands: list[jax.Array]) -> Any:
        def callback(context: object, results: Sequence[Any], *buffers: Any) -> None:
            self._run([np.asarray(x) for x in buffers], [np.asarray(x) for x in results])

        types = [jax.ShapeDtypeStruct(*result) for result in self.blueprint.results]
        return buffer_callback(callback, types)(*operands)

    def _run(self, inputs: list[NDArray[Any]], results: list[NDArray[Any]]) -> None:
        number = next(self._calls)
        is_sampled = number.bit_count() == 1 or number % _SAMPLE_EVERY == 0
        if not _are_finite(self._infer(inputs, results, is_sampled)):
            apart(lambda: self._run_on_xla(inputs, results))

    @with_denormals()
    def _infer(
        self, inputs: list[NDArray[Any]], results: list[NDArray[Any]], is_sampled: bool = False
    ) -> list[float]:
        """Fill in the results, and return the sums of what is watched."""
        blueprint = self.blueprint
        compiled = self._family.use(self._plan) or self._rebuild()
        request = compiled.take_request()
        further = request.run(blueprint, inputs, results)
        watched = further[-1].tolist() if blueprint.is_guarded else []
        if is_sampled and _are_finite(watched):
            for x, (axes, bounds) in zip(further, blueprint.ranges, strict=False):
                self._check_range(*rounding_errors(x, axes, bounds))
        if observe := self._settings.observe:
            for which, actual in zip(self._observed, further, strict=False):
                observe(*which, actual)
        compiled.return_request(request)
        return watched

    def _check_range(self, by_clipping: float, error: float) -> None:
        is_unfit = by_clipping > _MAX_CLIPPING_ERROR or error > _MAX_ROUNDING_ERROR
        if is_unfit and not self._settings.is_passing:
            self._warn_once(
                "The input of an int8 layer in %s does not fit the calibrated range: "
                "rounding changed it by %.0f%%, so the results may be far off. Calibrate on "
                "inputs like the real ones, the shortest and the longest included.",
                100 * error,
            )

    def _rebuild(self) -> pool.Compiled:
        self._warn_once(
            "The engine of %s was dropped to save memory, and is compiled again. If that recurs, "
            "pad to fewer shapes or raise the option max_copies."
        )
        family, pattern = self._family, self._family.pattern
        compiled = self._load(pattern) or self._compile(self._translate().model, pattern)
        pool.install(family, compiled, self._plan, self._settings.max_copies)
        return compiled

    def _run_on_xla(self, inputs: list[NDArray[Any]], results: list[NDArray[Any]]) -> None:
        self._warn_once(
            "A NaN, an infinity or a very large integer reached an operation that OpenVINO "
            "gets wrong for such values, in %s. XLA recomputes each call in which that "
            "happens, so those calls are right but slow."
        )
        outputs = self._program.recompute(self.blueprint.inputs, inputs)
        for source, array in zip(self.blueprint.outputs, outputs, strict=True):
            if isinstance(source, int):
                # A result leaves out the axes along which the output only repeats.
                kept = tuple(slice(size) for size in results[source].shape)
                results[source][...] = np.asarray(array)[kept]

    def _warn_once(self, message: str, *details: object) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            _log.warning(message, self._name, *details)


def _are_finite(sums: Sequence[float]) -> bool:
    return math.isfinite(sum(sums))


def _source_lines(region: Region) -> str:
    """What stands for the weights of a region that has none, since it still holds a thread."""
    return f"{region.nodes[0].source} {region.nodes[-1].source}"
