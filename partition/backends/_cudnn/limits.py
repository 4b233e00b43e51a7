"""What the kernel can run, and where. Nothing is run to decide, since the card may be absent."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.interpreters import mlir

from jaxgraph._core.call import Target

PLATFORMS = ("cuda",)
MIN_COMPUTE_CAPABILITY = 8.0
# The most examples, and the most heads, in one call: CUDA's limit on a grid's y and z. More
# than that compiles, and fails only when it is launched.
GRID_LIMIT = 65_535

HALVES = ("bfloat16", "float16")
_PRESETS = (lax.DotAlgorithmPreset.BF16_BF16_F32, lax.DotAlgorithmPreset.F16_F16_F32)
# What cuDNN can differentiate on every card that it serves, and on Hopper.
_MAX_WIDTH, _WIDTH_STEP = 128, 8
_HOPPER, _MAX_WIDTH_ON_HOPPER = 9.0, 256


def precision_obstacle(dtypes: Sequence[Any], precisions: Sequence[Any]) -> str | None:
    if len(set(dtypes)) > 1 or dtypes[0].name not in HALVES:
        return "its matmuls are not all in bfloat16 or all in float16"
    if not all(x is None or x in _PRESETS or type(x) is tuple for x in precisions):
        return "it asks for a precision of its own"
    return None


def bias_gradient_obstacle(terms: Sequence[Sequence[int]]) -> str | None:
    """Of the shapes of the masks and biases."""
    if any(math.prod(shape[:-4]) > 1 for shape in terms):
        return "it has a learned bias, and that or a mask differs between examples"
    return None


def mesh_obstacle() -> str | None:
    mesh = jax.sharding.get_abstract_mesh()
    if 0 < len(mesh.manual_axes) < len(mesh.axis_names):
        return "it is in a shard_map over only some axes of its mesh"
    return None


def shape_obstacle(q: Sequence[int], k: Sequence[int], v: Sequence[int]) -> str | None:
    """Of the shapes that `FlashKernel` takes."""
    *_, queries, _, group, width = q
    if k != v:
        return "its keys and values differ in width"
    widest = _MAX_WIDTH_ON_HOPPER if _has_hopper() else _MAX_WIDTH
    if width > widest or width % _WIDTH_STEP:
        return f"its heads are {width} wide, not a multiple of {_WIDTH_STEP} up to {widest}"
    if queries % 2 or k[-3] % 2:
        return f"it has {queries:,} queries and {k[-3]:,} keys, and JAX needs both to be even"
    if group > GRID_LIMIT:
        return f"more than {GRID_LIMIT:,} heads share their keys"
    return None


def _has_hopper() -> bool:
    """JAX asks the first card of this machine before it traces a kernel for wide heads."""
    return float(getattr(jax.local_devices()[0], "compute_capability", 0)) == _HOPPER


def takes(aval: Any) -> bool:
    """An outer vmap can add an axis that is empty, symbolic or explicitly sharded."""
    is_static = all(isinstance(size, int) and size > 0 for size in aval.shape)
    return is_static and all(axis is None for axis in aval.sharding.spec)


def runs_on(target: Target, width: int) -> bool:
    # An export names no card, and may not hold the kernel's call.
    if target.module.lowering_parameters.for_export or not target.is_only(*PLATFORMS):
        return False
    axes = target.module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        if axes.manual_axes != set(axes.mesh.axis_names):
            return False  # XLA cannot shard the kernel along the other axes.
        devices = axes.mesh.devices.flat if isinstance(axes.mesh, jax.sharding.Mesh) else ()
    else:
        devices = axes.device_assignment
        if devices is None or (axes.num_devices > 1 and axes.abstract_mesh is None):
            return False  # Sharding the kernel needs a mesh of devices.
    capabilities = (getattr(device, "compute_capability", None) for device in devices)
    if width > _MAX_WIDTH:
        return all(float(x) == _HOPPER for x in capabilities if x)
    return all(float(x) >= MIN_COMPUTE_CAPABILITY for x in capabilities if x)
