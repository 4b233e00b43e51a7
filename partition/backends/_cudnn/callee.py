"""A call that runs cuDNN's attention where it can, and plain JAX for all that cuDNN lacks.

cuDNN has a forward and a backward pass, but no forward mode and no second derivative.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxgraph._core.call import Call, Callee, Flat, Target
from jaxgraph._jax.interpreter import evaluate
from jaxgraph._jax.tracing import of_some
from jaxgraph._jax.types import varying_like

from . import limits
from .kernel import no_log_sum_exp
from .masks import MaskedKernel


@dataclass(frozen=True, eq=False, repr=False)
class FlashAttention(Callee):
    """Every kind takes the masks and biases, and then queries, keys and values.

    "forward" gives the result, and "saving" the log-sum-exp too. "tangent" and "backward" take
    those two as well, and then the tangents of the `varying` operands, or the result's cotangent.
    """

    maker = "attention"

    # Of the list of masks and biases, queries, keys and values, for any number of batch axes.
    plain: Callable[..., Any]
    kernel: MaskedKernel
    kind: Literal["forward", "saving", "tangent", "backward"] = "forward"
    varying: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return f"<flash attention, {self.kind}>"

    def __call__(self, *operands: Any) -> list[Any]:
        types = [jax.typeof(x) for x in operands]
        terms = [aval.shape for aval in types[: self._count - 3]]
        has_kernel = (
            self.kind != "tangent"
            and all(map(limits.takes, types))
            and not (
                min(self.varying, default=len(terms)) < len(terms)
                and limits.bias_gradient_obstacle(terms)
            )
        )
        kernel = jax.make_jaxpr(self._run_checked)(*types) if has_kernel else None
        return Call(self, jax.make_jaxpr(self._run_plain)(*types), kernel)(*operands)

    def saving(self, *operands: Any) -> list[Any]:
        return replace(self, kind="saving")(*operands)

    def backward(self, varying: Sequence[int], *arrays: Any) -> list[Any]:
        return replace(self, kind="backward", varying=tuple(varying))(*arrays)

    def implementation(self, call: Call, target: Target) -> Flat:
        width = call.reference.in_avals[self._count - 1].shape[-1]
        if call.kernel is not None and limits.runs_on(target, width):
            return partial(evaluate, call.kernel)
        return call.run_reference

    def scratch_bytes(self, call: Call, platform: str) -> int | None:
        if call.kernel is None or platform != "gpu":
            return None
        # The backward kernel sums the queries' gradient in float32.
        return 4 * call.reference.in_avals[self._count - 3].size * (self.kind == "backward")

    def jvp(self, call: Call, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        if self.kind in ("tangent", "backward"):
            return super().jvp(call, primals, tangents)
        saved = self.saving(*primals)
        # Only the kernel reads the log-sum-exp, and no derivative is taken through the kernel.
        slopes = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in saved]
        if given := {place: x for place, x in enumerate(tangents) if type(x) is not ad.Zero}:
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
        terms = range(self._count - 3)
        if self.varying and all(dim is None for dim in dims[: self._count]):
            # A Jacobian: all of its rows can share the same weights.
            return super().batch(call, axis, operands, dims)
        # The mapped axis becomes one more axis of the batch, which a mask need not have.
        arrays = list(jax.vmap(lambda *xs: xs, tuple(dims))(*operands))
        for place in terms:
            if dims[place] is None and place not in self.varying:
                arrays[place] = jnp.expand_dims(operands[place], 0)
        results = self(*arrays)
        return results, [0] * len(results)

    @property
    def _count(self) -> int:
        """Of the operands that every kind takes."""
        return len(self.kernel.fills) + 3

    def _run_plain(self, *arrays: Any) -> list[Any]:
        """It reads nothing that "saving" gave, so it may follow either implementation."""
        operands, linear = arrays[: self._count], arrays[self._count + 2 :]

        def plain(*operands: Any) -> Any:
            return self.plain(operands[:-3], *operands[-3:])

        if self.kind in ("forward", "saving"):
            result = plain(*operands)
            rows = varying_like(no_log_sum_exp(result.shape[:-1]), jax.typeof(result))
            return [result] if self.kind == "forward" else [result, rows]
        function = of_some(plain, operands, self.varying)
        primals = tuple(operands[place] for place in self.varying)
        if self.kind == "tangent":
            return [jax.jvp(function, primals, linear)[1]]
        return list(jax.vjp(function, *primals)[1](*linear))

    def _run_checked(self, *arrays: Any) -> Sequence[Any]:
        if (is_exact := self.kernel.is_exact(*arrays[: self._count])) is None:
            return self._run_kernel(*arrays)
        return jax.lax.cond(is_exact, self._run_kernel, self._run_plain, *arrays)

    def _run_kernel(self, *arrays: Any) -> list[Any]:
        if self.kind == "backward":
            return self.kernel.backward(self.varying, *arrays)
        return self.kernel.forward(*arrays, is_saving=self.kind == "saving")
