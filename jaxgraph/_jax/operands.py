"""Which operands and inner jaxprs play which part in scan, cond and custom derivatives."""

from collections.abc import Iterator

from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from .bodies import bodies_of, close


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many operands are invariant, and how many after those are carried."""
    invariants = len(bodies_of(eqn)[0].invariants)
    if "num_carry" in eqn.params:  # JAX 0.10
        return invariants, int(eqn.params["num_carry"])
    _, carried, _ = eqn.params["ft_in"].unpack()
    return invariants, len(carried)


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
