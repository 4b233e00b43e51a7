"""The `corner_pool` primitive, and the two linear primitives that make up its derivatives.

A primitive stays one equation in a jaxpr, picks its scan once the platform is known, and, unlike
`custom_vjp`, supports forward mode. All three take `direction`, `axis` and `method`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from . import _kernels
from ._scans import Scan, associative_scan, tiled_scan

SCANS: dict[str, Scan] = {"associative": associative_scan, "sequential": tiled_scan}


def _define(name: str, kernel: Callable[..., Array]) -> Primitive:
    """A primitive whose operands share a shape, and whose result has the type of the first."""
    primitive = Primitive(name)
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(_result_type)
    batching.primitive_batchers[primitive] = partial(_batch, primitive)
    mlir.register_lowering(primitive, _lowering(kernel, associative_scan))
    mlir.register_lowering(primitive, _lowering(kernel, tiled_scan), platform="cpu")
    return primitive


def _result_type(x: ShapedArray, *_: ShapedArray, **params: Any) -> ShapedArray:
    return x


def _lowering(kernel: Callable[..., Array], default: Scan) -> Any:
    def run(x: Array, *rest: Array, direction: str, axis: int, method: str, **_: str) -> Array:
        if x.size == 0 or x.shape[axis] == 1:
            return x
        scan = default if method == "auto" else SCANS[method]
        return kernel(scan, x, *rest, axis=axis, reverse=_runs_backwards(direction))

    return mlir.lower_fun(run, multiple_results=False)


def _runs_backwards(direction: str) -> bool:
    return direction in ("top", "left")


def _batch(
    primitive: Primitive, operands: list[Array], dims: list[int | None], *, axis: int, **params: str
) -> tuple[Array, int]:
    size = next(x.shape[d] for x, d in zip(operands, dims, strict=True) if d is not None)
    operands = [batching.bdim_at_front(x, d, size) for x, d in zip(operands, dims, strict=True)]
    return primitive.bind(*operands, axis=axis + 1, **params), 0


corner_pool_p = _define("corner_pool", _kernels.running_max)
_spread_p = _define("corner_pool_spread", _kernels.spread)
_collect_p = _define("corner_pool_collect", _kernels.collect)

_find_winners = jax.jit(_kernels.find_winners, static_argnames=("axis", "reverse", "ties"))


def _pool_tangent(tangent: Array, pooled: Array, x: Array, *, ties: str, **params: Any) -> Any:
    reverse = _runs_backwards(params["direction"])
    winners = _find_winners(x, pooled, axis=params["axis"], reverse=reverse, ties=ties)
    return _spread_p.bind(tangent, winners, **params)


def _define_linear(primitive: Primitive, transposed: Primitive) -> None:
    def transpose(cotangent: Any, _: Any, winners: Array, **params: Any) -> list[Any]:
        if isinstance(cotangent, ad.Zero):
            return [None, None]
        return [transposed.bind(cotangent, winners, **params), None]

    ad.defjvp(primitive, lambda t, _, winners, **params: primitive.bind(t, winners, **params), None)
    ad.primitive_transposes[primitive] = transpose


ad.defjvp2(corner_pool_p, _pool_tangent)
_define_linear(_spread_p, _collect_p)
_define_linear(_collect_p, _spread_p)
