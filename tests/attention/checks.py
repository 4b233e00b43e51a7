"""Helpers for the tests of the attention backend."""

import jax
import jax.numpy as jnp

import jaxgraph as jg
from tests.backends.checks import agree, largest_lowered, normal, with_gradient

# All different. Even blocks compile in half the time, so only some tests have others.
B, H, T, S, D = 2, 3, 10, 13, 4
BLOCK = 5


def qkv(queries=T, keys=S, dtype=jnp.float32):
    """As [batch, heads, tokens, features]."""
    lengths = enumerate((queries, keys, keys))
    return [normal(B, H, length, D, seed=seed).astype(dtype) for seed, length in lengths]


def attend(q, k, v, before=lambda s: s, softmax=jax.nn.softmax):
    return softmax(before(q @ k.mT / 2)) @ v


def blocked(fn, block_size=BLOCK, **options):
    return jg.optimize_for(fn, "attention", block_size=block_size, **options)


def largest(fn, *args, having=(T, S)):
    return largest_lowered(jax.jit(fn).lower(*args), having)


def check(fn, *args, regions=1, having=(T, S), may_hold=0, block_size=BLOCK, **tolerances):
    """It fires, holds no array of queries by keys, and keeps the values and gradients."""
    fast = blocked(fn, block_size)
    graph = fast.graph(*args)
    assert [r.backend for r in graph.regions] == ["attention"] * regions, graph.report()
    assert largest(fast, *args, having=having) <= may_hold
    agree(fn, fast, *args, use=with_gradient, **tolerances)
    return fast
