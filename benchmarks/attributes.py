"""How fast a graph is composed, with and without attribute scopes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jaxgraph as jg
from jaxgraph._timing import median_seconds

OPS = 2000


def ten(a: Any, b: Any) -> Any:
    for _ in range(10):
        a = a + b
    return a


def compose(scoped: bool) -> int:
    def chain(a: Any, b: Any) -> Any:
        for index in range(OPS // 10):
            if scoped:
                with jg.annotate(lr_mult=index, ctx_group=f"layer{index}"):
                    a = ten(a, b)
            else:
                a = ten(a, b)
        return a

    return len(jax.make_jaxpr(chain)(jnp.ones(4), jnp.ones(4)).eqns)


def main() -> None:
    ways = {"no scopes": False, "a new scope every ten ops": True}
    seconds = median_seconds({k: functools.partial(compose, v) for k, v in ways.items()}, rounds=41)
    print(f"JAX {jax.__version__}")
    for name, time in seconds.items():
        print(
            f"{name}: {OPS / time:,.0f} ops a second ({time / seconds['no scopes']:.3f} the time)"
        )


if __name__ == "__main__":
    main()
