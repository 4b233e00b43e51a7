"""`jax.checkpoint`, or a stand-in where XLA would undo it.

On the CPU, JAX 0.10 drops a checkpoint's barrier and then merges the recomputation with the
forward pass. The stand-in makes the recomputation wait for the cotangents. Unlike a
`custom_vjp`, it keeps forward mode.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from .delay import after_cotangents
from .equations import replay
from .tracing import default_platform, jvp_keeping_zeros
from .types import byte_size, varying_axes

Flat = Callable[..., Sequence[Any]]


def uses_stand_in() -> bool:
    return jax.__version_info__ < (0, 11) and default_platform() == "cpu"


def is_stand_in(eqn: JaxprEqn) -> bool:
    """Whether this custom_jvp_call is a checkpoint, whose derivative is that of its body."""
    if eqn.primitive.name != "custom_jvp_call":
        return False
    return eqn.params["call_jaxpr"].jaxpr.debug_info.func_name == "jaxgraph_checkpoint"


def checkpoint(fn: Flat) -> Flat:
    """`fn`, which takes and returns flat arrays, saving only its inputs for the backward pass."""
    if not uses_stand_in():
        return jax.checkpoint(fn)

    @jax.custom_jvp
    def jaxgraph_checkpoint(*inputs: Any) -> list[Any]:
        return list(fn(*inputs))

    @partial(jaxgraph_checkpoint.defjvp, symbolic_zeros=True)
    def call_jvp(inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = tuple(i for i, t in enumerate(tangents) if type(t) is not SymbolicZero)
        operands = [*inputs, *(tangents[i] for i in moving)]
        outputs = jaxgraph_checkpoint(*inputs)
        return outputs, _tangents_of(fn, moving, operands, outputs)

    def dispatch(*inputs: Any) -> Sequence[Any]:
        # Depending on a value that varies over shard_map's axes would make every result vary.
        in_shard_map = any(varying_axes(jax.typeof(x)) for x in inputs)
        return (jax.checkpoint(fn) if in_shard_map else jaxgraph_checkpoint)(*inputs)

    return dispatch


def residual_bytes(eqn: JaxprEqn) -> int:
    """What the equation's own derivative rule saves, besides its operands and results."""

    def residuals(*operands: Any) -> Any:
        return jax.vjp(lambda *xs: replay(eqn, list(xs)), *operands)

    try:
        jaxpr = jax.make_jaxpr(residuals)(*(value.aval for value in eqn.invars)).jaxpr
    except Exception:  # The rule is the user's code, and this is only an estimate.
        return 0
    results = jaxpr.outvars[: len(eqn.outvars)]
    known = set(map(id, (*results, *jaxpr.invars, *jaxpr.constvars)))
    return sum({id(v): byte_size(v) for v in jaxpr.outvars if id(v) not in known}.values())


def _tangents_of(fn: Flat, moving: tuple[int, ...], operands: list[Any], outputs: Any) -> list[Any]:
    """The outputs' tangents, from the inputs followed by the tangents of those at `moving`."""
    nonzero: list[int] = []

    def probe(*operands: Any) -> list[Any]:
        tangents = _push_forward(fn, moving, operands)
        nonzero.extend(i for i, t in enumerate(tangents) if type(t) is not ad.Zero)
        return [tangents[i] for i in nonzero]

    types = tuple(jax.make_jaxpr(probe)(*operands).out_avals)
    found = _tangent_p.bind(
        *operands, fn=lambda *xs: _pick(fn(*xs), nonzero), moving=moving, types=types
    )
    given = dict(zip(nonzero, found, strict=True))
    zeros = [SymbolicZero(jax.typeof(y).to_tangent_aval()) for y in outputs]
    return [given.get(i, zero) for i, zero in enumerate(zeros)]


def _pick(items: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    return [items[i] for i in positions]


def _push_forward(fn: Flat, moving: tuple[int, ...], operands: Sequence[Any]) -> list[Any]:
    inputs = operands[: len(operands) - len(moving)]
    given = dict(zip(moving, operands[len(inputs) :], strict=True))
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in inputs]
    return jvp_keeping_zeros(fn, inputs, [given.get(i, zero) for i, zero in enumerate(zeros)])[1]


def _run(*operands: Any, fn: Flat, moving: tuple[int, ...], types: Any) -> list[Any]:
    return [ad.instantiate_zeros(t) for t in _push_forward(fn, moving, operands)]


def _transpose(
    cotangents: Any, *operands: Any, fn: Flat, moving: tuple[int, ...], types: Any
) -> Any:
    inputs, tangents = operands[: -len(moving)], operands[-len(moving) :]
    live = [i for i, ct in enumerate(cotangents) if type(ct) is not ad.Zero]
    if not live:
        return [None] * len(operands)

    def pull_back(inputs: Sequence[Any]) -> Any:
        def of_moving(*values: Any) -> list[Any]:
            given = dict(zip(moving, values, strict=True))
            return _pick(fn(*(given.get(i, x) for i, x in enumerate(inputs))), live)

        return jax.vjp(of_moving, *_pick(inputs, moving))[1](_pick(cotangents, live))

    results = after_cotangents(
        pull_back, jax.make_jaxpr(fn)(*inputs).jaxpr, inputs, moving, _pick(cotangents, live)
    )
    pairs = zip(results, tangents, strict=True)
    return [None] * len(inputs) + [ct if ad.is_undefined_primal(t) else None for ct, t in pairs]


def _batch(axis: Any, operands: Any, dims: Any, *, fn: Flat, moving: Any, types: Any) -> Any:
    vmap = partial(
        jax.vmap, axis_name=axis.name, axis_size=axis.size, spmd_axis_name=axis.spmd_name
    )
    input_dims = tuple(dims[: len(dims) - len(moving)])
    if _pick(input_dims, moving) != list(dims[len(input_dims) :]):
        run = partial(_run, fn=fn, moving=moving, types=types)
        return vmap(run, in_axes=tuple(dims))(*operands), [0] * len(types)
    batched = vmap(fn, in_axes=input_dims)
    run = partial(_run, fn=batched, moving=moving, types=types)
    types = tuple(jax.make_jaxpr(run)(*operands).out_avals)
    return _tangent_p.bind(*operands, fn=batched, moving=moving, types=types), [0] * len(types)


_tangent_p = Primitive("recomputed_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_run)
_tangent_p.def_abstract_eval(lambda *_, types, **params: types)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_tangent_p] = lambda xs, ts, **params: jvp_keeping_zeros(
    partial(_run, **params), xs, ts
)
ad.primitive_transposes[_tangent_p] = _transpose
batching.fancy_primitive_batchers[_tangent_p] = _batch
