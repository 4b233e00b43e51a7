"""Holding a transformation to the awkward programs, eagerly and under JAX's transformations."""

import contextlib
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
    "jit": lambda f: f,
    "scan": lambda f: lambda x: jax.lax.map(f, jnp.stack([x, -x])),
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, -x])),
    "grad": lambda f: jax.grad(lambda x: total(f(x))),
    "jvp": lambda f: lambda x: jax.jvp(lambda x: total(f(x)), (x,), (x + 1,)),
}


@contextlib.contextmanager
def under(*uses):
    try:
        yield
    except Exception as error:
        error.add_note(f"under {', '.join(uses)}")
        raise


def observe(fn, uses, args, log):
    """For each use, the result and the host effects in order. `log` is None if there are none."""
    x, *rest = args

    def run(group, x):
        return {use: USES[use](lambda x: fn(x, *rest))(x) for use in group}

    # One program compiles faster than five, but their effects could not be told apart.
    compiled = [use for use in uses if use != "eager"]
    groups = [["eager"], compiled] if log is None else [[use] for use in uses]
    log = [] if log is None else log
    seen = {}
    for group in groups:
        log.clear()
        call = functools.partial(run, group)
        with under(*group):
            call = call if group == ["eager"] else jax.jit(call)
            results = jax.block_until_ready(call(jnp.copy(x)))
        jax.effects_barrier()
        # vmap makes one unordered callback into several, which XLA may run in any order.
        effects = sorted(log) if group == ["vmap"] else list(log)
        seen |= {use: (result, effects) for use, result in results.items()}
    return seen


@functools.cache
def reference(name):
    """What plain JAX gives for each use that it allows."""
    fn, args, differentiable = BUILDERS[name]()
    refused = {
        "vmap": name in NO_VMAP,
        "grad": not differentiable,
        "jvp": not differentiable or "vjp" in name,
    }
    uses = [use for use in USES if not refused.get(use)]
    return observe(fn, uses, args, getattr(fn, "log", None))


def check(name, convert):
    """Compare `convert(fn)` with `fn`, and return the graph that it runs.

    The pass must have left a region or a note. Which of them is for the caller to assert.
    """
    fn, args, _ = BUILDERS[name]()
    new_fn = convert(fn)
    graph = new_fn.graph(*args)
    assert graph.regions or graph.notes or not graph.nodes, "The pass left no trace."
    check_jaxpr(graph.jaxpr.jaxpr)
    seen = observe(new_fn, list(reference(name)), args, getattr(fn, "log", None))
    for use, (expected, expected_effects) in reference(name).items():
        result, effects = seen[use]
        with under(use):
            jg.verify(lambda y=expected: y, lambda y=result: y, atol=1e-6)
            assert effects == expected_effects
    return graph


def check_backend(name, backend, **options):
    """`check` for a backend that takes part of every program that has an equation."""
    handed_on = []
    steps = [backend, lambda graph: handed_on.append(graph) or graph]
    graph = check(name, lambda fn: jg.optimize_for(fn, steps, **options))
    assert handed_on
    assert bool(graph.regions) == (name != "no_equations"), graph.report()
