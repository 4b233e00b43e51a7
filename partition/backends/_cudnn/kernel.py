"""cuDNN's flash attention as three separate calls, for any batch and any sharding.

Queries are [*batch, tokens, key heads, heads in a group, width], and so is the result. Keys and
values are [*batch, tokens, key heads, width]. The log-sum-exp is like the queries, without width.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import NamedSharding, PartitionSpec

from jaxgraph._jax.meshes import NO_MESH

from . import limits

# The most tokens that the kernel takes at a time.
_TILE = 128

_QUERY, _KEY, _ROW = "... t k g w", "... s k w", "... t k g"
_QKV = (_QUERY, _KEY, _KEY)


@dataclasses.dataclass(frozen=True)
class FlashKernel:
    scale: float
    is_causal: bool

    def forward(self, *qkv: Any) -> Sequence[Any]:
        """The result, in a list."""
        return _on_shards(lambda *xs: [self._attend(*xs)], _QKV, [_QUERY], qkv)

    def forward_saving(self, *qkv: Any) -> Sequence[Any]:
        """The result, and the log-sum-exp of each row."""
        return _on_shards(self._forward_saving, _QKV, [_QUERY, _ROW], qkv)

    def backward(self, *arrays: Any) -> Sequence[Any]:
        """The three gradients, from the operands, both results above, and a cotangent."""
        return _on_shards(
            partial(_pruned, self._backward), [*_QKV, _QUERY, _ROW, _QUERY], _QKV, arrays
        )

    def _attend(self, q: Any, k: Any, v: Any) -> Any:
        # Never pass `mask`: JAX adds it to the scores as a finite bias, which a low score beats.
        # A causal mask is a selection inside the kernel.
        options: dict[str, Any] = {"scale": self.scale, "is_causal": self.is_causal}
        if not self.is_causal and (q.shape[1] % _TILE or k.shape[1] % _TILE):
            # With no mask, the backward kernel can score the padding of its last tile as 0.
            # Beside scores below -88 that overflows, and the gradient is NaN.
            options["query_seq_lengths"] = jnp.full(len(q), q.shape[1], jnp.int32)
            options["key_value_seq_lengths"] = jnp.full(len(k), k.shape[1], jnp.int32)
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **options)

    def _forward_saving(self, q: Any, k: Any, v: Any) -> list[Any]:
        # `return_residual` would round the log-sum-exp to half precision.
        result, pull_back = jax.vjp(self._attend, q, k, v)
        leaves = jax.tree.leaves(pull_back)
        places = _places_of_saved(leaves, q, k, v)
        return [result, leaves[places[1]].mT if places else no_log_sum_exp(q)]

    def _backward(self, q: Any, k: Any, v: Any, result: Any, rows: Any, cotangent: Any) -> Any:
        # JAX offers the backward kernel only through a VJP. Given what the real forward pass
        # saved, this one's is dead code.
        leaves, structure = jax.tree.flatten(jax.vjp(self._attend, q, k, v)[1])
        if places := _places_of_saved(leaves, q, k, v):
            leaves[places[0]], leaves[places[1]] = result, rows.mT
        return jax.tree.unflatten(structure, leaves)(cotangent)


def is_installed() -> bool:
    x = jax.ShapeDtypeStruct((1, 2, 1, 8), jnp.bfloat16)
    try:
        jax.eval_shape(partial(jax.nn.dot_product_attention, implementation="cudnn"), x, x, x)
    except RuntimeError:
        return False
    return True


def no_log_sum_exp(q: Any) -> Any:
    """Stands where none was computed. A kernel that read it would overflow, not be a little off."""
    return jnp.full_like(q[..., 0], jnp.finfo(jnp.float32).min, jnp.float32)


def _places_of_saved(leaves: Sequence[Any], *qkv: Any) -> list[int] | None:
    """Where a VJP holds the result and the log-sum-exp. If unclear, both are computed again."""
    q = qkv[0]
    batch, tokens, heads, _ = q.shape
    made = [
        place
        for place, x in enumerate(leaves)
        if x.size and x.dtype != jnp.int32 and not any(x is y for y in qkv)
    ]
    made.sort(key=lambda i: -leaves[i].ndim)
    expected = [(q.shape, q.dtype), ((batch, heads, tokens), jnp.float32)]
    return made if [(leaves[i].shape, leaves[i].dtype) for i in made] == expected else None


def _pruned(function: Callable[..., Any], *arrays: Any) -> Sequence[Any]:
    """Calls the function, without its dead code."""
    traced = jax.make_jaxpr(function)(*arrays)
    live, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    return jax.core.eval_jaxpr(live, traced.consts, *arrays)


def _on_shards(
    call: Callable[..., Any], takes: Sequence[str], gives: Sequence[str], arrays: Sequence[Any]
) -> Sequence[Any]:
    """Each device runs its own examples and key heads.

    JAX's rule for the kernel raises unless queries, keys and values happen to be split alike.
    """
    batch_rank = arrays[0].ndim - 4

    def local(*shards: Any) -> tuple[Any, ...]:
        q, k = (x.shape for x in shards[:2])
        shapes = {_QUERY: q, _KEY: k, _ROW: q[:-1]}
        examples, heads = math.prod(q[:-4]), q[-3] * q[-2]
        as_cudnn = {_QUERY: (q[-4], heads, q[-1]), _KEY: k[-3:], _ROW: (q[-4], heads)}
        flat = [x.reshape(examples, *as_cudnn[kind]) for x, kind in zip(shards, takes, strict=True)]
        starts = range(0, examples, limits.GRID_LIMIT)
        runs = [call(*(x[start : start + limits.GRID_LIMIT] for x in flat)) for start in starts]
        results = map(jnp.concatenate, zip(*runs, strict=True))
        return tuple(y.reshape(shapes[kind]) for y, kind in zip(results, gives, strict=True))

    def shardings(kinds: Sequence[str], mesh: Any, q: Any) -> tuple[NamedSharding, ...]:
        spec = [*q.sharding.spec, *[None] * q.ndim]
        kept = PartitionSpec(*spec[:batch_rank], None, spec[batch_rank + 1])
        return (NamedSharding(mesh, kept),) * len(kinds)

    def partition(mesh: Any, given: Any, _: Any) -> Any:
        def off_mesh(*shards: Any) -> Any:  # XLA could not run the constraints of Explicit axes.
            with jax.sharding.use_abstract_mesh(NO_MESH):
                return local(*shards)

        return mesh, off_mesh, shardings(gives, mesh, given[0]), shardings(takes, mesh, given[0])

    sharded: Any = custom_partitioning(local)
    sharded.def_partition(
        partition=partition,
        infer_sharding_from_operands=lambda mesh, given, _: shardings(gives, mesh, given[0]),
        sharding_rule=f"{', '.join(takes)} -> {', '.join(gives)}",
        need_replication_factors=("t", "g", "w", "s"),
    )
    return sharded(*arrays)
