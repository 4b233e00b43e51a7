"""Giving the kernel masks and biases that arrive as data, with the result that plain JAX has.

A term is [*batch, key heads, heads in a group, queries, keys], with any of those of length one.
cuDNN adds a mask to the scores. That is not what `where` does to a row with no key left, so such
rows are mended outside the kernel. What cannot be mended is checked for when the program runs.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgraph._jax.tracing import of_some

from .kernel import FlashKernel

# No model's scores come near a fill as low as this.
_LOW_FILL = -9e8
# Beside a lower bias, float32 keeps too little of a score.
_LOWEST_BIAS = -1e5


def with_terms(scores: Any, terms: Sequence[Any], fills: Sequence[float | None]) -> Any:
    """Applies each in turn: a mask puts its fill where it is false, and a bias, with none, adds."""
    for term, fill in zip(terms, fills, strict=True):
        if fill is None:
            scores = scores + term.astype(scores.dtype)
        else:
            is_finite = fill >= float(jnp.finfo(scores.dtype).min)
            scores = jnp.where(term, scores, fill if is_finite else -jnp.inf)
    return scores


@dataclasses.dataclass(frozen=True)
class MaskedKernel:
    """Its functions take the terms, and then queries, keys and values."""

    kernel: FlashKernel
    fills: tuple[float | None, ...] = ()

    def forward(self, *operands: Any, is_saving: bool) -> list[Any]:
        *terms, q, k, v = operands
        result, *rows = self.kernel.forward(q, k, v, *self._mask(terms, q, k), is_saving=is_saving)
        return [self._mended(terms, result, v), *rows]

    def backward(self, varying: Sequence[int], *arrays: Any) -> list[Any]:
        """The gradients of these operands, from all of them, both results and a cotangent."""
        *terms, q, k, v, result, rows, cotangent = arrays
        biases = [place for place in varying if place < len(terms)]
        mask_of = of_some(
            lambda *xs: self._mask(xs, q, k, for_each_head=bool(biases)), terms, biases
        )
        if biases:
            mask, to_biases = jax.vjp(mask_of, *(terms[place] for place in biases))
        else:
            mask, to_biases = mask_of(), lambda _: ()
        of_empty_rows = None
        if self._mends_rows:
            _, pull_back = jax.vjp(functools.partial(self._mended, terms), result, v)
            cotangent, of_empty_rows = pull_back(cotangent)
        dq, dk, dv, *dmask = self.kernel.backward(
            result, rows, cotangent, q, k, v, *mask, has_bias_gradient=bool(biases)
        )
        gradients = dict(
            enumerate([dq, dk, dv if of_empty_rows is None else dv + of_empty_rows], len(terms))
        )
        gradients.update(zip(biases, to_biases(dmask), strict=True))
        return [gradients[place] for place in varying]

    def is_exact(self, *operands: Any) -> Any:
        """Whether the kernel gives plain JAX's result for these arrays. None if it always does."""
        *terms, q, k, _ = operands
        if not terms:
            return None
        fill = max([x for x in self.fills if x is not None], default=-math.inf)
        # In float16, cuDNN's own mask is not much lower than a score can be.
        fill = max(fill, float(jnp.finfo(q.dtype).min) / 2)
        checks: list[Any] = []
        if fill > _LOW_FILL:
            lengths = (jnp.linalg.norm(x.astype(jnp.float32), axis=-1).max() for x in (q, k))
            checks.append(self.kernel.scale * math.prod(lengths) < -fill / 5)
        if not self._mends_rows:
            shown = jnp.where(self._shows(terms), self._bias(terms), -jnp.inf).max(-1)
            checks.append((shown > max(fill / 2, _LOWEST_BIAS)).all())
        return functools.reduce(jnp.logical_and, checks) if checks else None

    @property
    def _mends_rows(self) -> bool:
        """With one fill and no bias, a row with no key left is the mean of the values."""
        return len(set(self.fills)) == 1 and None not in self.fills

    def _shows(self, terms: Sequence[Any]) -> Any:
        masks = (x for x, fill in zip(terms, self.fills, strict=True) if fill is not None)
        return functools.reduce(jnp.logical_and, masks, jnp.ones((), bool))

    def _bias(self, terms: Sequence[Any]) -> Any:
        return with_terms(jnp.zeros((), jnp.float32), terms, self.fills)

    def _mask(self, terms: Sequence[Any], q: Any, k: Any, for_each_head: bool = False) -> list[Any]:
        """All terms as one, in a list, with a key left in every row."""
        if not terms:
            return []
        if self._mends_rows:
            mask = (shows := self._shows(terms)) | ~shows.any(-1, keepdims=True)
        else:
            # Shifted so that the keys which have weight lose least to half precision.
            bias = self._bias(terms)
            bias -= lax.stop_gradient(bias.max(-1, keepdims=True))
            mask = jnp.maximum(bias, max(float(jnp.finfo(q.dtype).min) / 2, -(2.0**41))).astype(
                q.dtype
            )
        *batch, queries, heads, group, _ = q.shape
        examples = batch if math.prod(mask.shape[:-4]) > 1 else [1] * len(batch)
        all_heads = (heads, group) if for_each_head or math.prod(mask.shape[-4:-2]) > 1 else (1, 1)
        return [jnp.broadcast_to(mask, (*examples, *all_heads, queries, k.shape[-3]))]

    def _mended(self, terms: Sequence[Any], result: Any, v: Any) -> Any:
        if not self._mends_rows:
            return result
        is_empty = jnp.moveaxis(~self._shows(terms).any(-1), -1, -3)[..., None]
        mean = v.astype(jnp.float32).mean(-3, keepdims=True)[..., None, :]
        # With a fill of minus infinity, such a row is NaN.
        weight = jnp.where(is_empty, math.nan if self.fills[0] == -math.inf else 1.0, 0.0)
        return jnp.where(is_empty, (weight * mean).astype(result.dtype), result)
