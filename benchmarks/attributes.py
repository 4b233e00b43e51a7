"""How fast a graph is composed, with and without attribute scopes."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxgraph as jg
from jaxgraph._timing import median_seconds

OPS = 1000


def ten(a: Any, b: Any) -> Any:
    for _ in range(10):
        a = a + b
    return a


def compose(scope: Callable[[int], Any]) -> int:
    def chain(a: Any, b: Any) -> Any:
        for index in range(OPS // 10):
            with scope(index):
                a = ten(a, b)
        return a

    return len(jax.make_jaxpr(chain)(jnp.ones(4), jnp.ones(4)).eqns)


SCOPES: dict[str, Callable[[int], Any]] = {
    "no scopes": contextlib.nullcontext,
    "jax.named_scope": lambda index: jax.named_scope(f"layer{index}"),
    "jg.annotate": lambda index: jg.annotate(lr_mult=index, ctx_group=f"layer{index}"),
}


def main() -> None:
    ways = {name: functools.partial(compose, scope) for name, scope in SCOPES.items()}
    seconds = median_seconds(ways, rounds=101)
    print(f"JAX {jax.__version__}; a new scope every ten ops")
    for name, time in seconds.items():
        print(
            f"{name}: {OPS / time:,.0f} ops a second ({time / seconds['no scopes']:.3f} the time)"
        )


if __name__ == "__main__":
    main()
