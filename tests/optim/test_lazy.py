import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxgraph import GraphError, optim, sparse
from jaxgraph.sparse import RowSparse

PARAMS = {"a": jnp.arange(10.0).reshape(5, 2), "b": jnp.ones((5, 2)), "dense": jnp.ones((5, 2))}
LABELS = {"a": "adam", "b": "sgd", "dense": "adam"}


def step(tx, params, state, grads):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def test_an_idle_row_gets_no_momentum():
    tx, table = optim.lazy(optax.sgd(1.0, momentum=0.5)), jnp.zeros(2)
    state = tx.init(table)
    for row in [0, 1, 0]:
        table, state = step(tx, table, state, RowSparse([1.0], [row], (2,)))
    assert table[0] == -2.5


@pytest.mark.parametrize(
    "inner",
    [
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=0.1)),
        optax.partition({"adam": optax.adam(0.1), "sgd": optax.sgd(0.1, 0.9)}, LABELS),
        optax.apply_if_finite(optax.adagrad(0.1), 3),
        optax.stateless_with_tree_map(lambda g, _: g.at[:, 0].set(1)[:, ::-1] / jnp.vdot(g, g)),
    ],
)
def test_listed_rows_get_the_dense_update_and_others_none(inner):
    tx, params, state = optim.lazy(inner), PARAMS, inner.init(PARAMS)
    lazy_step, dense_step = (jax.jit(step, static_argnums=0) for _ in range(2))
    for ids in ([3, 0, 3], [1, 5, 0], [4, 3, 3]):
        grad = RowSparse(jnp.arange(1.0, 7).reshape(3, 2), ids, (5, 2))
        grads = {"a": grad, "b": -grad, "dense": grad.todense()}
        as_dense = grads | {"a": grad.todense(), "b": -grad.todense()}
        old, expected = (params, state), dense_step(inner, params, state, as_dense)
        params, state = lazy_step(tx, params, state, grads)
        listed = np.isin(np.arange(5), ids)[:, None]
        found, _ = jax.tree.flatten_with_path((params, state))
        for (path, got), before, after in zip(
            found, *map(jax.tree.leaves, (old, expected)), strict=True
        ):
            is_table = got.ndim == 2 and "dense" not in jax.tree_util.keystr(path)
            wanted = np.where(listed, after, before) if is_table else after
            np.testing.assert_allclose(got, wanted, rtol=1e-5)


@pytest.mark.parametrize(
    "inner",
    [
        optax.lamb(0.1),
        optax.adafactor(0.1),
        optax.clip_by_block_rms(1.0),
        optax.flatten(optax.adam(1.0)),
        optax.stateless_with_tree_map(lambda g, _: g.at[0].set(0)),
        optax.stateless_with_tree_map(lambda g, _: g * (jnp.arange(len(g)) > 1)[:, None]),
        optax.stateless_with_tree_map(lambda g, _: g[::-1]),
        optax.stateless_with_tree_map(lambda g, _: g * jnp.arange(9.0)[: len(g), None]),
        optax.stateless_with_tree_map(lambda g, _: jnp.roll(g, 1, 0)),
        optax.stateless_with_tree_map(lambda g, p: g @ ((g + p).T @ p)),
    ],
)
def test_an_optimizer_that_is_not_row_wise_is_refused(inner):
    tx, table = optim.lazy(inner), PARAMS["a"]
    with pytest.raises(GraphError, match=r"test_lazy.py:\d+"):
        tx.update(RowSparse(jnp.ones((5, 2)), [0] * 5, table.shape), tx.init(table), table)


@pytest.mark.parametrize("power", [1, 2])
def test_nothing_table_sized_is_allocated(power):
    tx, table = optim.lazy(optax.adam(0.1)), jax.ShapeDtypeStruct((10**6, 8), "float32")

    def train(table, state, ids):
        loss, grad = sparse.value_and_grad(lambda table: jnp.sum(table[ids] ** power))(table)
        return step(tx, table, state, grad), loss

    arguments = table, jax.eval_shape(tx.init, table), jnp.array([5, 3])
    compiled = jax.jit(train, donate_argnums=(0, 1)).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10**5


LABELS = {
    "tree": {"table": "rows", "head": "rest"},
    "by rank": lambda tree: jax.tree.map(lambda x: "rows" if x.ndim == 2 else "rest", tree),
    "by path": lambda tree: jax.tree.map_with_path(
        lambda path, _: "rows" if "table" in jax.tree_util.keystr(path) else "rest", tree
    ),
}


@pytest.mark.parametrize("name", LABELS)
def test_inside_a_partition(name):
    parts = {"rows": optim.lazy(optax.sgd(1.0, 0.5)), "rest": optax.sgd(2.0)}
    tx, params = (
        optax.multi_transform(parts, LABELS[name]),
        {"table": jnp.zeros((3, 1)), "head": jnp.zeros(1)},
    )
    state, update = tx.init(params), jax.jit(tx.update)
    for row in (0, 1, 0):
        grads = {"table": RowSparse([[1.0]], [row], (3, 1)), "head": jnp.ones(1)}
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
    assert (params["table"].ravel().tolist(), params["head"].tolist()) == ([-2.5, -1, 0], [-6])


def test_equinox_is_told_how_to_apply_the_updates():
    model, tx = eqx.nn.Embedding(weight=jnp.zeros((3, 1))), optim.lazy(optax.sgd(1.0))
    grads = eqx.tree_at(lambda m: m.weight, model, RowSparse([[1.0]], [2], (3, 1)))
    updates, _ = tx.update(grads, tx.init(model), model)
    with pytest.raises(TypeError, match=r"optax\.apply_updates"):
        eqx.apply_updates(model, updates)
    arrays, rest = eqx.partition(model, eqx.is_inexact_array)
    assert eqx.combine(optax.apply_updates(arrays, updates), rest).weight[2] == -1
