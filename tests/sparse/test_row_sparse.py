"""RowSparse and sparse.dot against dense arrays."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose, assert_array_equal

from jaxgraph import sparse
from jaxgraph.sparse import RowSparse

SHAPE = (6, 2)
X = RowSparse([[1.0, 2.0], [3.0, 4.0], [5.0, -9.0], [7.0, 7.0]], [4, 1, -2, 6], SHAPE)
DENSE = np.array([[0, 0], [3, 4], [0, 0], [0, 0], [6, -7], [0, 0]], np.float32)
OTHER = np.arange(1, 13, dtype=np.float32).reshape(SHAPE)


def assert_holds(array, dense):
    assert isinstance(array, RowSparse)
    assert_allclose(array.todense(), dense, rtol=1e-6)


def test_construction_and_format():
    assert_holds(X, DENSE)
    assert_holds(RowSparse.fromdense(DENSE), DENSE)
    assert_holds(RowSparse.empty(SHAPE) + X, DENSE)
    assert repr(X.sum_duplicates()) == "RowSparse(float32[6, 2], capacity=4, rows=[1, 4])"
    assert X.astype(jnp.int8).todense().dtype == jnp.int8
    X.sum_duplicates().check_format()
    RowSparse.empty(SHAPE, capacity=2).check_format()
    for ids, fault in [([2, 1], "rise"), ([1, 1], "rise"), ([-1, 2], "0 to 5"), ([1, 6], "0 to 5")]:
        with pytest.raises(ValueError, match=fault):
            RowSparse(np.ones((2, 2)), ids, SHAPE).check_format()
    assert not RowSparse([1.0], np.array([2**32 + 1]), (3,)).todense().any()


@pytest.mark.parametrize("shape", [(4,), (4, 2), (4, 2, 3)])
def test_rows_of_any_rank_and_jax_sparse(shape):
    dense = np.zeros(shape, np.float32)
    dense[[0, 2]] = np.random.default_rng(0).normal(size=(2, *shape[1:]))

    @jax.jit
    def round_trips(dense):
        array = RowSparse.fromdense(dense, capacity=3)
        ours = [array.to_bcoo(), *([array.to_bcsr()] if len(shape) > 1 else [])]
        theirs = [BCOO.fromdense(dense, nse=dense[(0,) * n].size, n_batch=n) for n in (0, 1)]
        return [x.todense() for x in (*ours, *map(RowSparse.from_jax_sparse, ours + theirs))]

    for result in round_trips(dense):
        assert_array_equal(result, dense)


def test_arithmetic():
    full = RowSparse(OTHER, None, SHAPE)
    assert_holds(X - 3 * X, -2 * DENSE)
    assert_holds(X + full, DENSE + OTHER)
    assert_holds(X * X, DENSE**2)
    assert_holds(X**2, DENSE**2)
    assert_holds(abs(-X), abs(DENSE))
    assert_holds(X.apply(jnp.tanh), np.tanh(DENSE))
    for factor in (OTHER, jnp.asarray(OTHER[0]), OTHER[:, :1], 2):
        assert_holds(factor * X, DENSE * factor)
        assert_holds(X / factor, DENSE / factor)
        assert_array_equal(factor - X, factor - DENSE)
        assert_array_equal(X + factor, DENSE + factor)
    assert X.sum() == DENSE.sum()


def test_subtracting_unsigned_numbers_does_not_wrap():
    small = RowSparse(np.array([[1, 2]], np.uint8), [1], SHAPE)
    assert_holds(X - small, DENSE - small.todense())
    assert_array_equal(X - OTHER.astype(np.uint8), DENSE - OTHER)
    assert_array_equal(2.0 - small, 2.0 - small.todense())


def test_adding_gradients_in_any_order():
    total = RowSparse(np.ones(3), [7, 1, 3], (9,)) + RowSparse(np.ones(3), [8, 1, 3], (9,))
    assert total.indices.tolist() == [1, 3, 7, 8, 9, 9]
    assert total.values.tolist() == [2, 2, 1, 1, 0, 0]


@jax.jit
def edits(ids, others):
    array = RowSparse(jnp.asarray(OTHER[:4]), ids, SHAPE)
    results = array.retain(others), array.at[others].set(5.0), array.at[others].add(1.0)
    return array.todense(), array[others], results


some_ids = st.lists(st.integers(-8, 7), min_size=4, max_size=4).map(np.array)


@settings(max_examples=40)
@given(some_ids, some_ids)
def test_reading_keeping_and_assigning_any_rows(ids, others):
    dense, rows, (kept, assigned, added) = edits(ids, others)
    assert_array_equal(dense, jnp.zeros(SHAPE).at[ids].add(OTHER[:4]))
    assert_array_equal(rows, dense.at[others].get(mode="fill", fill_value=0))
    assert_holds(kept, dense * jnp.zeros(SHAPE).at[others].set(1))
    assert_holds(assigned, dense.at[others].set(5))
    assert_holds(added, dense.at[others].add(1))
    for array in (kept, assigned, added):
        array.check_format()


def test_assignment_and_initializers_store_every_row():
    key, shape = jax.random.key(0), (10, 2)
    glorot = jax.nn.initializers.glorot_normal()
    for array, expected in [
        (RowSparse.empty(shape).at[:].set(0), 0),
        (RowSparse.empty(shape).at[...].set(np.array([1, 2])), [1, 2]),
        (RowSparse.full(shape, 2.0), 2),
        (RowSparse.zeros(shape), 0),
        (RowSparse.ones(shape), 1),
        (RowSparse.from_initializer(glorot, key, shape), glorot(key, shape)),
        (RowSparse.from_initializer(jax.random.normal, key, shape), jax.random.normal(key, shape)),
    ]:
        assert array.indices.tolist() == list(range(10))
        assert_holds(array, np.broadcast_to(expected, shape))


def test_scan_vmap_and_capacity():
    def accumulate(total, row):
        return (total + RowSparse(jnp.ones((1, 2)), row[None], SHAPE)).sum_duplicates(capacity=2), 0

    def run(rows):
        return jax.lax.scan(accumulate, RowSparse.empty(SHAPE, capacity=2), rows)[0]

    stack = jax.vmap(run)(jnp.array([[3, 0, 3], [0, 1, 2]]))
    fits, overflows = jax.vmap(RowSparse.todense)(stack)
    assert fits[:, 0].tolist() == [1, 0, 0, 2, 0, 0]
    assert jnp.isnan(overflows).any()
    with pytest.raises(ValueError, match="stack"):
        stack.todense()


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: RowSparse(np.ones((2, 3)), [0, 1], SHAPE), "one row of values for each index"),
        (lambda: RowSparse(np.ones((1, 2)), [0.5], SHAPE), "integers"),
        (lambda: RowSparse.fromdense(DENSE, capacity=1), "2 rows do not fit"),
        (lambda: jax.jit(RowSparse.fromdense)(DENSE), "capacity="),
        (lambda: X.apply(jnp.exp), "is not 0"),
        (lambda: X.apply(lambda x: x - x.mean()), "reduce_sum along rows"),
        (lambda: X.apply(lambda x: x * jnp.arange(9.0)[: len(x), None]), "slice along rows"),
        (lambda: X + RowSparse.ones((5, 2)), "differ in shape"),
        (lambda: X * np.ones(6), "does not broadcast"),
        (lambda: np.asarray(X), "todense"),
        (lambda: jax.tree.map(jnp.add, X, X), "RowSparse ids"),
        (lambda: sparse.dot(DENSE, OTHER), "CSR"),
        (lambda: sparse.dot(scipy.sparse.csr_array(DENSE), OTHER), "table with 2 rows"),
    ],
)
def test_bad_input(act, message):
    with pytest.raises((TypeError, ValueError), match=message):
        act()


@pytest.mark.parametrize(
    "tx", [optax.adam(0.1), optax.scale(-1), optax.sgd(0.1), optax.clip_by_global_norm(1.0)]
)
def test_stock_optax_is_refused(tx):
    for update in (tx.update, jax.jit(tx.update)):
        with pytest.raises(TypeError, match=r"optim\.lazy"):
            update({"table": X}, tx.init({"table": DENSE}))


def test_pickle_and_orbax(tmp_path):
    tree = {"some": X, "all": RowSparse(DENSE, None, SHAPE)}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", tree)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", tree)
    for copy in (restored, pickle.loads(pickle.dumps(tree))):
        assert jax.eval_shape(lambda x: x, jax.tree.leaves(copy)) == jax.eval_shape(
            lambda x: x, jax.tree.leaves(tree)
        )
        assert_holds(copy["some"], DENSE)
        assert_holds(copy["all"], DENSE)


MATRIX = np.array([[0, 2, 0, 0, 1, 0], [0, 0, 0, 0, 0, 0], [3, 4, 0, 0, 0, 0]], np.float32)


@pytest.mark.parametrize(
    "compress", [scipy.sparse.csr_matrix, jax.jit(lambda x: BCSR.fromdense(x, nse=7))]
)
def test_dot(compress):
    matrix = compress(MATRIX)
    for table in (X, DENSE):
        assert_allclose(jax.jit(lambda w: sparse.dot(matrix, w))(table), MATRIX @ DENSE)
        fn = sparse.value_and_grad(lambda w: (sparse.dot(matrix, w) ** 2).sum())
        _, grad = jax.jit(fn)(table)
        assert_holds(grad, 2 * MATRIX.T @ MATRIX @ DENSE)
    assert_allclose(sparse.dot(matrix, OTHER[:, 0]), MATRIX @ OTHER[:, 0])
    assert_holds(sparse.dot(matrix, OTHER[:3], transpose=True), MATRIX.T @ OTHER[:3])


def test_dot_with_a_transposed_or_empty_scipy_matrix():
    assert_holds(sparse.dot(scipy.sparse.csr_array(MATRIX).T, OTHER[:3]), MATRIX.T @ OTHER[:3])
    assert not sparse.dot(scipy.sparse.csr_array(0 * MATRIX), OTHER).any()
