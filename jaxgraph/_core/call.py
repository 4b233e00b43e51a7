"""The one primitive of jaxgraph's passes: a call that may run something other than it says.

It holds a reference jaxpr of what it computes, which any pass may read. Its `Callee` picks the
implementation when the call is lowered, and says where derivatives come from.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from jaxgraph._jax.equations import visible_effects
from jaxgraph._jax.interpreter import evaluate
from jaxgraph._jax.subjaxprs import CALL
from jaxgraph._jax.tracing import (
    batched_outputs,
    is_debugging_numbers,
    jvp_keeping_zeros,
    of_some,
    picked,
)

# Takes arrays, and returns a list of them.
Flat: TypeAlias = Callable[..., Sequence[Any]]


class Target(NamedTuple):
    """What a call is being lowered for."""

    platforms: tuple[str, ...]
    module: Any
    """JAX's context for the whole program, with its devices and mesh."""

    def is_only(self, *names: str) -> bool:
        """Whether it is for one platform, which is among these. "gpu" stands for any GPU."""
        aliases = {*self.platforms, *("gpu" for name in self.platforms if name in ("cuda", "rocm"))}
        return len(self.platforms) == 1 and not aliases.isdisjoint(names)

    @property
    def shards(self) -> int:
        """Among how many devices XLA may split an array. Inside `shard_map`, the user has."""
        axes = self.module.axis_context
        if isinstance(axes, mlir.SPMDAxisContext):
            return math.prod(n for a, n in axes.mesh.shape.items() if a not in axes.manual_axes)
        return int(axes.num_devices)


class Call(NamedTuple):
    """Call it on arrays to put it into the program that is being traced."""

    callee: "Callee"
    reference: ClosedJaxpr
    kernel: ClosedJaxpr | None = None
    """An implementation that is traced ahead. JAX gives a lowering its devices, which cuDNN needs,
    only if it finds the kernel among the parameters."""

    def __call__(self, *operands: Any) -> list[Any]:
        return list(call_p.bind(*operands, **self._asdict()))

    def run_reference(self, *operands: Any) -> list[Any]:
        return evaluate(self.reference, *operands)


class Callee:
    """By default a call runs, differentiates and batches its reference."""

    maker = ""
    """The name of the pass or backend that made it."""
    is_wrapper = False
    """It always runs its reference, and differs only in its derivatives."""
    is_checkpoint = False
    """It is a wrapper that takes everything from its reference, so that is a body to edit."""
    is_editable = False
    """Its implementation is made from its reference, so `remake` loses nothing."""
    derives_from_reference = False
    """Its derivatives are known to be its reference's, up to rounding, so `remake` keeps them."""

    def __repr__(self) -> str:
        return f"<{self.maker}>"

    def implementation(self, call: Call, target: Target) -> Flat:
        return call.run_reference

    def scratch_bytes(self, call: Call, platform: str) -> int | None:
        """About what it holds while it runs. None if that is what its reference would hold."""
        return None

    def remake(self, function: Flat) -> Flat:
        """What an edited reference becomes: by default, the implementation is given up."""
        return function

    def jvp(self, call: Call, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return jvp_keeping_zeros(call.run_reference, primals, tangents)

    def transpose(self, call: Call, cotangents: Sequence[Any], operands: Sequence[Any]) -> Any:
        linear = [place for place, x in enumerate(operands) if ad.is_undefined_primal(x)]
        known = [place for place in range(len(operands)) if place not in linear]
        # A real zero times infinity would be NaN.
        live = [place for place, x in enumerate(cotangents) if type(x) is not ad.Zero]
        if not live:
            return [None] * len(operands)

        def pull_back(*arrays: Any) -> Sequence[Any]:
            given = dict(zip(known, arrays, strict=False))
            inputs = [given.get(place) for place in range(len(operands))]
            function = of_some(call.run_reference, inputs, linear)
            return jax.linear_transpose(
                lambda *xs: picked(function(*xs), live), *(operands[i].aval for i in linear)
            )(list(arrays[len(known) :]))

        run = self.remake(pull_back) if self.is_editable else pull_back
        results = run(*picked(operands, known), *picked(cotangents, live))
        by_place = dict(zip(linear, results, strict=True))
        return [by_place.get(place) for place in range(len(operands))]

    def batch(self, call: Call, axis: Any, operands: Sequence[Any], dims: Sequence[Any]) -> Any:
        key = (call.reference, axis.name, axis.size, axis.spmd_name, tuple(dims))
        if key not in self._batched:
            function, out_dims = batched(call.run_reference, axis, operands, dims)
            self._batched[key] = self.remake(function), out_dims
        function, out_dims = self._batched[key]
        return function(*operands), out_dims

    @cached_property
    def _batched(self) -> dict[object, tuple[Flat, list[int | None]]]:
        return {}

    @cached_property
    def _jitted(self) -> Any:
        """It is kept here, so that the compiled programs go when the callee does."""
        return jax.jit(lambda jaxprs, *operands: Call(self, *jaxprs)(*operands), static_argnums=0)


def vmap_along(axis: Any, dims: Sequence[Any]) -> Callable[..., Any]:
    """`jax.vmap` for the axis that a batching rule is given."""
    return partial(
        jax.vmap,
        in_axes=tuple(dims),
        axis_name=axis.name,
        axis_size=axis.size,
        spmd_axis_name=axis.spmd_name,
    )


def batched(
    function: Flat, axis: Any, operands: Sequence[Any], dims: Sequence[Any]
) -> tuple[Flat, list[int | None]]:
    """The mapped function, and where each result has the axis. One that needs none gets none."""
    vmap = vmap_along(axis, dims)
    out_dims = [0 if mapped else None for mapped in batched_outputs(vmap, function, operands)]
    return vmap(lambda *xs: list(function(*xs)), out_axes=out_dims), out_dims


def _run(*operands: Any, callee: Callee, reference: ClosedJaxpr, kernel: Any) -> Any:
    # JAX looks for the first NaN one operation at a time, and an implementation is one operation.
    if callee.is_wrapper or is_debugging_numbers():
        return evaluate(reference, *operands)
    with jax.disable_jit(False):  # Only lowering knows the platform.
        return callee._jitted((reference, kernel), *operands)


def _abstract_eval(*_: Any, callee: Callee, reference: ClosedJaxpr, kernel: Any) -> Any:
    return reference.out_avals, visible_effects(reference) | visible_effects(kernel or reference)


def _lower(ctx: Any, *args: Any, **params: Any) -> Any:
    call, module = Call(**params), ctx.module_context
    target = Target(tuple(ctx.platforms or module.platforms), module)
    return mlir.lower_fun(call.callee.implementation(call, target), multiple_results=True)(
        ctx, *args
    )


def _batch(axis: Any, operands: Any, dims: Any, **params: Any) -> Any:
    call = Call(**params)
    # With effects, it may hold a collective over this axis even if no operand is mapped.
    if all(dim is None for dim in dims) and not call.reference.effects:
        results = call(*operands)
        return results, [None] * len(results)
    return call.callee.batch(call, axis, operands, dims)


call_p = Primitive(CALL)
call_p.multiple_results = True
call_p.def_impl(_run)
call_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(call_p, _lower)
ad.primitive_jvps[call_p] = lambda xs, ts, **p: p["callee"].jvp(Call(**p), xs, ts)
ad.primitive_transposes[call_p] = lambda cts, *xs, **p: p["callee"].transpose(Call(**p), cts, xs)
batching.fancy_primitive_batchers[call_p] = _batch
