"""The operations that pool two maps and add them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgraph import ops

from .oracle import LAYOUTS, TIES, assert_same, expected, tied


@pytest.mark.parametrize(
    ("pool", "directions"),
    [(ops.top_left_pool, ("top", "left")), (ops.bottom_right_pool, ("bottom", "right"))],
)
@pytest.mark.parametrize(("layout", "ties"), [("NHWC", "first"), ("NCHW", "last")])
def test_corner_sums(pool, directions, layout, ties):
    (a, weights), (b, _) = tied((2, 3, 4, 5)), tied((2, 3, 4, 5), seed=1)
    y, back = jax.vjp(partial(pool, layout=layout, ties=ties), a, b)
    of_a = expected(a, weights, directions[0], layout, ties)
    of_b = expected(b, weights, directions[1], layout, ties)
    assert_same((y, *back(weights)), (of_a[0] + of_b[0], of_a[2], of_b[2]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_center_pool_adds_column_and_row_maxima(layout):
    shape = [{"N": 2, "C": 3, "H": 40, "W": 32}[axis] for axis in layout]
    a, b = tied(shape)
    a.flat[35] = b.flat[70] = np.nan
    wanted = a.max(layout.index("H"), keepdims=True) + b.max(layout.index("W"), keepdims=True)
    assert_same(jax.jit(partial(ops.center_pool, layout=layout))(a, b), wanted)


@pytest.mark.parametrize(("ties", "winner"), list(zip(TIES, [-1, 0], strict=True)))
def test_center_pool_gives_a_whole_line_to_one_element(ties, winner):
    x = jnp.ones((1000, 2), jnp.bfloat16)
    y, back = jax.vjp(partial(ops.center_pool, layout="HW", ties=ties), x, x)
    of_a, of_b = np.zeros((2, *x.shape), x.dtype)
    # Each of b's rows feeds two outputs; each of a's columns feeds a thousand.
    of_a[winner], of_b[:, winner] = 1000, 2
    assert_same(back(jnp.ones_like(y)), (of_a, of_b))


@pytest.mark.parametrize("pool", [ops.top_left_pool, ops.bottom_right_pool, ops.center_pool])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1)])
def test_sizes_zero_and_one(pool, shape):
    x = np.ones(shape, np.int8)
    assert_same(pool(x, x, "HW"), 2 * x)
