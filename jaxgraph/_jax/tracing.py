"""Access to JAX's tracing machinery."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import TraceTag, set_current_trace, take_current_trace
from jax.interpreters import ad
from jax.tree_util import Partial


@jax.jit
def _fresh_token() -> Partial:
    return Partial(lambda: None)  # a pytree with no leaves, unequal to every other


def trace_context() -> Hashable:
    """A key that changes with every setting that would make `jax.jit` trace again.

    JAX does not publish that list (64-bit mode, matmul precision, mesh, axis names and more),
    so this asks its cache.
    """
    return jax.tree.structure(_fresh_token.eval_shape())


def is_debugging_numbers() -> bool:
    """Whether JAX raises at the first NaN or infinity."""
    return bool(jax.debug_nans.value or jax.debug_infs.value)


def is_staging() -> bool:
    """Whether operations are being gathered into one program, as under jit but not plain grad."""
    return isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)


def default_platform() -> str:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return str(getattr(device, "platform", device) or jax.default_backend())


def picked(items: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return [items[place] for place in places]


def of_some(
    function: Callable[..., Any], args: Sequence[Any], places: Sequence[int]
) -> Callable[..., Any]:
    """The function of the arguments at these places, with the others fixed."""

    def of_these(*values: Any) -> Any:
        given = dict(zip(places, values, strict=True))
        return function(*(given.get(place, x) for place, x in enumerate(args)))

    return of_these


def jvp_keeping_zeros(
    fn: Callable[..., Sequence[Any]], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """`jax.jvp` with symbolic zeros in and out. A real zero times infinity would be NaN."""
    with take_current_trace() as parent:
        trace = ad.JVPTrace(parent, TraceTag())
        operands = [
            primal if type(tangent) is ad.Zero else ad.JVPTracer(trace, primal, tangent)
            for primal, tangent in zip(primals, tangents, strict=True)
        ]
        with set_current_trace(trace):
            pairs = [trace.to_primal_tangent_pair(out) for out in fn(*operands)]
    return [primal for primal, _ in pairs], [tangent for _, tangent in pairs]


def batched_outputs(
    vmap: Callable[..., Any], fn: Callable[..., Sequence[Any]], args: Sequence[Any]
) -> list[bool]:
    """Which outputs of `fn` vary along the axis that `vmap` maps. Nothing is computed."""
    found: list[bool] = []

    @jax.custom_batching.custom_vmap
    def probe(outputs: list[Any]) -> list[Any]:
        return outputs

    @probe.def_vmap
    def record(size: int, mapped: list[list[bool]], outputs: list[Any]) -> Any:
        found.extend(mapped[0])
        return outputs, mapped[0]

    shapes = jax.eval_shape(vmap(lambda *xs: probe(list(fn(*xs)))), *args)
    return found or [False] * len(shapes)
