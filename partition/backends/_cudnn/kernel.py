"""cuDNN's flash attention as separate forward and backward calls, for any batch and any sharding.

Queries are [*batch, tokens, key heads, heads in a group, width], and so is the result. Keys and
values are [*batch, tokens, key heads, width]. The log-sum-exp is like the queries, without width.
A mask or bias is [*batch, key heads, heads in a group, queries, keys]. It has all of the batch or
none, and all heads or one.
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

from jaxgraph._jax.meshes import NO_MESH, axes_of

from . import limits

# The most tokens that the kernel takes at a time.
_TILE = 128

# The axes of each kind of array. "." is the batch.
_QUERY, _KEY, _ROW = ".tkgw", ".skw", ".tkg"
_QKV = (_QUERY, _KEY, _KEY)


@dataclasses.dataclass(frozen=True)
class FlashKernel:
    scale: float
    is_causal: bool
    window: int | None = None
    """How many keys a causal query sees, with its own."""

    def forward(self, q: Any, k: Any, v: Any, *mask: Any, is_saving: bool) -> Sequence[Any]:
        """The result, and if it is saving, the log-sum-exp of each row."""
        kinds, squeezed = _squeezed(q, mask)
        call = self._forward_saving if is_saving else lambda *xs: [self._attend(*xs)]
        gives = [_QUERY, _ROW][: 1 + is_saving]
        return _on_shards(call, [*_QKV, *kinds], gives, [q, k, v, *squeezed])

    def backward(
        self, result: Any, rows: Any, cotangent: Any, *operands: Any, has_bias_gradient: bool
    ) -> list[Any]:
        """The gradients of queries, keys and values, and of the bias if that is asked for."""
        qkv, mask = operands[:3], operands[3:]
        kinds, squeezed = _squeezed(result, mask)
        gives = [*_QKV, *kinds][: 3 + has_bias_gradient]
        call = partial(_pruned, lambda *xs: self._backward(len(gives), *xs))
        takes = [_QUERY, _ROW, _QUERY, *_QKV, *kinds]
        gradients = _on_shards(call, takes, gives, [result, rows, cotangent, *qkv, *squeezed])
        return [y.reshape(x.shape) for y, x in zip(gradients, operands, strict=False)]

    def _attend(self, q: Any, k: Any, v: Any, mask: Any = None) -> Any:
        options: dict[str, Any] = {"scale": self.scale, "is_causal": self.is_causal}
        if self.window:
            options["local_window_size"] = (self.window - 1, 0)
        if mask is not None:
            options["mask" if mask.dtype == jnp.bool_ else "bias"] = mask
        if not self.is_causal and (q.shape[1] % _TILE or k.shape[1] % _TILE):
            # With no mask, the backward kernel can score the padding of its last tile as 0.
            # Beside scores below -88 that overflows, and the gradient is NaN.
            options["query_seq_lengths"] = jnp.full(len(q), q.shape[1], jnp.int32)
            options["key_value_seq_lengths"] = jnp.full(len(k), k.shape[1], jnp.int32)
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **options)

    def _forward_saving(self, q: Any, k: Any, v: Any, *mask: Any) -> list[Any]:
        # `return_residual` would round the log-sum-exp to half precision.
        result, pull_back = jax.vjp(lambda *qkv: self._attend(*qkv, *mask), q, k, v)
        leaves = jax.tree.leaves(pull_back)
        places = _places_of_saved(leaves, q, k, v, *mask)
        return [result, leaves[places[1]].mT if places else no_log_sum_exp(q.shape[:-1])]

    def _backward(self, count: int, result: Any, rows: Any, cotangent: Any, *operands: Any) -> Any:
        # JAX offers the backward kernel only through a VJP. Given what the real forward pass
        # saved, this one's is dead code.
        _, pull_back = jax.vjp(lambda *xs: self._attend(*xs, *operands[count:]), *operands[:count])
        leaves, structure = jax.tree.flatten(pull_back)
        if places := _places_of_saved(leaves, *operands):
            leaves[places[0]], leaves[places[1]] = result, rows.mT
        return jax.tree.unflatten(structure, leaves)(cotangent)


def is_installed() -> bool:
    x = jax.ShapeDtypeStruct((1, 2, 1, 8), jnp.bfloat16)
    try:
        jax.eval_shape(partial(jax.nn.dot_product_attention, implementation="cudnn"), x, x, x)
    except RuntimeError:
        return False
    return True


def no_log_sum_exp(shape: Sequence[int]) -> Any:
    """Stands where none was computed. A kernel that read it would overflow, not be a little off."""
    return jnp.full(shape, jnp.finfo(jnp.float32).min, jnp.float32)


def _places_of_saved(leaves: Sequence[Any], *operands: Any) -> list[int] | None:
    """Where a VJP holds the result and the log-sum-exp. If unclear, both are computed again."""
    q = operands[0]
    batch, tokens, heads, _ = q.shape
    made = [(place, x) for place, x in enumerate(leaves) if not any(x is y for y in operands)]
    places = [
        [place for place, x in made if (x.shape, x.dtype) == expected]
        for expected in ((q.shape, q.dtype), ((batch, heads, tokens), jnp.float32))
    ]
    return [found[0] for found in places] if all(len(found) == 1 for found in places) else None


def _pruned(function: Callable[..., Any], *arrays: Any) -> Sequence[Any]:
    """Calls the function, without its dead code."""
    traced = jax.make_jaxpr(function)(*arrays)
    live, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    return jax.core.eval_jaxpr(live, traced.consts, *arrays)


def _squeezed(q: Any, masks: Sequence[Any]) -> tuple[list[str], list[Any]]:
    """The kind of the mask, if there is one, and the mask without the axes that it lacks."""
    kinds, arrays = [], []
    for mask in masks:
        has_batch = math.prod(mask.shape[:-4]) > 1
        has_heads = mask.shape[-4:-2] == q.shape[-3:-1]
        kinds.append("." * has_batch + "kg" * has_heads + "ts")
        arrays.append(
            mask.reshape(mask.shape[:-4] * has_batch + mask.shape[-4 if has_heads else -2 :])
        )
    return kinds, arrays


def _on_shards(
    call: Callable[..., Any], takes: Sequence[str], gives: Sequence[str], arrays: Sequence[Any]
) -> Sequence[Any]:
    """Each device runs its own examples and key heads. The first array is like the queries.

    JAX's rule for the kernel raises unless queries, keys and values happen to be split alike.
    """
    batch = [f"b{place}" for place in range(arrays[0].ndim - 4)]

    def names(kind: str) -> list[str]:
        return [name for letter in kind for name in (batch if letter == "." else [letter])]

    def local(*shards: Any) -> tuple[Any, ...]:
        sizes: dict[str, int] = {}
        for shard, kind in zip(shards, takes, strict=True):
            sizes.update(zip(names(kind), shard.shape, strict=True))
        examples = math.prod(sizes[name] for name in batch)

        def as_cudnn(x: Any, kind: str, start: int) -> Any:
            heads = math.prod(sizes[name] for name in "kg" if name in kind)
            if kind.endswith("ts"):
                x = x.reshape(-1, heads, sizes["t"], sizes["s"])
            else:
                x = x.reshape(examples, sizes[kind[1]], heads, *[sizes["w"]] * ("w" in kind))
            return x[start : start + limits.GRID_LIMIT] if "." in kind else x

        starts = range(0, examples, limits.GRID_LIMIT)
        runs = [call(*map(partial(as_cudnn, start=at), shards, takes)) for at in starts]
        return tuple(
            (jnp.concatenate(parts) if "." in kind else sum(parts[1:], parts[0])).reshape(
                [sizes[name] for name in names(kind)]
            )
            for parts, kind in zip(zip(*runs, strict=True), gives, strict=True)
        )

    def split(q: Any) -> dict[str, Any]:
        spec = dict(zip(names(_QUERY), q.sharding.spec, strict=False))
        return {name: spec.get(name) for name in (*batch, "k")}

    def shardings(kinds: Sequence[str], mesh: Any, q: Any) -> tuple[NamedSharding, ...]:
        specs = (PartitionSpec(*map(split(q).get, names(kind))) for kind in kinds)
        return tuple(NamedSharding(mesh, spec) for spec in specs)

    def partition(mesh: Any, given: Any, _: Any) -> Any:
        over_batch = tuple(axis for name in batch for axis in axes_of(split(given[0])[name]))

        def off_mesh(*shards: Any) -> Any:  # XLA could not run the constraints of Explicit axes.
            with jax.sharding.use_abstract_mesh(NO_MESH):
                results = local(*shards)
            pairs = zip(results, gives, strict=True)
            return tuple(y if "." in kind else jax.lax.psum(y, over_batch) for y, kind in pairs)

        return mesh, off_mesh, shardings(gives, mesh, given[0]), shardings(takes, mesh, given[0])

    def rule(kinds: Sequence[str]) -> str:
        return ", ".join(" ".join(names(kind)) for kind in kinds)

    sharded: Any = custom_partitioning(local)
    sharded.def_partition(
        partition=partition,
        infer_sharding_from_operands=lambda mesh, given, _: shardings(gives, mesh, given[0]),
        sharding_rule=f"{rule(takes)} -> {rule(gives)}",
        need_replication_factors=("t", "g", "w", "s"),
    )
    return sharded(*arrays)
