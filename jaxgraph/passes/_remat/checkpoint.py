"""`jax.checkpoint`, or a stand-in where XLA would undo it.

On the CPU, JAX 0.10 drops a checkpoint's barrier and then merges the recomputation with the
forward pass. The stand-in makes the recomputation wait for the cotangents. Unlike a
`custom_vjp`, it keeps forward mode.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, Var
from jax.interpreters import ad

from jaxgraph._core.call import Call, Callee, Flat, vmap_along
from jaxgraph._jax.equations import without_tracers
from jaxgraph._jax.fence import drops_barriers, fenced, unknown_count
from jaxgraph._jax.subjaxprs import equations, subjaxprs
from jaxgraph._jax.tracing import jvp_keeping_zeros, of_some, picked
from jaxgraph._jax.types import varying_axes
from jaxgraph._primitives import CONVOLUTION

NAME = "rematerialize"


def checkpoint(fn: Flat) -> Flat:
    """`fn`, saving only its inputs for the backward pass."""

    def stand_in(*inputs: Any) -> Sequence[Any]:
        # Depending on a value that varies over shard_map's axes would make every result vary.
        if any(varying_axes(jax.typeof(x)) for x in inputs):
            return jax.checkpoint(fn)(*inputs)
        reference, closed_over = without_tracers(jax.make_jaxpr(lambda *xs: fn(*xs))(*inputs))
        return Call(_Checkpoint(), reference)(*closed_over, *inputs)

    return stand_in if drops_barriers() else jax.checkpoint(fn)


class _Checkpoint(Callee):
    maker = NAME
    is_wrapper = is_checkpoint = True

    def remake(self, function: Flat) -> Flat:
        return checkpoint(function)

    def jvp(self, call: Call, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = tuple(i for i, t in enumerate(tangents) if type(t) is not ad.Zero)
        outputs, operands = call(*primals), [*primals, *picked(tangents, moving)]
        nonzero: list[int] = []

        def probe(*operands: Any) -> list[Any]:
            tangents = _push_forward(call.run_reference, moving, operands)
            nonzero.extend(i for i, t in enumerate(tangents) if type(t) is not ad.Zero)
            return picked(tangents, nonzero)

        reference = jax.make_jaxpr(probe)(*operands)
        linear = _Tangent(lambda *xs: picked(call.run_reference(*xs), nonzero), moving)
        found = dict(zip(nonzero, Call(linear, reference)(*operands), strict=True))
        return outputs, [found.get(i, _zero_like(y)) for i, y in enumerate(outputs)]


class _Tangent(Callee):
    """The tangents of `fn`'s results, from its inputs and the tangents of those at `moving`."""

    maker = NAME

    def __init__(self, fn: Flat, moving: tuple[int, ...]) -> None:
        self._fn, self._moving = fn, moving

    def transpose(self, call: Call, cotangents: Sequence[Any], operands: Sequence[Any]) -> Any:
        fn, moving = self._fn, self._moving
        inputs, tangents = operands[: -len(moving)], operands[-len(moving) :]
        live = [i for i, ct in enumerate(cotangents) if type(ct) is not ad.Zero]
        if not live:
            return [None] * len(operands)
        given = picked(cotangents, live)

        def pull_back(inputs: Sequence[Any]) -> Any:
            of_moving = of_some(lambda *xs: picked(fn(*xs), live), inputs, moving)
            return jax.vjp(of_moving, *picked(inputs, moving))[1](given)

        forward = jax.make_jaxpr(fn)(*inputs).jaxpr
        pairs = zip(
            _after_cotangents(pull_back, forward, inputs, moving, given), tangents, strict=True
        )
        return [None] * len(inputs) + [ct if ad.is_undefined_primal(t) else None for ct, t in pairs]

    def batch(self, call: Call, axis: Any, operands: Sequence[Any], dims: Sequence[Any]) -> Any:
        moving, out_dims = self._moving, [0] * len(call.reference.out_avals)
        input_dims = dims[: -len(moving)]
        if picked(input_dims, moving) != list(dims[-len(moving) :]):
            return vmap_along(axis, dims)(call.run_reference)(*operands), out_dims
        fn = vmap_along(axis, input_dims)(self._fn)

        def push_forward(*operands: Any) -> list[Any]:
            return list(map(ad.instantiate_zeros, _push_forward(fn, moving, operands)))

        return Call(_Tangent(fn, moving), jax.make_jaxpr(push_forward)(*operands))(
            *operands
        ), out_dims


def _zero_like(x: Any) -> Any:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _push_forward(fn: Flat, moving: tuple[int, ...], operands: Sequence[Any]) -> list[Any]:
    inputs = operands[: len(operands) - len(moving)]
    given = dict(zip(moving, operands[len(inputs) :], strict=True))
    tangents = [given[i] if i in given else _zero_like(x) for i, x in enumerate(inputs)]
    return jvp_keeping_zeros(fn, inputs, tangents)[1]


def _after_cotangents(
    pull_back: Callable[[Sequence[Any]], Sequence[Any]],
    forward: Jaxpr,
    inputs: Sequence[Any],
    moving: Sequence[int],
    cotangents: Sequence[Any],
) -> Sequence[Any]:
    """`pull_back(inputs)`, which runs `forward` again and gives the gradients at `moving`."""
    if not any(e.primitive.name == CONVOLUTION for eqn in forward.eqns for e in equations(eqn)):
        return fenced(lambda: pull_back(inputs), unknown_count(cotangents[:1]))
    # A branch saves more memory, but in one a convolution's gradient is many times slower.
    roots = _roots(forward)
    results = pull_back(_after(cotangents, inputs, roots))
    # Left alone, XLA puts off the weights' gradients, and keeps all that they need until then.
    return _after(results, results, [roots[i] for i in moving])


def _after(first: Sequence[Any], arrays: Sequence[Any], held: Sequence[bool]) -> list[Any]:
    """The arrays, with those that are `held` in a form that XLA cannot have before `first`."""
    always = unknown_count(first) >= 0
    return [
        jax.lax.select(always, x, jax.lax.full_like(x, 0)) if holds else x
        for x, holds in zip(arrays, held, strict=True)
    ]


def _roots(jaxpr: Jaxpr) -> list[bool]:
    """Marks a few inputs on which all the work depends. To hold back weights would copy them."""
    inputs, late = set(jaxpr.invars), set()
    for eqn in jaxpr.eqns:
        operands = [value for value in eqn.invars if isinstance(value, Var)]
        candidates = [value for value in operands if value in inputs]
        if subjaxprs(eqn):
            late.update(candidates)
        elif late.isdisjoint(operands):
            late.update(candidates[:1])
        if not late.isdisjoint(operands):
            late.update(eqn.outvars)
    return [value in late for value in jaxpr.invars]
