"""How loops, branches and calls hold their sub-jaxprs, and which operand feeds which input."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params

from .calls import CallMaker, with_params
from .equations import assemble
from .types import Value

CALL = "jaxgraph_call"
"""The name of the primitive in `_core.call`."""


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
        case "jit":
            return (Body(params["jaxpr"], operands),)
    return (Body(params["reference"], operands),) if is_checkpoint(eqn) else ()


def is_checkpoint(eqn: JaxprEqn) -> bool:
    """Whether it is `jax.checkpoint`, or the call that stands in for one."""
    name = eqn.primitive.name
    return name == "remat2" or (name == CALL and eqn.params["callee"].is_checkpoint)


def with_bodies(eqn: JaxprEqn, bodies: Sequence[ClosedJaxpr]) -> JaxprEqn:
    """The equation with new bodies, given in the order of `bodies_of`."""
    if eqn.primitive.name not in ("jit", CALL):
        bodies = [_without_constants(body) for body in bodies]
    changes: dict[str, Any]
    match eqn.primitive.name:
        case "while":
            changes = {"cond_jaxpr": bodies[0], "body_jaxpr": bodies[1]}
        case "cond":
            changes = {"branches": tuple(bodies)}
        case "remat2" | "shard_map":
            changes = {"jaxpr": bodies[0].jaxpr}
        case name:
            changes = {"reference" if name == CALL else "jaxpr": bodies[0]}
    params = eqn.params | changes
    has_effects = eqn.effects or any(body.effects for body in bodies)
    # JAX 0.10 cannot work out those of a shard_map, so its body must keep them.
    if has_effects and eqn.primitive.name != "shard_map":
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


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many operands are invariant, and how many after those are carried."""
    invariants = len(bodies_of(eqn)[0].invariants)
    if "num_carry" in eqn.params:  # JAX 0.10
        return invariants, int(eqn.params["num_carry"])
    _, carried, _ = eqn.params["ft_in"].unpack()
    return invariants, len(carried)


def carried_inputs(eqn: JaxprEqn, body: Jaxpr) -> list[Var]:
    """The inputs of a loop's body or condition that take the first results of the last run."""
    if eqn.primitive.name == "scan":
        invariants, carried = scan_counts(eqn)
        return body.invars[invariants : invariants + carried]
    is_while = eqn.primitive.name == "while"
    return body.invars[len(body.invars) - len(eqn.outvars) :] if is_while else []


def is_plain_cond(eqn: JaxprEqn) -> bool:
    """Whether it is a `cond` on a value, and not a choice of platform."""
    return eqn.primitive.name == "cond" and eqn.params.get("branches_platforms") is None


def primal_of(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """What a wrapper computes: a call that only has derivatives of its own. None for any other."""
    name = eqn.primitive.name
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return close(eqn.params["call_jaxpr"])
    is_wrapper = name == CALL and eqn.params["callee"].is_wrapper and not is_checkpoint(eqn)
    return eqn.params["reference"] if is_wrapper else None


def is_call(eqn: JaxprEqn) -> bool:
    """Whether it only runs its one sub-jaxpr, once and on its operands."""
    return (
        eqn.primitive.name in ("jit", "closed_call") or is_checkpoint(eqn) or bool(primal_of(eqn))
    )


def subjaxprs(eqn: JaxprEqn) -> list[Jaxpr]:
    """Every jaxpr in the parameters. Of a call, that is what it computes and not its kernel."""
    if eqn.primitive.name == CALL:
        return [eqn.params["reference"].jaxpr]
    return list(jaxprs_in_params(eqn.params))


def nested_equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equations of its sub-jaxprs at any depth, also where `Graph.walk` does not look."""
    for body in subjaxprs(eqn):
        for inner in body.eqns:
            yield from equations(inner)


def equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equation and all that it holds."""
    yield eqn
    yield from nested_equations(eqn)


def operand_flows(eqn: JaxprEqn) -> list[tuple[Jaxpr, list[Value]]]:
    """Each jaxpr that the equation runs, with the operand behind each of its inputs."""
    operands, params = eqn.invars, eqn.params
    if eqn.primitive.name == "while":
        split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return [
            (params["cond_jaxpr"].jaxpr, operands[:split] + operands[end:]),
            (params["body_jaxpr"].jaxpr, operands[split:]),
        ]
    passed = operands[1:] if eqn.primitive.name == "cond" else operands
    return [(body, passed) for body in subjaxprs(eqn) if len(body.invars) == len(passed)]
