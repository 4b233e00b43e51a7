"""How the pooling primitives become XLA code on each platform."""

from collections.abc import Callable
from functools import partial

import jax
from jax import Array, export, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ._kernels import find_winners
from ._scans import Scan, associative_scan, sequential_scan

SCANS: dict[str, Scan] = {"sequential": sequential_scan, "associative": associative_scan}


def lower_scan(primitive: Primitive, kernel: Callable[..., Array]) -> None:
    """Have `primitive` run `kernel` on the scan that its `method` names or the platform suits."""

    def run(
        on_cpu: bool, x: Array, *rest: Array, direction: str, axis: int, method: str, **_: str
    ) -> Array:
        if x.size == 0 or x.shape[axis] == 1:
            return x
        if method == "auto":
            # An associative scan is unrolled, so it must know its length.
            sequential = on_cpu or export.is_symbolic_dim(x.shape[axis])
            method = "sequential" if sequential else "associative"
        scan = partial(kernel, SCANS[method], axis=axis, reverse=_runs_backwards(direction))
        return _with_inferred_sharding(partial(_isolated, on_cpu, scan), x, *rest)

    _register(primitive, run)


def lower_winners(primitive: Primitive) -> None:
    """Have `primitive` run `find_winners`."""

    def run(
        on_cpu: bool, x: Array, pooled: Array, *, direction: str, axis: int, ties: str
    ) -> Array:
        if x.size == 0:
            return lax.full_like(x, True, bool)
        find = partial(find_winners, axis=axis, reverse=_runs_backwards(direction), ties=ties)
        return _isolated(on_cpu, find, x, pooled)

    _register(primitive, run)


def _register(primitive: Primitive, run: Callable[..., Array]) -> None:
    for platform in ("cpu", None):
        rule = mlir.lower_fun(partial(run, platform == "cpu"), multiple_results=False)
        mlir.register_lowering(primitive, rule, platform=platform)


def _runs_backwards(direction: str) -> bool:
    return direction in ("top", "left")


def _isolated(on_cpu: bool, kernel: Callable[..., Array], *operands: Array) -> Array:
    """Keep XLA from fusing the code that produces `operands` into `kernel`.

    Fused copies of that code may round differently, which would break ties. On CPU they also stop
    the tiles from vectorising, at ten times the cost.
    """
    if not on_cpu:
        return kernel(*lax.optimization_barrier(operands))
    # JAX 0.10 drops barriers on CPU before it fuses, but it keeps this call.
    result: Array = set_xla_metadata(jax.jit(kernel)(*operands), inlineable="false")
    return result


def _with_inferred_sharding(kernel: Callable[..., Array], x: Array, *rest: Array) -> Array:
    """Leave sharding inside `kernel` to XLA, since explicit sharding refuses some loop updates."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in (x, *rest))]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is not None:
        like_x = jax.NamedSharding(mesh, jax.typeof(x).sharding.spec)
        kernel = jax.sharding.auto_axes(kernel, axes=mesh.explicit_axes, out_sharding=like_x)
    return kernel(x, *rest)
