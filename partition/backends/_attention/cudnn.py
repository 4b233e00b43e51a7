"""Standard attention through cuDNN's flash attention, once it has passed a trial on this GPU."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgraph._core import Graph, Region
from jaxgraph._transform import transform

from ... import Decline, split
from .._nodes import shape_of
from .axes import Role, flat, having, volume
from .search import Attention
from .shortcut import shortcut
from .standard import as_standard
from .terms import Term
from .tiles import Tile

_HALVES = ("bfloat16", "float16")
_PRESETS = (lax.DotAlgorithmPreset.BF16_BF16_F32, lax.DotAlgorithmPreset.F16_F16_F32)
# Of the norm of a result or a gradient. Rounding to bfloat16 gives about a fifth of it.
_TOLERANCE = 2e-2


def through_cudnn(
    attention: Attention, level: Graph, region: Region
) -> Callable[..., list[Any]] | Decline:
    result = attention.result
    products = [term for term in attention.terms if term.kind == "product"]
    dtypes = {x.value.aval.dtype.name for term in products for x in (term.operands)}
    if len(dtypes) > 1 or dtypes.isdisjoint(_HALVES) or result.value.aval.dtype.name not in dtypes:
        return Decline("its products are not all in bfloat16 or all in float16")
    if not all(map(_has_usual_precision, products)):
        return Decline("it asks for a precision of its own")
    if set(region.outputs) != {result.value}:
        return Decline("a statistic of its rows is needed too")
    if not jax.sharding.get_abstract_mesh().empty:
        return Decline("it runs on a mesh")
    if isinstance(standard := as_standard(attention, level), Decline):
        return standard
    terms = (standard.query, standard.key, standard.value)
    shapes = tuple(map(_shape, terms))
    if shapes[1] != shapes[2]:
        return Decline("its keys and values differ in width")
    kernel = _kernel(shapes, dtypes.pop(), standard.scale, standard.is_causal)
    if isinstance(kernel, Decline):
        return kernel

    def fused(*inputs: Any) -> list[Any]:
        values = dict(zip(region.inputs, inputs, strict=True))
        q, k, v = (Tile.of(values[term.value], term.layout).array for term in terms)
        batch, queries, heads, width = shapes[0]
        q = q.reshape(batch, heads, queries, width).swapaxes(1, 2)
        k, v = (x.reshape(batch, 1, width, -1).transpose(0, 3, 1, 2) for x in (k, v))
        axes = tuple(sorted(flat(result.layout)))
        tile = Tile(kernel(q, k, v).swapaxes(1, 2).reshape([axis.size for axis in axes]), axes)
        return [tile.arranged(result.layout, shape_of(result.value))] * len(region.outputs)

    return fused


def _has_usual_precision(product: Term) -> bool:
    precision = product.node and product.node.params["precision"]
    return precision is None or precision in _PRESETS or type(precision) is tuple


def _shape(term: Term) -> tuple[int, int, int, int]:
    """As [batch, tokens, heads, width]. Each key head counts as an example of the batch."""
    axes = sorted(flat(term.layout))
    queries = having(Role.QUERY, axes)
    tokens = volume(queries[-1:] or having(Role.KEY, axes))
    batch, width = (volume(having(role, axes)) for role in (Role.BATCH, Role.FEATURE))
    return batch, tokens, volume(queries[:-1]), width


def _plain(q: Any, k: Any, v: Any, *, scale: float, is_causal: bool) -> Any:
    scores = scale * jnp.einsum("bqhd,bkd->bhqk", q, k[:, :, 0], preferred_element_type="float32")
    if is_causal:
        scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -jnp.inf)
    return jnp.einsum("bhqk,bkd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v[:, :, 0])


@lru_cache(maxsize=64)
def _kernel(
    shapes: tuple[tuple[int, ...], ...], dtype: str, scale: float, is_causal: bool
) -> Callable[..., Any] | Decline:
    """What cuDNN supports depends on its version and on the GPU, so only a run can tell."""
    settings: dict[str, Any] = {"scale": scale, "is_causal": is_causal}
    plain = transform(partial(_plain, **settings), split("attention", cudnn=False))
    kernel = partial(jax.nn.dot_product_attention, implementation="cudnn", **settings)

    def gap() -> Any:
        seeds = jax.random.split(jax.random.key(0), 4)
        q, k, v, cotangent = map(
            partial(jax.random.normal, dtype=dtype), seeds, (*shapes, shapes[0])
        )
        q, k = (x * (scale**2 * q.shape[-1]) ** -0.25 for x in (q, k))  # for scores near 1
        runs = [jax.vjp(function, q, k, v) for function in (plain, kernel)]
        results = [[y.astype("float32") for y in (x, *back(cotangent))] for x, back in runs]
        gaps = [jnp.linalg.norm(b - a) / jnp.linalg.norm(a) for a, b in zip(*results, strict=True)]
        return jnp.stack(gaps).max()

    try:
        with jax.core.eval_context(), jax.disable_jit(False), jax.transfer_guard("allow"):
            error = float(jax.jit(gap)())
    except Exception as refusal:  # Blocks are always there to fall back on.
        return Decline(f"a trial raised {type(refusal).__name__}: {str(refusal)[:200].rstrip('.')}")
    if not error < _TOLERANCE:
        return Decline(f"a trial on random inputs was off by {error:.2g}")
    return shortcut(plain, kernel)
