"""Steering how XLA infers shardings. These change no value, and are only for use in a lowering."""

import zlib
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir


def without_propagation(x: Any) -> Any:
    """`x`, with no sharding inferred from it or for it."""
    return _hint_p.bind(x)


def sharded_like(x: Any, other: Any) -> Any:
    """`x`, split among devices as `other` is. That is not computed on this account."""
    return _hint_p.bind(x, other)


def _lower(ctx: Any, x: Any, *others: Any) -> Any:
    is_manual = isinstance(ctx.module_context.axis_context, mlir.SPMDAxisContext)
    if is_manual or not jax.config.jax_use_shardy_partitioner:  # type: ignore[attr-defined]
        return [x]
    if not others:
        nowhere = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 0)
        return sdy.PropagationBarrierOp(x, nowhere).results
    # A group may span a program, if its arrays have one shape.
    group = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), zlib.crc32(str(x.type).encode()))
    for value in (x, *others):
        sdy.ShardingGroupOp(value, group)
    return [x]


_hint_p = Primitive("jaxgraph_sharding_hint")
_hint_p.def_abstract_eval(lambda aval, *_: aval)
mlir.register_lowering(_hint_p, _lower)
