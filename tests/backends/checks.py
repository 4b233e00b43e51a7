"""Helpers for the tests of the rewriting backends."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

import jaxgraph as jg


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def conv(x, w, stride=1, padding="SAME", **options):
    """Channels first."""
    return lax.conv_general_dilated(x, w, (stride,) * (x.ndim - 2), padding, **options)


def equations(fn, *args):
    """Every equation that `fn` runs, at any depth."""
    pending = list(jax.make_jaxpr(fn)(*args).eqns)
    for eqn in pending:
        pending += [inner for body in jaxprs_in_params(eqn.params) for inner in body.eqns]
    return pending


def named(op, fn, *args):
    return [eqn for eqn in equations(fn, *args) if eqn.primitive.name == op]


def largest_lowered(program, having):
    """The elements in its largest array with axes of all these lengths."""
    sizes = set(re.findall(r"tensor<((?:\d+x)+)", program.as_text()))
    shapes = [[int(n) for n in text.split("x")[:-1]] for text in sizes]
    fits = [s for s in shapes if all(s.count(n) >= having.count(n) for n in having)]
    return max(map(math.prod, fits), default=0)


def with_gradient(fn):
    """The results, and the gradient of an uneven sum of them for every argument."""

    def run(*args):
        results, pull_back = jax.vjp(fn, *args)
        uneven = jax.tree.map(lambda y: jnp.asarray(normal(*y.shape, seed=9), y.dtype), results)
        return results, pull_back(uneven)

    return run


def agree(fn, fast, *args, use=lambda f: f, **tolerances):
    return jg.verify(jax.jit(use(fn)), jax.jit(use(fast)), *args, **tolerances)


def notes(graph):
    return "\n".join(map(str, graph.notes))
