"""Holding a rewrite to the untouched function."""

import re
from functools import partial

import jax
import numpy as np

import jaxgraph as jg
from tests.conformance import total


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def same(pattern, **settings):
    """A rule that puts the pattern in its own place, so that only a wrong binding shows."""
    return jg.Rule("same", pattern, pattern, **settings)


def firings(graph, name="same"):
    found = re.search(rf"Rule '{name}' fired ([\d,]+) time", graph.report())
    return int(found[1].replace(",", "")) if found else 0


def agree(fn, new_fn, *args, rtol=None):
    """`jg.verify` with one compilation, which is most of what these tests cost."""
    expected, found = jax.jit(lambda *args: (fn(*args), new_fn(*args)))(*args)
    jg.verify(lambda: expected, lambda: found, rtol=rtol, atol=1e-6)


def check(fn, rule, *args, fires=1, rtol=None):
    """Compare values and gradients, and return the rewritten graph."""
    new_fn = jg.transform(fn, jg.rewrite(rule))
    graph = new_fn.graph(*args)
    assert firings(graph, rule.name) == fires, graph.report()

    def with_gradients(f, *args):
        def loss(args):
            return total(jax.tree.map(lambda y: y * y, result := f(*args))), result

        return jax.grad(loss, has_aux=True)(args)

    agree(partial(with_gradients, fn), partial(with_gradients, new_fn), *args, rtol=rtol)
    return graph


def miss(fn, rule, *args):
    """The report of a rule that must leave the graph as it is."""
    before = jg.trace(fn, *args)
    after = jg.rewrite(rule)(before)
    assert after.nodes == before.nodes
    assert "never fired" in after.report()
    return after.report()
