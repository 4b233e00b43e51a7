"""How the pooling primitives become XLA code on each platform."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array, export, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir

from . import _kernels
from ._scans import Scan, associative_scan, sequential_scan, tiled_scan
from ._tiles import is_narrow, is_short
from ._winners import find_packed_winners, find_winners, pack, unpack

SCANS: dict[str, Scan] = {
    "sequential": sequential_scan,
    "associative": associative_scan,
    "tiled": tiled_scan,
}
# The tiled scan is shaped for XLA's GPU compiler. None stands for every other platform.
_AUTO = {"cpu": "sequential", "gpu": "tiled", None: "associative"}


def lower_pool(primitive: Primitive) -> None:
    """Have `primitive` run `running_max`."""

    def run(
        platform: str | None, x: Array, *, axis: int, reverse: bool, method: str, **_: str
    ) -> Array:
        if x.size == 0 or x.shape[axis] == 1:
            return x
        scan = _choose_scan(platform, method, x.shape[axis])
        return _isolated(
            platform, partial(_kernels.running_max, scan, axis=axis, reverse=reverse), x
        )

    _register(primitive, run)


def lower_winners(primitive: Primitive) -> None:
    """Have `primitive` find the winners."""

    def run(platform: str | None, x: Array, pooled: Array, *, axis: int, **rule: Any) -> Array:
        if x.size == 0:
            return lax.full_like(x, True, bool)
        if not _packs_winners(platform, x, axis):
            return _isolated(platform, partial(find_winners, axis=axis, **rule), x, pooled)
        packed = _isolated(platform, partial(find_packed_winners, axis=axis, **rule), x, pooled)
        # XLA fuses what follows the barrier into the readers, so only the bits are stored.
        return unpack(lax.optimization_barrier(packed), axis, x.shape[axis])

    _register(primitive, run)


def lower_linear(primitive: Primitive, kernel: Callable[..., Array]) -> None:
    """Have `primitive` run `kernel` on a tangent or cotangent, and the winners."""

    def run(
        platform: str | None, x: Array, winners: Array, *, axis: int, reverse: bool, method: str
    ) -> Array:
        length = x.shape[axis]
        if x.size == 0 or length == 1:
            return x
        apply = partial(kernel, _choose_scan(platform, method, length), axis=axis, reverse=reverse)
        if platform != "cpu":
            return apply(x, winners)  # No tie depends on `x`, so XLA may fuse what produces it.
        if not _packs_winners(platform, x, axis):
            return _isolated(platform, apply, x, winners)

        # Nothing is fused into an isolated kernel, so the winners are packed again to enter it.
        def from_bits(x: Array, packed: Array) -> Array:
            return apply(x, unpack(packed, axis, length))

        return _isolated(platform, from_bits, x, pack(winners, axis))

    _register(primitive, run)


def _register(primitive: Primitive, run: Callable[..., Array]) -> None:
    def rule(platform: str | None, *operands: Array, direction: str, **params: Any) -> Array:
        kernel = partial(run, platform, reverse=direction in ("top", "left"), **params)
        return _with_inferred_sharding(kernel, *operands)

    for platform in _AUTO:
        lowering = mlir.lower_fun(partial(rule, platform), multiple_results=False)
        mlir.register_lowering(primitive, lowering, platform=platform)


def _choose_scan(platform: str | None, method: str, length: int) -> Scan:
    if method == "auto":
        # The other scans are unrolled, so they must know their length.
        method = "sequential" if export.is_symbolic_dim(length) else _AUTO[platform]
    return SCANS[method]


def _packs_winners(platform: str | None, x: Array, axis: int) -> bool:
    """Whether to store a bit for each element, where a boolean would take a byte."""
    if export.is_symbolic_dim(x.shape[axis]) or is_short(x.shape[axis]):
        return False
    return platform == "gpu" or (platform == "cpu" and not is_narrow(x.shape, axis))


def _isolated(platform: str | None, kernel: Callable[..., Array], *operands: Array) -> Array:
    """Keep XLA from fusing the code that produces `operands` into `kernel`.

    Fused copies of that code may round differently, which would break ties. On CPU they also stop
    the tiles from vectorising, at ten times the cost.
    """
    if platform != "cpu":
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
