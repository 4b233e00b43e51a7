"""Spelling a function out in primitives whose axes are known.

Custom derivatives are lost on the way, so the result may be run and never differentiated.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxgraph._core import Graph, Node
from jaxgraph._core.call import Call, Target
from jaxgraph._core.edit import without_dead_nodes
from jaxgraph._jax.equations import at_source_of, replay
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.subjaxprs import CALL, is_call, primal_of, subjaxprs
from jaxgraph._jax.types import conform, dtype_of, shape_of
from jaxgraph._primitives import CONTRACTIONS, TABLE

from .matmuls import in_kernel_layout
from .random_bits import bits_by_position, has_bits_by_position


def is_light(node: Node) -> bool:
    """Whether it is cheap, and is made of known primitives alone."""
    return node.region is None and _is_light(node.eqn)


def _is_light(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if eqn.effects:
        return False
    if traits := TABLE.get(name):
        return traits.axes is not None and name not in CONTRACTIONS
    if primal_of(eqn) or eqn.params.get("branches_platforms"):
        return all(map(_is_light_inside, (e for body in subjaxprs(eqn) for e in body.eqns)))
    return name == "random_bits" and has_bits_by_position(eqn)


def _is_light_inside(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name in ("jit", "closed_call"):
        return all(map(_is_light_inside, subjaxprs(eqn)[0].eqns))
    # What one platform's branch gives in place of another's residuals.
    return eqn.primitive.name in ("empty", "empty2", "platform_index") or _is_light(eqn)


def flattened(reference: ClosedJaxpr, target: Target | None = None) -> Graph:
    """The graph of what `target` would run, or a platform with no implementations of its own."""
    traced = jax.make_jaxpr(partial(_run, reference, target))(*reference.in_avals)
    return without_dead_nodes(Graph.from_jaxpr(traced))


def _run(jaxpr: ClosedJaxpr, target: Target | None, *inputs: Any) -> list[Any]:
    filled: dict[Any, Any] = {}

    def spelled_out(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if body := _body(eqn, target):
            with at_source_of(eqn), eqn.ctx.manager:
                return _run(body, target, *operands[name == "cond" :])
        if name == "random_bits" and has_bits_by_position(eqn):
            with at_source_of(eqn):
                return [bits_by_position(eqn, *operands)]
        # On several devices, each layout of a sharded weight would be gathered by itself.
        if name == "dot_general" and target and target.is_only("cpu") and target.shards == 1:
            return in_kernel_layout(eqn, operands)
        if name == "split":  # Some of its parts may be wide, and others not.
            edges = itertools.pairwise(itertools.accumulate(eqn.params["sizes"], initial=0))
            with at_source_of(eqn):
                return [
                    lax.slice_in_dim(operands[0], a, b, axis=eqn.params["axis"]) for a, b in edges
                ]
        if name == "broadcast_in_dim" and not shape_of(eqn.invars[0]):
            filled[eqn.outvars[0]] = operands[0]
        if name == "cumsum" and not eqn.params["reverse"] and _counts(eqn, filled):
            (result,) = eqn.outvars
            positions = lax.broadcasted_iota(dtype_of(result), shape_of(result), eqn.params["axis"])
            return [conform((positions + 1) * filled[eqn.invars[0]], result.aval)]
        return replay(eqn, operands)

    return Values.of(jaxpr, inputs).run(jaxpr.eqns, spelled_out).arrays(jaxpr.jaxpr.outvars)


def _counts(cumsum: JaxprEqn, filled: dict[Any, Any]) -> bool:
    """Keras numbers positions by summing ones."""
    operand = cumsum.invars[0]
    return dtype_of(operand).kind == "i" and any(operand is value for value in filled)


def _body(eqn: JaxprEqn, target: Target | None) -> ClosedJaxpr | None:
    name = eqn.primitive.name
    if name == CALL:
        call = Call(**eqn.params)
        if target is None:
            return call.reference
        return jax.make_jaxpr(call.callee.implementation(call, target))(*call.reference.in_avals)
    if name == "cond" and (choices := eqn.params.get("branches_platforms")):
        taken = {
            next(i for i, names in enumerate(choices) if names is None or platform in names)
            for platform in (target.platforms if target else ["any"])
            if None in choices
        }
        return eqn.params["branches"][taken.pop()] if len(taken) == 1 else None
    if name in ("jit", "closed_call"):
        return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
    return primal_of(eqn) if is_call(eqn) else None
