"""Holding a transformation to the awkward programs, eagerly and under JAX's transformations."""

import jax
import jax.numpy as jnp
from jax.extend.core import check_jaxpr

import jaxgraph as jg

from .library_programs import LIBRARY_PROGRAMS
from .programs import NO_VMAP, PROGRAMS

BUILDERS = PROGRAMS | LIBRARY_PROGRAMS
NAMES = list(BUILDERS)


def total(result):
    leaves = map(jnp.asarray, jax.tree.leaves(result))
    return sum(x.sum() for x in leaves if jnp.issubdtype(x.dtype, jnp.floating))


def check(name, convert):
    """Compare `convert(fn)` with `fn`, and return the graph that it runs."""
    fn, (x, *rest), differentiable = BUILDERS[name]()
    new_fn = convert(fn)
    graph = new_fn.graph(x, *rest)
    check_jaxpr(graph.jaxpr.jaxpr)

    uses = {"eager": lambda f: f, "jit": jax.jit}
    uses["scan"] = lambda f: lambda x: jax.lax.map(f, jnp.stack([x, -x]))
    if name not in NO_VMAP:
        uses["vmap"] = lambda f: jax.jit(lambda x: jax.vmap(f)(jnp.stack([x, -x])))
    if differentiable:
        uses["grad"] = lambda f: jax.jit(jax.grad(lambda x: total(f(x))))
    if differentiable and "vjp" not in name:
        uses["jvp"] = lambda f: jax.jit(lambda x: jax.jvp(lambda x: total(f(x)), (x,), (x + 1,)))

    log = getattr(fn, "log", [])
    for use, wrap in uses.items():
        seen = []

        def observed(f, wrap=wrap, seen=seen):
            def run(x):
                log.clear()
                result = jax.block_until_ready(wrap(lambda x: f(x, *rest))(x))
                jax.effects_barrier()
                seen.append(list(log))
                return result

            return run

        try:
            jg.verify(observed(fn), observed(new_fn), x, atol=1e-6)
        except Exception as error:
            error.add_note(f"under {use}")
            raise
        # vmap makes one unordered callback into several, which XLA may run in any order.
        assert seen[0] == seen[1] or (use == "vmap" and sorted(seen[0]) == sorted(seen[1])), use
    return graph
