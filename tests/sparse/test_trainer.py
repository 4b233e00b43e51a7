"""The Trainer's interface, its known answers and its use of memory."""

import dataclasses
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

from jaxgraph import GraphError, optim, sparse

from .runs import assert_same, cases, check_equal_to_dense, dense_run, loss_fn, problem, sparse_run


def total(table, ids):
    return table[ids].sum()


def train(tx, table, all_ids, loss=total):
    trainer = sparse.Trainer(loss, tx)
    state = trainer.init(table, jnp.array(all_ids[0]))
    tables = []
    for ids in all_ids:
        state, _ = trainer.step(state, jnp.array(ids))
        tables.append(trainer.params(state))
    assert trainer.report(state).sparse == ("params",)
    return np.array(tables)


def test_momentum_acts_on_an_idle_row():
    assert train(optax.sgd(1.0, momentum=0.5), jnp.zeros(3), [0, 1, 0])[-1, 0] == -2.75


def test_weight_decay_acts_on_an_idle_row():
    tx = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1))
    assert train(tx, jnp.ones(3), [1, 1, 1])[-1, 0] == pytest.approx(0.970299)


def test_repeats_are_summed_before_the_clip():
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0))
    assert train(tx, jnp.zeros((3, 1)), [[0, 0]])[0, 0, 0] == pytest.approx(-1)


def test_adadelta_known_steps():
    def loss(table, row):
        return table[row] @ jnp.array([6.0, 8.0])

    tables = train(optax.adadelta(1.0, rho=0.5, eps=1e-7), jnp.zeros((3, 2)), [0, 0, 0], loss)
    steps = -np.diff(tables[:, 0, 0], prepend=0)
    np.testing.assert_allclose(steps, [0.00044721, 0.0005164, 0.00056904], rtol=1e-4)


def test_adam_reads_rows_that_are_up_to_date_and_rates_can_differ():
    def loss(tables, ids):
        return sum(jnp.sum((table[ids] - 1) ** 2) for table in tables)

    tx = optax.chain(optax.adam(0.1), optax.masked(optax.scale(0.1), [False, True]))
    params, batches = [jnp.zeros((2, 1))] * 2, (jnp.array([[0], [1], [1], [0]]),)
    result, report = sparse_run(loss, tx, params, batches)
    assert_same(result, dense_run(loss, tx, params, batches), 1e-5)
    assert len(report.sparse) == 2
    fast, slow = np.array(result[0])[:, 0, 0]
    assert fast == pytest.approx(10 * slow, rel=0.05)


def test_a_tied_table_is_dense_beside_a_sparse_one(float64):
    def loss(p, ids, _):
        def turn(state, row):
            return jnp.tanh(state + p["source"][row]), state @ p["tied"].T

        return jnp.mean(jax.lax.scan(turn, p["tied"][ids[0]], ids)[1] ** 2)

    params, batches = problem(20)
    params = {"source": params["table"], "tied": params["table"][::-1]}
    tx = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(0.5, momentum=0.9))
    report = check_equal_to_dense(tx, params, batches, loss)
    assert report.sparse == ("params['source']",)
    assert "test_trainer.py" in report.notes[0].source


@pytest.mark.thorough
def test_a_table_too_large_for_the_cache_with_rows_of_higher_rank():
    def loss(table, ids):
        return jnp.sum((table[ids] - 1) ** 2)

    ids = jnp.array([[0, 29_999], [5, 5], [-1, 30_000]])
    with jax.numpy_rank_promotion("raise"):
        report = check_equal_to_dense(
            optax.adam(0.1), jnp.zeros((30_000, 3, 12)), (ids,), loss, 1e-4
        )
    assert (report.sparse, report.whole_passes) == (("params",), 0)


