"""A call that runs a foreign implementation, and takes its derivatives from the original."""

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from ._core import Region
from ._core.replacement import trace_replacement
from ._jax.equations import bind_inputs, evaluate, visible_effects
from ._jax.tracing import batched_outputs, default_platform, is_debugging_numbers, jvp_keeping_zeros
from ._transform import Pass, transform


def offload(
    region: Region,
    function: Callable[..., Any],
    platforms: Collection[str] | None,
    redo: Pass,
    for_grad: Callable[[Region, list[bool]], Callable[..., Any]] | None = None,
) -> Callable[..., Any]:
    """A replacement for `region` that runs `function` on these platforms (None for all).

    `redo` is the pass that made it. Under vmap it runs again on the batched region.
    `for_grad` supplies a function to differentiate, given which inputs have a tangent.
    """
    # Constants are not operands: an engine that has its own copy lets XLA drop them.
    fixed = {i: region.constants[v] for i, v in enumerate(region.inputs) if v in region.constants}
    implementation = bind_inputs(trace_replacement(region, function), fixed)
    unchanged = bind_inputs(region.jaxpr, fixed)

    @cache
    def differentiable(varying: tuple[bool, ...]) -> ClosedJaxpr:
        if for_grad is None:
            return unchanged
        flags = iter(varying)
        by_slot = [slot not in fixed and next(flags) for slot in range(len(region.inputs))]
        return bind_inputs(trace_replacement(region, for_grad(region, by_slot)), fixed)

    original = _Original(unchanged, platforms, redo, differentiable)

    def call(*inputs: Any) -> Any:
        operands = [x for position, x in enumerate(inputs) if position not in fixed]
        return offload_p.bind(*operands, implementation=implementation, original=original)

    return call


class _Original:
    def __init__(
        self,
        jaxpr: ClosedJaxpr,
        platforms: Collection[str] | None,
        redo: Pass,
        differentiable: Callable[[tuple[bool, ...]], ClosedJaxpr],
    ) -> None:
        self.jaxpr, self.differentiable = jaxpr, differentiable
        self.run = partial(evaluate, jaxpr)
        self._platforms, self._redo = platforms, redo
        self._batched: dict[object, tuple[Callable[..., Any], list[int | None]]] = {}

    def __repr__(self) -> str:
        return f"<{len(self.jaxpr.eqns)} nodes>"

    def choose(self, implementation: ClosedJaxpr, platforms: Sequence[str]) -> ClosedJaxpr:
        targets = {*platforms, *("gpu" for name in platforms if name in ("cuda", "rocm"))}
        served = self._platforms is None or (
            len(platforms) == 1 and not targets.isdisjoint(self._platforms)
        )
        return implementation if served else self.jaxpr

    def batched(
        self, axis: Any, args: Sequence[Any], dims: Sequence[int | None]
    ) -> tuple[Callable[..., Any], list[int | None]]:
        key = (axis.name, axis.size, axis.spmd_name, tuple(dims))
        if key not in self._batched:
            vmap = partial(
                jax.vmap,
                in_axes=tuple(dims),
                axis_name=axis.name,
                axis_size=axis.size,
                spmd_axis_name=axis.spmd_name,
            )
            out_dims = [0 if mapped else None for mapped in batched_outputs(vmap, self.run, args)]
            self._batched[key] = transform(vmap(self.run, out_axes=out_dims), self._redo), out_dims
        return self._batched[key]


def _run(*args: Any, implementation: ClosedJaxpr, original: _Original) -> Any:
    # JAX looks for the first NaN one operation at a time, and an implementation is one operation.
    if is_debugging_numbers():
        return original.run(*args)
    return evaluate(original.choose(implementation, [default_platform()]), *args)


def _abstract_eval(*avals: Any, implementation: ClosedJaxpr, original: _Original) -> Any:
    effects = visible_effects(implementation) | visible_effects(original.jaxpr)
    return original.jaxpr.out_avals, effects


def _lower(ctx: Any, *args: Any, implementation: ClosedJaxpr, original: _Original) -> Any:
    chosen = original.choose(implementation, ctx.platforms or ctx.module_context.platforms)

    def run(*inputs: Any) -> Any:
        # If a callback's results are exactly a loop's state, XLA takes that state for a
        # constant and runs the callback once. The barrier stands between the two.
        return jax.lax.optimization_barrier(evaluate(chosen, *inputs))

    return mlir.lower_fun(run, multiple_results=True)(ctx, *args)


def _jvp(primals: Any, tangents: Any, *, implementation: ClosedJaxpr, original: _Original) -> Any:
    jaxpr = original.differentiable(tuple(type(t) is not ad.Zero for t in tangents))
    return jvp_keeping_zeros(partial(evaluate, jaxpr), primals, tangents)


def _transpose(
    cotangents: Any, *args: Any, implementation: ClosedJaxpr, original: _Original
) -> list[Any]:
    linear = [position for position, x in enumerate(args) if ad.is_undefined_primal(x)]

    def of_linear(*values: Any) -> Any:
        given = dict(zip(linear, values, strict=True))
        return original.run(*(given.get(position, x) for position, x in enumerate(args)))

    transposed = jax.linear_transpose(of_linear, *(args[position].aval for position in linear))
    results = dict(
        zip(linear, transposed(list(map(ad.instantiate_zeros, cotangents))), strict=True)
    )
    return [results.get(position) for position in range(len(args))]


def _batch(axis: Any, args: Any, dims: Any, **params: Any) -> Any:
    original: _Original = params["original"]
    # With effects, it may hold a collective over this axis even if no operand is mapped.
    if all(dim is None for dim in dims) and not original.jaxpr.effects:
        outputs = offload_p.bind(*args, **params)
        return outputs, [None] * len(outputs)
    function, out_dims = original.batched(axis, args, dims)
    return function(*args), out_dims


offload_p = Primitive("offload")
offload_p.multiple_results = True
offload_p.def_impl(_run)
offload_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(offload_p, _lower)
ad.primitive_jvps[offload_p] = _jvp
ad.primitive_transposes[offload_p] = _transpose
batching.fancy_primitive_batchers[offload_p] = _batch
