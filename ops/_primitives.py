"""The `corner_pool` primitive, and the three that make up its derivatives.

A primitive stays one equation in a jaxpr, picks its scan once the platform is known, and, unlike
`custom_vjp`, supports forward mode. Given the winners, `spread` and `collect` are linear and each
other's transpose, so derivatives of every order follow.
"""

from functools import partial
from typing import Any

import numpy as np
from jax import Array, export
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla

from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short

from . import _kernels
from ._lowering import lower_linear, lower_pool, lower_winners


def _define(name: str, *, boolean: bool = False) -> Primitive:
    """A primitive whose operands and result share one shape and sharding."""
    primitive = Primitive(name)
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(partial(_result_type, boolean))
    batching.fancy_primitive_batchers[primitive] = partial(_batch, primitive)
    return primitive


def _result_type(boolean: bool, x: ShapedArray, *_: ShapedArray, axis: int, **params: str) -> Any:
    if x.sharding.spec.partitions[axis] is not None:
        raise GraphError(
            f"Pooling to the {params['direction']} runs along axis {axis}, which is sharded in "
            f"{x.str_short()}. Use jax.sharding.reshard to shard the batch or channels instead."
        )
    # Only the linear primitives, which have no tie rule, may work on partial sums.
    if x.sharding.spec.unreduced and "ties" in params:
        raise GraphError(
            f"Pooling needs whole values, but each device holds a partial sum of {x.str_short()}. "
            "Use jax.sharding.reshard to finish the sum first."
        )
    if params.get("method") in ("associative", "tiled") and export.is_symbolic_dim(x.shape[axis]):
        raise GraphError(
            f"At {short(current_line())}, method {params['method']!r} must know the length of axis "
            f"{axis}, which is symbolic in {x.str_short()}. Use method 'auto' or 'sequential'."
        )
    return x.update(dtype=np.dtype(bool), weak_type=False) if boolean else x


def _batch(
    primitive: Primitive, mapped: Any, operands: list[Array], dims: list[int | None], **params: Any
) -> tuple[Array, int | None]:
    if all(d is None for d in dims):
        return primitive.bind(*operands, **params), None
    operands = [
        batching.bdim_at_front(x, d, mapped.size, mapped.explicit_mesh_axis)
        for x, d in zip(operands, dims, strict=True)
    ]
    return primitive.bind(*operands, **params | {"axis": params["axis"] + 1}), 0


def _pool_tangent(
    tangent: Array, pooled: Array, x: Array, *, ties: str, method: str, **where: Any
) -> Any:
    winners = _winners_p.bind(x, pooled, ties=ties, **where)
    return _spread_p.bind(tangent, winners, method=method, **where)


def _define_linear(primitive: Primitive, transposed: Primitive) -> None:
    def transpose(cotangent: Any, _: Any, winners: Array, **params: Any) -> list[Any]:
        if isinstance(cotangent, ad.Zero):
            return [None, None]
        return [transposed.bind(cotangent, winners, **params), None]

    ad.defjvp(primitive, lambda t, _, winners, **params: primitive.bind(t, winners, **params), None)
    ad.primitive_transposes[primitive] = transpose


corner_pool_p = _define("corner_pool")
_winners_p = _define("corner_pool_winners", boolean=True)
_spread_p = _define("corner_pool_spread")
_collect_p = _define("corner_pool_collect")

lower_pool(corner_pool_p)
lower_winners(_winners_p)
lower_linear(_spread_p, _kernels.spread)
lower_linear(_collect_p, _kernels.collect)

ad.defjvp2(corner_pool_p, _pool_tangent)
ad.defjvp(_winners_p, None, None)
_define_linear(_spread_p, _collect_p)
_define_linear(_collect_p, _spread_p)
