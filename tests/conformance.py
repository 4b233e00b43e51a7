"""Holding a transformation to the awkward programs, eagerly and under JAX's transformations."""

import functools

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


USES = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "scan": lambda f: lambda x: jax.lax.map(f, jnp.stack([x, -x])),
    "vmap": lambda f: jax.jit(lambda x: jax.vmap(f)(jnp.stack([x, -x]))),
    "grad": lambda f: jax.jit(jax.grad(lambda x: total(f(x)))),
    "jvp": lambda f: jax.jit(lambda x: jax.jvp(lambda x: total(f(x)), (x,), (x + 1,))),
}


def observe(fn, use, args, log):
    """The result, and the host effects in order."""
    x, *rest = args
    log.clear()
    result = jax.block_until_ready(USES[use](lambda x: fn(x, *rest))(jnp.copy(x)))
    jax.effects_barrier()
    # vmap makes one unordered callback into several, which XLA may run in any order.
    return result, sorted(log) if use == "vmap" else list(log)


@functools.cache
def reference(name):
    """What plain JAX gives for each use that it allows."""
    fn, args, differentiable = BUILDERS[name]()
    refused = {
        "vmap": name in NO_VMAP,
        "grad": not differentiable,
        "jvp": not differentiable or "vjp" in name,
    }
    log = getattr(fn, "log", [])
    return {use: observe(fn, use, args, log) for use in USES if not refused.get(use)}


def check(name, convert):
    """Compare `convert(fn)` with `fn`, and return the graph that it runs."""
    fn, args, _ = BUILDERS[name]()
    new_fn = convert(fn)
    graph = new_fn.graph(*args)
    check_jaxpr(graph.jaxpr.jaxpr)
    for use, (expected, expected_effects) in reference(name).items():
        try:
            result, effects = observe(new_fn, use, args, getattr(fn, "log", []))
            jg.verify(lambda y=expected: y, lambda y=result: y, atol=1e-6)
            assert effects == expected_effects
        except Exception as error:
            error.add_note(f"under {use}")
            raise
    return graph
