"""How scan, while, cond and checkpoint hold their bodies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from .calls import CallMaker, with_params
from .equations import assemble
from .types import Value


class Body(NamedTuple):
    jaxpr: ClosedJaxpr
    # The operands that are the body's first inputs, unchanged on every run of it.
    invariants: Sequence[Value]


def close(jaxpr: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, [])


def bodies_of(eqn: JaxprEqn) -> tuple[Body, ...]:
    """The bodies that a pass may edit. A custom derivative's body is not among them."""
    params, operands = eqn.params, eqn.invars
    match eqn.primitive.name:
        case "scan":
            return (Body(params["jaxpr"], operands[: _scan_invariant_count(params)]),)
        case "while":
            split = params["cond_nconsts"]
            return (
                Body(params["cond_jaxpr"], operands[:split]),
                Body(params["body_jaxpr"], operands[split : split + params["body_nconsts"]]),
            )
        case "cond":
            return tuple(Body(branch, operands[1:]) for branch in params["branches"])
        case "remat2":
            return (Body(close(params["jaxpr"]), operands),)
    return ()


def with_bodies(eqn: JaxprEqn, bodies: Sequence[ClosedJaxpr]) -> JaxprEqn:
    """The equation with new bodies, given in the order of `bodies_of`."""
    bodies = [_without_constants(body) for body in bodies]
    changes: dict[str, Any]
    match eqn.primitive.name:
        case "while":
            changes = {"cond_jaxpr": bodies[0], "body_jaxpr": bodies[1]}
        case "cond":
            changes = {"branches": tuple(bodies)}
        case "remat2":
            changes = {"jaxpr": bodies[0].jaxpr}
        case _:
            changes = {"jaxpr": bodies[0]}
    params = eqn.params | changes
    if eqn.effects or any(body.effects for body in bodies):
        return with_params(eqn, params)
    return eqn.replace(params=params)


def _scan_invariant_count(params: dict[str, Any]) -> int:
    if "num_consts" in params:  # JAX 0.10
        return int(params["num_consts"])
    invariants, _, _ = params["ft_in"].unpack()
    return len(invariants)


def _without_constants(body: ClosedJaxpr) -> ClosedJaxpr:
    """A body may not have constants but a `jit` may, so a call at its start supplies them."""
    if not body.consts:
        return body
    jaxpr = body.jaxpr
    held = {Var(var.aval): value for var, value in zip(jaxpr.constvars, body.consts, strict=True)}
    supply = CallMaker().call("constants", assemble(held, [], [], list(held)), [], jaxpr.constvars)
    return assemble({}, jaxpr.invars, [supply, *jaxpr.eqns], jaxpr.outvars, is_high=jaxpr.is_high)
