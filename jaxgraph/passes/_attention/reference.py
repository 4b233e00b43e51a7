"""Standard attention in plain JAX, on arrays that are arranged as cuDNN's kernel takes them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxgraph._core.call import Call, Flat, Target
from jaxgraph._jax.meshes import on_automatic_axes
from jaxgraph.partition.backends._cudnn import with_terms
from jaxgraph.passes._blocks.callee import Blocked
from jaxgraph.passes._blocks.tiling import as_band


@jax.custom_jvp
def _softmax_in_factors(logits: Any) -> tuple[Any, Any]:
    """Exponentials, and for each row a factor that makes them a softmax. Only use their product."""
    e = jnp.exp(logits - logits.max(-1, keepdims=True))
    return e, 1 / e.sum(-1, keepdims=True)


def _factors_jvp(primals: Any, tangents: Any) -> Any:
    # The factor is held constant, so that the backward pass does not need the result.
    e, share = _softmax_in_factors(*primals)
    (slope,) = tangents
    slope = e * (slope - share * (e * slope).sum(-1, keepdims=True))
    return (e, share), (slope, SymbolicZero(jax.typeof(share)))


_softmax_in_factors.defjvp(_factors_jvp, symbolic_zeros=True)


@dataclasses.dataclass(frozen=True)
class PlainAttention:
    scale: float
    fills: tuple[float | None, ...]
    """For each term, as `with_terms` takes them."""
    band: tuple[int, float] | None
    """The width and the fill of a constant mask that stands for all terms."""
    precisions: tuple[Any, ...]
    dtype: Any

    def __call__(self, terms: Sequence[Any], q: Any, k: Any, v: Any) -> Any:
        q, k, v = jnp.moveaxis(q, -4, -2), jnp.moveaxis(k, -3, -2), jnp.moveaxis(v, -3, -2)
        wide = jnp.promote_types(q.dtype, jnp.float32)
        logits = with_terms(self._matmul(q, k, -1, wide) * self.scale, terms, self.fills)
        if self.band:
            (width, fill), shape = self.band, logits.shape[-2:]
            distance = lax.broadcasted_iota("int32", shape, 0) - lax.broadcasted_iota(
                "int32", shape, 1
            )
            shows = (distance >= 0) & (distance < width) if width < shape[0] else distance >= 0
            logits = with_terms(logits, [as_band(shows, width)], [fill])
        e, share = _softmax_in_factors(logits)
        if v.dtype == wide == self.dtype:  # Dividing afterwards spares a pass over the weights.
            result = self._matmul(e, v, -2, wide) * share
        else:
            result = self._matmul((e * share).astype(v.dtype), v, -2, self.dtype)
        return jnp.moveaxis(result, -2, -4)

    @property
    def is_streamed(self) -> bool:
        """Whether XLA's CPU backend can run it in one kernel, which never holds the scores."""
        has_defaults = self.dtype == jnp.float32 and not any(self.precisions)
        # JAX 0.10 has such a kernel too, at half the speed of blocks.
        return has_defaults and not (self.fills or self.band) and jax.__version_info__ >= (0, 12)

    def _matmul(self, rows: Any, other: Any, summed: int, dtype: Any) -> Any:
        batch = tuple(range(other.ndim - 2))
        numbers = (((rows.ndim - 1,), (other.ndim + summed,)), (batch, batch))
        return lax.dot_general(rows, other, numbers, self.precisions[summed == -2], dtype)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Streamed(Blocked):
    """On one CPU, XLA's own kernel for the forward pass is faster than any loop over blocks."""

    scale: float = 1.0

    def implementation(self, call: Call, target: Target) -> Flat:
        if not target.is_only("cpu") or target.shards > 1:
            return super().implementation(call, target)
        return on_automatic_axes(self._streamed, call.reference.jaxpr.outvars)

    def _streamed(self, q: Any, k: Any, v: Any) -> list[Any]:
        # XLA knows this spelling, with three axes.
        *batch, tokens, heads, group, _ = q.shape
        q, k, v = jnp.moveaxis(q, -4, -2), jnp.moveaxis(k, -3, -2), jnp.moveaxis(v, -3, -2)
        q, k, v = (x.reshape(math.prod(batch) * heads, -1, x.shape[-1]) for x in (q, k, v))
        logits = q @ k.mT * self.scale
        e = jnp.exp(logits - logits.max(-1, keepdims=True))
        result = (e / e.sum(-1, keepdims=True) @ v).reshape(*batch, heads, group, tokens, -1)
        return [jnp.moveaxis(result, -2, -4)]
