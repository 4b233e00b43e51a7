"""Which operands and inner jaxprs play which part in scan, cond and custom derivatives."""

from collections.abc import Iterator

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params

from .bodies import bodies_of, close
from .types import Value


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
    """What a call with a custom derivative computes; None for any other equation."""
    if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        return close(eqn.params["call_jaxpr"])
    return None


def nested_equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equations of every jaxpr in the parameters, at any depth."""
    for body in jaxprs_in_params(eqn.params):
        for inner in body.eqns:
            yield inner
            yield from nested_equations(inner)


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
    return [(body, passed) for body in jaxprs_in_params(params) if len(body.invars) == len(passed)]
