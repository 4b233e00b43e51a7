"""The devices that a budget is for, and their compiler's own count of the memory."""

import contextlib
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax

from jaxgraph._analysis.memory import DeviceModel
from jaxgraph._core import Graph
from jaxgraph._jax.equations import without_tracers
from jaxgraph._jax.interpreter import evaluate
from jaxgraph._jax.jitted import CallSite, JitOptions
from jaxgraph._jax.tracing import default_platform
from jaxgraph._jax.types import Value, shape_of, size_of, variables

# What a compiler with no card needs for cuDNN.
_DEVICELESS = {"xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_ALWAYS"}


def platform_of(graph: Graph) -> str:
    """That of the devices that its arguments are on, or else JAX's default."""
    placed = [sharding for sharding in _site(graph).shardings if sharding is not None]
    if placed and (devices := _devices(placed[0])):
        return str(devices[0].platform)
    described = (getattr(_mesh_of(value), "abstract_device", None) for value in graph.inputs)
    platform = next(filter(None, (getattr(x, "platform", None) for x in described)), None)
    return str(platform or default_platform())


def device_model(graph: Graph, platform: str, is_cautious: bool = False) -> DeviceModel:
    site = _site(graph)
    meshes = [_mesh_of(value) for value in graph.inputs]
    shards = max((math.prod(mesh.shape[x] for x in mesh.auto_axes) for mesh in meshes), default=1)
    pairs = zip(graph.inputs, site.shardings, strict=True)
    shards = max(
        [shards, *(x.num_devices for v, x in pairs if x and not _mesh_of(v).explicit_axes)]
    )
    if site.is_known and all(x is None or x.is_fully_replicated for x in site.shardings):
        return DeviceModel(platform, is_cautious=is_cautious)
    whole = [
        size_of(value)
        for value, sharding in zip(graph.inputs, site.shardings, strict=True)
        if (sharding is None or sharding.is_fully_replicated)
    ]
    # With no shardings to go by, an argument that has a result like it is taken for a parameter.
    results = set(map(size_of, graph.outputs))
    sizes = frozenset(x for x in whole if site.is_known or x in results)
    return DeviceModel(platform, shards, sizes, is_cautious)


class NoCompiler(Exception):
    """Says why, after "as"."""


def compiled_bytes(graph: Graph, platform: str) -> int:
    """The compiler's count of the temporaries on each device."""
    site = _site(graph)
    placed = [sharding for sharding in site.shardings if sharding is not None]
    devices = _devices(placed[0]) if placed else []
    if not site.is_known and any(_mesh_of(value).size > 1 for value in graph.inputs):
        raise NoCompiler("the shardings are hidden inside a jit. Put jg.optimize outside jax.jit")
    if not devices or devices[0].platform != platform:
        if len(devices) > 1:
            raise NoCompiler(f"the arguments are not on {platform.upper()}s")
        try:
            devices, placed = jax.local_devices(backend=platform)[:1], []
        except RuntimeError:
            raise NoCompiler(f"there is no {platform.upper()} here to compile for") from None
    jaxpr, tracers = without_tracers(graph.jaxpr)
    shardings = [None] * len(tracers) + [x if placed else None for x in site.shardings]
    types = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=x.weak_type)
        for x, sharding in zip(jaxpr.in_avals, shardings, strict=True)
    ]
    is_absent = platform == "gpu" and "CompileOnly" in type(devices[0].client).__name__
    takes, gives = (
        jax.tree.structure((tuple(types), {})),
        jax.tree.structure([0] * len(graph.outputs)),
    )

    def count(options: JitOptions) -> int:
        ahead = len(tracers)
        options = options._replace(
            donated=[False] * ahead + [*options.donated],
            in_shardings=[None] * ahead + [*options.in_shardings],
        )
        is_default = placed or platform == default_platform()
        with contextlib.nullcontext() if is_default else jax.default_device(devices[0]):
            lowered = options.apply(lambda *xs: evaluate(jaxpr, *xs), takes, gives).lower(*types)
        analysis = lowered.compile(_DEVICELESS if is_absent else None).memory_analysis()
        if analysis is None:
            raise NoCompiler("its compiler gives no count")
        return int(analysis.temp_size_in_bytes)

    try:
        return max(map(count, [site.options] if site.options else _likely_options(graph)))
    except (jax.errors.JaxRuntimeError, ValueError, TypeError, NameError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise NoCompiler(f"it does not compile by itself ({reason})") from error


def _likely_options(graph: Graph) -> list[JitOptions]:
    """It is not jitted yet, and may be with its state donated or not."""
    results, donated = Counter(map(_type_of, variables(graph.outputs))), []
    for value in graph.inputs:
        donated.append(results[_type_of(value)] > 0)
        results[_type_of(value)] -= 1
    ways = dict.fromkeys([tuple(donated), (False,) * len(donated)])
    return [JitOptions("step", x, [None] * len(x), [None] * len(graph.outputs)) for x in ways]


def _type_of(value: Value) -> tuple[Any, Any]:
    return shape_of(value), getattr(value.aval, "dtype", None)


def _site(graph: Graph) -> CallSite:
    return graph._site or CallSite([None] * len(graph.inputs), is_known=False, options=None)


def _mesh_of(value: Value) -> Any:
    sharding = getattr(value.aval, "sharding", None)
    return sharding.mesh if sharding is not None else jax.sharding.AbstractMesh((), ())


def _devices(sharding: Any) -> Sequence[Any]:
    is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    return [] if is_abstract else list(sharding.device_set)
