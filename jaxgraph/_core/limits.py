"""Refusing a graph that is too large to inline, before inlining any of it."""

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxgraph._errors import GraphError
from jaxgraph._jax.source import short, user_line

MAX_NODES = 2_000_000
MAX_DEPTH = 100


def check_limits(jaxpr: Jaxpr) -> None:
    """Takes time in proportion to the distinct bodies, however often each is called."""
    measured: dict[int, tuple[int, int]] = {}

    def measure(jaxpr: Jaxpr, level: int) -> tuple[int, int]:
        nodes, depth = len(jaxpr.eqns), 0
        for eqn in jaxpr.eqns:
            for body in jaxprs_in_params(eqn.params):
                if id(body) not in measured:
                    _check_depth(level + 1, eqn)
                    measured[id(body)] = measure(body, level + 1)
                body_nodes, body_depth = measured[id(body)]
                nodes, depth = nodes + body_nodes, max(depth, body_depth + 1)
                _check_depth(level + depth, eqn)
            if nodes > MAX_NODES:
                raise GraphError(
                    f"With its calls inlined, the function passes the limit of {MAX_NODES:,} "
                    f"nodes near {_line(eqn)}. Roll repeated calls into lax.scan or "
                    "lax.fori_loop, or transform a smaller part."
                )
        return nodes, depth

    measure(jaxpr, 0)


def _check_depth(depth: int, eqn: JaxprEqn) -> None:
    if depth > MAX_DEPTH:
        raise GraphError(
            f"Calls and loops near {_line(eqn)} pass the limit of {MAX_DEPTH} levels of nesting. "
            "Write the recursion as lax.scan or lax.fori_loop, or remove the inner jax.jit calls."
        )


def _line(eqn: JaxprEqn) -> str:
    return short(user_line([eqn.source_info]))
