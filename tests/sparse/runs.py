"""A small problem, and dense and sparse training runs to compare on it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxgraph import sparse

ROWS, WIDTH = 600, 4


def cases(names, *always):
    """Parameters for a test. All but `always` run only with `-m thorough`."""
    assert set(always) <= set(names)
    return [x if x in always else pytest.param(x, marks=pytest.mark.thorough) for x in names]


def loss_fn(params, ids, targets):
    return jnp.mean((params["table"][ids] * params["gain"] - targets) ** 2)


def problem(steps, *, rows=ROWS, batch=6):
    """Parameters, and batches of Zipf ids, so that some rows are idle for hundreds of steps."""
    rng = np.random.default_rng(0)
    weights = 1 / np.arange(1, rows + 1)
    ids = rng.choice(np.arange(rows)[::-1], (steps, batch), p=weights / weights.sum())
    params = {"table": 0.3 * rng.normal(size=(rows, WIDTH)), "gain": np.ones(WIDTH)}
    return jax.device_put((params, (ids, 1 + rng.normal(size=(steps, batch, WIDTH)))))


def dense_run(loss, tx, params, batches, opt_state=None):
    tx = optax.with_extra_args_support(tx)

    def step(carry, batch):
        params, opt_state = carry
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, opt_state = tx.update(grads, opt_state, params, value=value)
        return (optax.apply_updates(params, updates), opt_state), value

    def run(params, opt_state, batches):
        start = (params, tx.init(params) if opt_state is None else opt_state)
        (params, opt_state), losses = jax.lax.scan(step, start, batches)
        return params, opt_state, losses

    return jax.jit(run)(params, opt_state, batches)


def sparse_run(loss, tx, params, batches, opt_state=None):
    """What `dense_run` returns, and the trainer's report."""
    trainer = sparse.Trainer(loss, tx)

    def run(params, opt_state, batches):
        state = trainer.init(params, *jax.tree.map(lambda x: x[0], batches), opt_state=opt_state)
        state, losses = jax.lax.scan(lambda s, batch: trainer.step(s, *batch), state, batches)
        return (trainer.params(state), trainer.opt_state(state), losses), state

    result, state = jax.jit(run)(params, opt_state, batches)
    return result, trainer.report(state)


def assert_same(actual, expected, tolerance=1e-10):
    """Equal structure and types, and values within `tolerance` of each leaf's largest."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if jnp.issubdtype(got.dtype, jax.dtypes.prng_key):
            got, wanted = jax.random.key_data(got), jax.random.key_data(wanted)
        got, wanted = np.asarray(got, float), np.asarray(wanted, float)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale)


def check_equal_to_dense(tx, params, batches, loss=loss_fn, tolerance=1e-10):
    result, report = sparse_run(loss, tx, params, batches)
    assert_same(result, dense_run(loss, tx, params, batches), tolerance)
    return report


def is_row_sparse(node):
    return isinstance(node, sparse.RowSparse)


def check_gradient(loss, params, *batch, sparse_tables=1, tolerance=1e-6):
    both = jax.jit(lambda *xs: [f(loss)(*xs) for f in (sparse.value_and_grad, jax.value_and_grad)])
    (value, grads), expected = both(params, *batch)
    found = list(filter(is_row_sparse, jax.tree.leaves(grads, is_leaf=is_row_sparse)))
    assert len(found) == sparse_tables
    for grad in found:
        grad.check_format()
    dense = jax.tree.map(
        lambda x: x.todense() if is_row_sparse(x) else x, grads, is_leaf=is_row_sparse
    )
    assert_same((value, dense), expected, tolerance)
