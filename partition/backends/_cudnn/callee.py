"""A call that runs cuDNN's attention where it can, and plain JAX for all that cuDNN lacks.

cuDNN has a forward and a backward pass, but no forward mode and no second derivative.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import jax
from jax.interpreters import ad

from jaxgraph._core.call import Call, Callee, Flat, Target
from jaxgraph._jax.interpreter import evaluate
from jaxgraph._jax.tracing import of_some

from . import limits
from .kernel import FlashKernel, no_log_sum_exp


def flash_attention(
    plain: Callable[..., Any], kernel: FlashKernel, constants: Sequence[Any], qkv: Sequence[Any]
) -> Any:
    """`plain(constants, *qkv)`, which the kernel computes from `qkv` alone."""
    return FlashAttention(plain, kernel, len(constants))(*constants, *qkv)[0]


@dataclass(frozen=True, eq=False, repr=False)
class FlashAttention(Callee):
    """Every kind takes the constants, then queries, keys and values.

    "forward" gives the result, and "saving" the log-sum-exp too. "tangent" and "backward" take
    those two as well, and then the tangents of the `varying` operands, or the result's cotangent.
    """

    maker = "attention"

    # Of the list of constants, queries, keys and values.
    plain: Callable[..., Any]
    kernel: FlashKernel
    constants: int
    kind: Literal["forward", "saving", "tangent", "backward"] = "forward"
    # Which of queries, keys and values.
    varying: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return f"<flash attention, {self.kind}>"

    def __call__(self, *operands: Any) -> list[Any]:
        types = [jax.typeof(x) for x in operands]
        has_kernel = self.kind != "tangent" and all(map(limits.takes, types[self.constants :]))
        kernel = jax.make_jaxpr(self._run_kernel)(*types) if has_kernel else None
        return Call(self, jax.make_jaxpr(self._run_plain)(*types), kernel)(*operands)

    def implementation(self, call: Call, target: Target) -> Flat:
        if call.kernel is not None and limits.runs_on(target):
            return partial(evaluate, call.kernel)
        return call.run_reference

    def jvp(self, call: Call, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        if self.kind in ("tangent", "backward"):
            return super().jvp(call, primals, tangents)
        saved = replace(self, kind="saving")(*primals)
        # Only the kernel reads the log-sum-exp, and no derivative is taken through the kernel.
        slopes = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in saved]
        given = {i: x for i, x in enumerate(tangents[self.constants :]) if type(x) is not ad.Zero}
        if given:
            linear = replace(self, kind="tangent", varying=tuple(given))
            (slopes[0],) = linear(*primals, *saved, *given.values())
        count = 2 if self.kind == "saving" else 1
        return saved[:count], slopes[:count]

    def transpose(self, call: Call, cotangents: Sequence[Any], operands: Sequence[Any]) -> Any:
        """The tangent and the backward pass are linear, and each is the transpose of the other."""
        cotangents = list(map(ad.instantiate_zeros, cotangents))
        count = 1 if self.kind == "backward" else len(self.varying)
        known, linear = operands[:-count], operands[-count:]
        other = replace(self, kind="tangent" if self.kind == "backward" else "backward")
        pairs = zip(other(*known, *cotangents), linear, strict=True)
        return [None] * len(known) + [y if ad.is_undefined_primal(x) else None for y, x in pairs]

    def batch(self, call: Call, axis: Any, operands: Sequence[Any], dims: Sequence[Any]) -> Any:
        count = self.constants
        if self.varying and all(dim is None for dim in dims[count : count + 3]):
            # A Jacobian: all of its rows can share the same weights.
            return super().batch(call, axis, operands, dims)
        # The mapped axis becomes one more axis of the batch. Constants are the same all along it.
        constants = [
            x if dim is None else jax.lax.index_in_dim(x, 0, dim, keepdims=False)
            for x, dim in zip(operands[:count], dims, strict=False)
        ]
        arrays = jax.vmap(lambda *xs: xs[count:], tuple(dims))(*operands)
        results = replace(self, plain=jax.vmap(self.plain, (None, 0, 0, 0)))(*constants, *arrays)
        return results, [0] * len(results)

    def _run_plain(self, *operands: Any) -> list[Any]:
        """It reads nothing that "saving" gave, so it may follow either implementation."""
        constants, arrays = list(operands[: self.constants]), operands[self.constants :]
        qkv, linear = arrays[:3], arrays[5:]
        if self.kind in ("forward", "saving"):
            result = self.plain(constants, *qkv)
            return [result] if self.kind == "forward" else [result, no_log_sum_exp(qkv[0])]
        function = of_some(partial(self.plain, constants), qkv, self.varying)
        primals = tuple(qkv[i] for i in self.varying)
        if self.kind == "tangent":
            return [jax.jvp(function, primals, linear)[1]]
        return list(jax.vjp(function, *primals)[1](*linear))

    def _run_kernel(self, *operands: Any) -> Sequence[Any]:
        arrays = operands[self.constants :]
        if self.kind == "backward":
            gradients = self.kernel.backward(*arrays)
            return [gradients[i] for i in self.varying]
        if self.kind == "saving":
            return self.kernel.forward_saving(*arrays)
        return self.kernel.forward(*arrays)
