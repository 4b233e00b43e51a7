"""A primitive that runs cuDNN's attention where it can, and plain JAX for all that cuDNN lacks.

cuDNN has a forward and a backward pass, but no forward mode and no second derivative. Which of the
two implementations runs is chosen at lowering, where the devices are known.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import jax
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from .kernel import Kernel, no_log_sum_exp

_KERNEL_PLATFORMS = ("cuda",)
MIN_COMPUTE_CAPABILITY = 8.0


@dataclasses.dataclass(frozen=True, repr=False)
class _Step:
    """Every step takes the constants, then queries, keys and values.

    "forward" gives the result, and "saving" the log-sum-exp too. "tangent" and "backward" take
    those two as well, and then the tangents of the `varying` operands, or the result's cotangent.
    """

    # Of the list of constants, queries, keys and values.
    plain: Callable[..., Any]
    kernel: Kernel
    constants: int
    kind: Literal["forward", "saving", "tangent", "backward"] = "forward"
    # Which of queries, keys and values.
    varying: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return f"<{self.kind}>"

    def run_plain(self, *operands: Any) -> list[Any]:
        """It reads nothing that "saving" gave, so it may follow either implementation."""
        constants, arrays = list(operands[: self.constants]), operands[self.constants :]
        qkv, linear = arrays[:3], arrays[5:]
        if self.kind in ("forward", "saving"):
            result = self.plain(constants, *qkv)
            return [result] if self.kind == "forward" else [result, no_log_sum_exp(qkv[0])]
        function = _of_some(partial(self.plain, constants), qkv, self.varying)
        primals = tuple(qkv[i] for i in self.varying)
        if self.kind == "tangent":
            return [jax.jvp(function, primals, linear)[1]]
        return list(jax.vjp(function, *primals)[1](*linear))

    def run_kernel(self, *operands: Any) -> Sequence[Any]:
        arrays = operands[self.constants :]
        if self.kind == "backward":
            gradients = self.kernel.backward(*arrays)
            return [gradients[i] for i in self.varying]
        if self.kind == "saving":
            return self.kernel.forward_saving(*arrays)
        return self.kernel.forward(*arrays)


def shortcut(
    plain: Callable[..., Any], kernel: Kernel, constants: Sequence[Any], qkv: Sequence[Any]
) -> Any:
    """`plain(constants, *qkv)`, which the kernel computes from `qkv` alone."""
    return _bind(_Step(plain, kernel, len(constants)), *constants, *qkv)[0]


def _bind(step: _Step, *operands: Any) -> Sequence[Any]:
    # JAX gives a lowering its devices only if it finds a primitive that needs them, in the
    # program or in a jaxpr among an equation's parameters. So the kernel is traced now.
    types = [jax.typeof(x) for x in operands]
    has_kernel = step.kind != "tangent" and all(map(_suits_kernel, types[step.constants :]))
    kernel = jax.make_jaxpr(step.run_kernel)(*types) if has_kernel else None
    return shortcut_p.bind(*operands, step=step, kernel=kernel)


def _suits_kernel(aval: Any) -> bool:
    """An outer vmap can add an axis that is empty, symbolic or explicitly sharded."""
    is_static = all(isinstance(size, int) and size > 0 for size in aval.shape)
    return is_static and all(axis is None for axis in aval.sharding.spec)


def _of_some(function: Callable[..., Any], args: Sequence[Any], places: Sequence[int]) -> Any:
    """The function of the arguments at these places, with the others fixed."""

    def of_some(*values: Any) -> Any:
        given = dict(zip(places, values, strict=True))
        return function(*(given.get(place, x) for place, x in enumerate(args)))

    return of_some


def _abstract_eval(*avals: Any, step: _Step, kernel: ClosedJaxpr | None) -> list[Any]:
    qkv = [aval.update(weak_type=False) for aval in avals[step.constants :][:3]]
    if step.kind == "backward":
        return [qkv[i] for i in step.varying]
    if step.kind == "saving":
        return [qkv[0], *jax.make_jaxpr(no_log_sum_exp)(qkv[0]).out_avals]
    return qkv[:1]


def _eager(*arrays: Any, **params: Any) -> Any:
    with jax.disable_jit(False):  # Only lowering knows the devices.
        return _jitted(*arrays, **params)


@partial(jax.jit, static_argnames=("step", "kernel"))
def _jitted(*arrays: Any, **params: Any) -> Any:
    return shortcut_p.bind(*arrays, **params)


def _lower(ctx: Any, *args: Any, step: _Step, kernel: ClosedJaxpr | None) -> Any:
    function = jaxpr_as_fun(kernel) if kernel is not None and _has_cudnn(ctx) else step.run_plain
    return mlir.lower_fun(function, multiple_results=True)(ctx, *args)


def _has_cudnn(ctx: Any) -> bool:
    module, axes = ctx.module_context, ctx.module_context.axis_context
    platforms = ctx.platforms or module.platforms
    # An export names no card, and may not hold the kernel's call.
    if module.lowering_parameters.for_export or not set(platforms) <= set(_KERNEL_PLATFORMS):
        return False
    if isinstance(axes, mlir.SPMDAxisContext):
        if axes.manual_axes != set(axes.mesh.axis_names):
            return False  # XLA cannot shard the kernel along the other axes.
        devices = axes.mesh.devices.flat if isinstance(axes.mesh, jax.sharding.Mesh) else ()
    else:
        devices = axes.device_assignment
        if devices is None or (axes.num_devices > 1 and axes.abstract_mesh is None):
            return False  # Sharding the kernel needs a mesh of devices.
    capabilities = (getattr(device, "compute_capability", None) for device in devices)
    return all(float(x) >= MIN_COMPUTE_CAPABILITY for x in capabilities if x)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, step: _Step, **params: Any) -> Any:
    places = [i for i, x in enumerate(tangents) if i >= step.constants and type(x) is not ad.Zero]
    nonzero = [tangents[i] for i in places]
    if step.kind in ("tangent", "backward"):
        function = _of_some(step.run_plain, primals, places)
        return jax.jvp(function, [primals[i] for i in places], nonzero)
    saved = _bind(dataclasses.replace(step, kind="saving"), *primals)
    # Only the kernel reads the log-sum-exp, and no derivative is taken through the kernel.
    slopes = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in saved]
    if varying := tuple(i - step.constants for i in places):
        linear = dataclasses.replace(step, kind="tangent", varying=varying)
        (slopes[0],) = _bind(linear, *primals, *saved, *nonzero)
    count = 2 if step.kind == "saving" else 1
    return saved[:count], slopes[:count]


def _transpose(cotangents: Sequence[Any], *args: Any, step: _Step, **params: Any) -> list[Any]:
    if step.kind == "backward":  # It is linear in the cotangent, and its transpose is the tangent.
        tangents = map(ad.instantiate_zeros, cotangents)
        results = _bind(dataclasses.replace(step, kind="tangent"), *args[:-1], *tangents)
        return [None] * len(args[:-1]) + list(results)
    known, linear = args[: -len(step.varying)], args[-len(step.varying) :]
    cotangent = ad.instantiate_zeros(cotangents[0])
    results = _bind(dataclasses.replace(step, kind="backward"), *known, cotangent)
    wanted = zip(results, map(ad.is_undefined_primal, linear), strict=True)
    return [None] * len(known) + [result if is_wanted else None for result, is_wanted in wanted]


def _batch(args: Sequence[Any], axes: Sequence[int | None], *, step: _Step, **params: Any) -> Any:
    count = step.constants
    results: Sequence[Any]
    if step.varying and all(axis is None for axis in axes[count : count + 3]):
        # A Jacobian: all of its rows can share the same weights.
        results = jax.vmap(step.run_plain, tuple(axes))(*args)
    else:
        # The mapped axis becomes one more axis of the batch. Constants are the same all along it.
        constants = [
            x if axis is None else jax.lax.index_in_dim(x, 0, axis, keepdims=False)
            for x, axis in zip(args[:count], axes, strict=False)
        ]
        arrays = jax.vmap(lambda *xs: xs[count:], tuple(axes))(*args)
        batched = dataclasses.replace(step, plain=jax.vmap(step.plain, (None, 0, 0, 0)))
        results = _bind(batched, *constants, *arrays)
    return results, [0] * len(results)


shortcut_p = Primitive("flash_attention")
shortcut_p.multiple_results = True
shortcut_p.def_impl(_eager)
shortcut_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(shortcut_p, _lower)
ad.primitive_jvps[shortcut_p] = _jvp
ad.primitive_transposes[shortcut_p] = _transpose
batching.primitive_batchers[shortcut_p] = _batch
