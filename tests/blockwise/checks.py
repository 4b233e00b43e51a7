"""Helpers for the tests of chains that run in blocks."""

import jax
import numpy as np

import jaxgraph as jg
from jaxgraph import passes
from tests.backends.checks import largest_lowered, notes

# No other axis has these lengths, and the block does not divide the rows.
ROWS, COLUMNS, WIDTH, BLOCK = 23, 37, 2, 5


def blocked(fn, block_size=BLOCK):
    return jg.transform(fn, passes.blockwise(block_size=block_size))


def stepped(loss, argnums=(0, 1)):
    """The value, any further results, and the gradients."""

    def with_aux(*args):
        value, *others = jax.tree.leaves(loss(*args))
        return value, others

    return jax.value_and_grad(with_aux, argnums, has_aux=True)


def compare(plain, fast, *args, having=(ROWS, COLUMNS), may_hold=0, **tolerances):
    """`fast` holds no array with these axes, and gives what `plain` does. Returns its program."""
    lowered = jax.jit(fast).lower(*args)
    assert largest_lowered(lowered, having) <= may_hold, getattr(fast, "graph", None) and notes(
        fast.graph(*args)
    )
    expected, found = jax.jit(plain)(*args), lowered.compile()(*args)
    jg.verify(lambda: expected, lambda: found, **tolerances)
    return lowered


def check_step(loss, *args, argnums=(0, 1), block_size=BLOCK, **options):
    """The pass, given the graph with its backward pass."""
    step = stepped(loss, argnums)
    return compare(step, blocked(step, block_size), *args, **options)


def check_loss(loss, *args, argnums=(0, 1), block_size=BLOCK, **options):
    """The pass, and differentiation after it."""
    fast = stepped(blocked(loss, block_size), argnums)
    return compare(stepped(loss, argnums), fast, *args, **options)


def matmuls(lowered):
    return lowered.as_text().count("stablehlo.dot_general")


def labels(*shape, classes=COLUMNS):
    return np.random.default_rng(0).integers(classes, size=shape, dtype=np.int32)
