"""A primitive that runs a GPU kernel where it can, and plain JAX for all that the kernel lacks.

cuDNN has a forward and a backward pass, but no forward mode and no second derivative.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_KERNEL_PLATFORMS = ("cuda",)
_Function = Callable[..., Sequence[Any]]


@dataclasses.dataclass(frozen=True, repr=False)
class _Step:
    plain: _Function
    kernel: _Function
    # 0 for the function, 1 for its tangent, 2 for its cotangents.
    order: int

    def __repr__(self) -> str:
        return ("<forward>", "<tangent>", "<backward>")[self.order]

    def function(self, *, use_kernel: bool = False) -> _Function:
        function = self.kernel if use_kernel and self.order != 1 else self.plain
        if self.order == 0:
            return function
        if self.order == 1:
            return lambda *xs: jax.jvp(function, xs[: len(xs) // 2], xs[len(xs) // 2 :])[1]
        return lambda *xs: jax.vjp(function, *xs[:-1])[1]([xs[-1]])


def shortcut(plain: Callable[..., Any], kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Both take floating arrays, and return one of the type of the first."""
    step = _Step(lambda *xs: [plain(*xs)], lambda *xs: [kernel(*xs)], 0)
    return lambda *arrays: shortcut_p.bind(*arrays, step=step)[0]


def _abstract_eval(*avals: Any, step: _Step) -> list[Any]:
    return [aval.update(weak_type=False) for aval in avals[: -1 if step.order == 2 else 1]]


def _eager(*arrays: Any, step: _Step) -> Any:
    with jax.disable_jit(False):  # Only lowering knows the platform.
        return _jitted(*arrays, step=step)


@partial(jax.jit, static_argnames="step")
def _jitted(*arrays: Any, step: _Step) -> Any:
    return shortcut_p.bind(*arrays, step=step)


def _lower(ctx: Any, *args: Any, step: _Step) -> Any:
    platforms = ctx.platforms or ctx.module_context.platforms
    function = step.function(use_kernel=all(name in _KERNEL_PLATFORMS for name in platforms))
    return mlir.lower_fun(function, multiple_results=True)(ctx, *args)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, step: _Step) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    if step.order:
        return jax.jvp(step.function(), tuple(primals), tangents)
    results = shortcut_p.bind(*primals, step=step)
    return results, shortcut_p.bind(*primals, *tangents, step=dataclasses.replace(step, order=1))


def _transpose(cotangents: Sequence[Any], *args: Any, step: _Step) -> list[Any]:
    primals, tangents = args[: len(args) // 2], args[len(args) // 2 :]
    cotangent = ad.instantiate_zeros(cotangents[0])
    results = shortcut_p.bind(*primals, cotangent, step=dataclasses.replace(step, order=2))
    wanted = zip(results, map(ad.is_undefined_primal, tangents), strict=True)
    return [None] * len(primals) + [result if is_wanted else None for result, is_wanted in wanted]


def _batch(args: Sequence[Any], axes: Sequence[int | None], *, step: _Step) -> Any:
    results = jax.vmap(step.function(), tuple(axes))(*args)
    return results, [0] * len(results)


shortcut_p = Primitive("flash_attention")
shortcut_p.multiple_results = True
shortcut_p.def_impl(_eager)
shortcut_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(shortcut_p, _lower)
ad.primitive_jvps[shortcut_p] = _jvp
ad.primitive_transposes[shortcut_p] = _transpose
batching.primitive_batchers[shortcut_p] = _batch
