"""How the time of jg.rewrite grows with the graph, and with rules that cannot match."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxgraph as jg
from jaxgraph._timing import median_seconds

X = jnp.ones((8, 8))
LAYERS = (100, 1000)
RULES = [
    jg.Rule("dense", lambda x, w, b: jnp.tanh(x @ w + b), lambda x, w, b: jnp.sin(x @ w - b)),
    jg.Rule("pair", lambda x: (jnp.sin(x), jnp.cos(x)), lambda x: (jnp.exp(x), -x)),
    jg.Rule("mean", lambda x: x - x.mean(-1, keepdims=True), jnp.log),
]
IDLE = [jg.Rule(f"idle {n}", lambda x, n=n: jnp.arctan(x * n), jnp.abs) for n in range(100)]
BLOCKS: dict[str, Callable[[Any, Any], Any]] = {
    "every layer matches": lambda h, w: h + jnp.tanh(h @ w + w[0]),
    "every layer nearly matches": lambda h, w: h - h.mean(0, keepdims=True),
    "matches with two results": lambda h, w: jnp.sin(h) * jnp.cos(h) + w,
}


def graph_of(block: Callable[[Any, Any], Any], layers: int) -> jg.Graph:
    def model(h: Any, w: Any) -> Any:
        for _ in range(layers):
            h = block(h, w)
        return h

    return jg.trace(model, X, X)


def main() -> None:
    print(f"JAX {jax.__version__}\n")
    print("| Graph | Nodes | ms | Nodes | ms | Ratio | With 100 more rules, ms |")
    print("|---|---|---|---|---|---|---|")
    for name, block in BLOCKS.items():
        small, large = (graph_of(block, layers) for layers in LAYERS)
        runs = {
            "small": partial(jg.rewrite(*RULES), small),
            "large": partial(jg.rewrite(*RULES), large),
            "idle": partial(jg.rewrite(*RULES, *IDLE), large),
        }
        ms = {key: 1e3 * s for key, s in median_seconds(runs, rounds=3, warmup=1).items()}
        print(
            f"| {name} | {len(small.nodes):,} | {ms['small']:.0f} | {len(large.nodes):,} "
            f"| {ms['large']:.0f} | {ms['large'] / ms['small']:.1f} | {ms['idle']:.0f} |"
        )


if __name__ == "__main__":
    main()
