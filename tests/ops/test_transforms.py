"""Corner pooling under JAX's transformations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from jaxgraph import ops

from .oracle import METHODS, TIES, assert_same, derivatives, expected, sources, tied

top = partial(ops.corner_pool, direction="top", layout="HW")


def by_indexing(x, ties="first"):
    """A function with the same derivatives as `top` at `x`, which JAX works out by itself."""
    index = sources(x, "top", "HW", ties)
    return lambda x: x[index]


@pytest.mark.parametrize(("direction", "method"), [("top", "sequential"), ("right", "associative")])
def test_numerical_gradients_to_second_order(direction, method):
    @jax.jit
    def fn(x):
        return jnp.sin(ops.corner_pool(x, direction, "HW", method=method))

    with jax.enable_x64():
        check_grads(fn, (jnp.array(np.random.default_rng(0).permutation(20) / 7).reshape(5, 4),), 2)


@pytest.mark.parametrize(("ties", "method"), list(zip(TIES, METHODS[::2], strict=True)))
def test_every_kind_of_hessian_follows_the_tie_rule(ties, method):
    x, weights = tied((5, 3))

    def hessians(pool):
        def loss(x):
            return (weights * pool(x * x) ** 2).sum()

        modes = (jax.jacfwd, jax.jacrev)
        return jax.jit(lambda x: [outer(inner(loss))(x) for outer in modes for inner in modes])(x)

    assert_same(hessians(partial(top, ties=ties, method=method)), hessians(by_indexing(x, ties)))


@pytest.mark.parametrize("in_axes", [(0, 0), (2, 1), (1, None), (None, 2)])
def test_vmap_over_the_input_the_weights_or_both(in_axes):
    stacks = tied((4, 4, 4))
    args = [a[0] if axis is None else a for a, axis in zip(stacks, in_axes, strict=True)]
    actual = jax.jit(jax.vmap(partial(derivatives, top), in_axes))(*args)
    for i in range(4):
        one = [
            a if axis is None else a.take(i, axis) for a, axis in zip(args, in_axes, strict=True)
        ]
        assert_same([np.asarray(a)[i] for a in actual], expected(*one, "top", "HW"))


@pytest.mark.parametrize(
    "wrap",
    [
        jax.checkpoint,
        lambda f: lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=2)[0],
        lambda f: lambda x: jax.lax.cond(x.sum() > 0, f, jnp.sin, x),
    ],
    ids=["checkpoint", "scan", "cond"],
)
def test_inside_control_flow(wrap):
    x, weights = tied((6, 3))
    assert_same(derivatives(wrap(top), x, weights), expected(x, weights, "top", "HW"))


def test_with_jit_disabled():
    x, weights = tied((6, 3), seed=1)
    with jax.disable_jit():
        assert_same(derivatives(top, x, weights), expected(x, weights, "top", "HW"))


def test_integer_maps_pass_through_differentiation():
    x = jnp.array([[1], [3], [2]])
    assert jax.grad(lambda scale: (scale * top(x)).sum())(1.0) == 8
    assert jax.grad(lambda x: top(x).sum() * 1.0, allow_int=True)(x).dtype == jax.float0


@pytest.mark.parametrize("ties", TIES)
def test_the_backward_pass_keeps_one_byte_an_element(ties):
    _, back = jax.vjp(partial(top, ties=ties), jnp.ones((6, 3)))
    assert [(a.shape, a.dtype) for a in jax.tree.leaves(back)] == [((6, 3), bool)]


def test_it_is_one_equation_with_readable_parameters():
    (equation,) = jax.make_jaxpr(lambda x: ops.corner_pool(x, "left"))(jnp.ones((1, 2, 3, 4))).eqns
    assert equation.primitive.name == "corner_pool"
    assert equation.params == {"direction": "left", "axis": 2, "ties": "first", "method": "auto"}