def test_resuming_either_way(float64):
    tx, (params, batches) = optax.rmsprop(lambda step: 0.01 / (1 + step)), problem(30)
    first, second, third = zip(*(np.split(np.asarray(x), 3) for x in batches), strict=True)
    now, opt_state, _ = dense_run(loss_fn, tx, params, first)
    (now, opt_state, _), report = sparse_run(loss_fn, tx, now, second, opt_state)
    now, opt_state = pickle.loads(pickle.dumps((now, opt_state)))
    assert report.sparse
    assert_same(
        dense_run(loss_fn, tx, now, third, opt_state)[:2],
        dense_run(loss_fn, tx, params, batches)[:2],
    )


class Tagger(eqx.Module):
    embed: eqx.nn.Embedding
    dropout: eqx.nn.Dropout
    order: jax.Array
    activation: object


def test_a_module_with_aux_keys_and_a_changing_batch():
    def loss(model, ids, key, *, training):
        rows = jax.vmap(model.embed)(model.order[ids])
        rows = model.dropout(model.activation(rows), key=key, inference=not training)
        return jnp.sum(rows**2), {"rows": rows}

    key, tx = jax.random.key(0), optax.sgd(0.1, momentum=0.9)
    embed = eqx.nn.Embedding(20, 2, key=key)
    model = Tagger(embed, eqx.nn.Dropout(0.5), jnp.arange(20)[::-1], jnp.tanh)
    trainer = sparse.Trainer(loss, tx, has_aux=True)
    state = trainer.init(model, jnp.arange(3), key, training=True)
    opt_state = tx.init(eqx.filter(model, eqx.is_inexact_array))
    dense = eqx.filter_jit(eqx.filter_value_and_grad(loss, has_aux=True))
    for size in (30, 0, 30):
        ids, key = np.arange(size) % 7, jax.random.fold_in(key, size)
        state, result = trainer.step(state, ids, key, training=True)
        expected, grads = dense(model, ids, key, training=True)
        updates, opt_state = tx.update(grads, opt_state)
        model = eqx.apply_updates(model, updates)
        assert_same(result, expected, 1e-5)
    assert trainer.report(state).sparse == ("params.embed.weight",)
    assert trainer.params(state).activation is jnp.tanh
    assert_same(trainer.params(state).embed, model.embed, 1e-5)
    assert_same(trainer.opt_state(state), opt_state, 1e-5)


@pytest.mark.thorough
def test_a_later_batch_may_use_the_whole_table():
    def loss(table, ids, penalized):
        return table[ids].sum() + (jnp.sum(table**2) if penalized else 0)

    trainer = sparse.Trainer(loss, optax.sgd(1.0, momentum=0.5))
    state, _ = trainer.step(trainer.init(jnp.zeros(3), 0, False), 0, False)
    state, _ = trainer.step(state, 1, False)
    with pytest.warns(UserWarning, match="params is dense"):
        state, value = trainer.step(state, 2, True)
    assert (value, trainer.params(state).tolist()) == (3.25, [1.25, 0.5, -1.0])


def test_scipy_batches_and_a_row_sparse_table():
    traces = []

    def loss(table, bags):
        traces.append(bags)
        return sparse.dot(bags, table).sum()

    batches = [scipy.sparse.csr_array(np.eye(3, 50, 47 + i, np.float32)) for i in range(3)]
    trainer = sparse.Trainer(loss, optax.sgd(1.0))
    state = trainer.init(sparse.RowSparse.empty((50, 2)), batches[0])
    for bags in batches:
        state, _ = trainer.step(state, bags)
    assert trainer.report(state).sparse == ("params",)
    assert trainer.params(state)[46:][:, 0].tolist() == [0, -1, -2, -3]
    assert len(traces) == 2


def test_bad_input_loses_nothing():
    table, trainer = jnp.zeros(5), sparse.Trainer(total, optax.sgd(1.0, momentum=0.5))
    state = trainer.init(table, 0)
    here = r"test_trainer.py:\d+.*"
    with pytest.raises(GraphError, match=here + "needs an optax transform"):
        sparse.Trainer(total, optax.adam)
    with pytest.raises(GraphError, match=here + "where the state belongs"):
        trainer.step(table, 0)
    with pytest.raises(GraphError, match=here + "another optimizer"):
        sparse.Trainer(total, optax.adam(0.1)).step(state, 0)
    with pytest.raises(GraphError, match=here + "same optimizer"):
        trainer.init(table, 0, opt_state=optax.sgd(1.0, momentum=0.5).init(jnp.zeros(6)))
    with pytest.raises(TypeError):
        trainer.step(state, 0.5)
    with pytest.raises(AttributeError, match=r"trainer.params\(state\)"):
        _ = state.params
    with pytest.raises(TypeError, match="not a checkpoint"):
        pickle.dumps(state)
    before = trainer.params(state)
    new_state, _ = trainer.step(state, 0)
    with pytest.raises(GraphError, match=here + "used up"):
        trainer.step(state, 0)
    assert (table[0], before[0], trainer.params(new_state)[0]) == (0, 0, -1)


RULES = {"adamw": optax.adamw(optax.linear_schedule(0.1, 0, 100)), "adadelta": optax.adadelta(1.0)}


@pytest.mark.parametrize("name", cases(RULES, "adamw"))
def test_a_step_needs_nothing_as_large_as_the_table(name):
    tx = optax.chain(optax.clip_by_global_norm(1.0), optim.remove_not_finite(0.9), RULES[name])
    trainer, ids = sparse.Trainer(total, tx), jnp.arange(8)
    state = jax.eval_shape(trainer.init, jax.ShapeDtypeStruct((10**6, 64), "float32"), ids)
    large = jax.jit(trainer.step, donate_argnums=0).lower(state, ids).compile()
    memory = large.memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 10**6  # Not even one word a row.
    assert memory.argument_size_in_bytes < 10**6 * 4 * (3 * 64 + 4)
    copies = [line for line in large.as_text().splitlines() if " copy(" in line]
    assert not [line for line in copies if "[1000000" in line]


def test_reading_rows_and_evaluating_on_one_device():
    def loss(p, ids):
        return p["user"]["table"][ids].sum() + p["item"]["table"][ids] @ p["head"] @ ids

    def scores(p, ids, *, scale):
        return scale * p["user"]["table"][ids] @ p["item"]["table"].T

    params = {name: {"table": np.ones((5, 2), np.float32)} for name in ("user", "item")}
    trainer = sparse.Trainer(loss, optax.sgd(1.0, momentum=0.5))
    state = trainer.init(params | {"head": np.ones(2, np.float32)}, np.array([0]))
    for row in (4, 1, 1):
        state, _ = trainer.step(state, np.array([row]))
    now, ids = jax.device_get(trainer.params(state)), np.array([4, 0, -1, 1])
    for table in ("user", "params['user']['table']", lambda p: p["user"]["table"]):
        assert trainer.rows(state, ids, table)[:, 0].tolist() == [-0.75, 1, -0.75, -1.5]
    np.testing.assert_array_equal(trainer.rows(state, [1, 2], "head"), [now["head"][1], np.nan])
    assert_same(trainer.evaluate(state, scores, ids, scale=2.0), scores(now, ids, scale=2.0), 1e-6)
    for table, message in [(None, "several"), ("table", "several"), ("usr", "mean 'user'")]:
        with pytest.raises(GraphError, match=rf"test_trainer.py:\d+.*{message}"):
            trainer.rows(state, ids, table)


def test_evaluate_takes_any_callable_and_rows_explains_a_bad_one():
    @dataclasses.dataclass
    class Scaled:  # It cannot be hashed.
        factor: int

        def __call__(self, table, row):
            return self.factor * table[row]

    trainer, fn = sparse.Trainer(lambda table, row: table[row], optax.sgd(1.0)), Scaled(2)
    state = trainer.init(np.arange(8.0), 0)
    assert trainer.evaluate(state, fn, 3) == 6
    fn.factor = 5
    assert trainer.evaluate(state, fn, 3) == 15
    with pytest.raises(GraphError, match=r"test_trainer.py:\d+.*trainer.evaluate"):
        trainer.rows(state, [1], lambda table: table.T)
