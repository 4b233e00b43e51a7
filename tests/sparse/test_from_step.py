"""Trainer.from_step against the loop that it stands in for."""

import functools
import logging

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import PartitionSpec as P

import jaxgraph as jg
from jaxgraph import GraphError, sparse

from . import steps
from .meshes import AUTO, EXPLICIT, is_sharded_as, make_mesh, place
from .runs import assert_same, cases
from .steps import ROWS, WIDTH, batches, check_step, normal, optax_step, score
from .test_after_passes import equations_of, made_by

HERE = r"test_from_step.py:\d+.*"
LOOPS = ["linen", "nnx_split", "nnx_objects", "equinox", "haiku", "by_hand", "micro_batches"]


@pytest.mark.parametrize("name", cases(LOOPS, "linen", "nnx_objects", "equinox", "by_hand"))
def test_a_loop_as_users_write_it(name, float64):
    jit = eqx.filter_jit if name == "equinox" else jax.jit
    trainer, state = check_step(*getattr(steps, name)(), jit=jit)
    report = trainer.report(state)
    assert (len(report.sparse), report.notes) == (1 + (name == "by_hand"), ())
    assert report.whole_passes == 0


KERAS = {
    "AdamW": {"global_clipnorm": 1.0, "use_ema": True},
    "Adam": {"gradient_accumulation_steps": 3},
    "SGD": {"momentum": 0.9},
    "RMSprop": {},
    "Adagrad": {"clipnorm": 1.0},
    "Adadelta": {},
    "Nadam": {},
}


@pytest.mark.parametrize("name", cases(KERAS))
def test_the_optimizers_of_keras(name):
    trainer, state = check_step(*steps.keras_step(name, **KERAS[name]), tolerance=2e-5)
    assert trainer.report(state).sparse == ("state[0][0]",), trainer.report(state)
    assert trainer.report(state).whole_passes == 0


def momentum_step(**shapes):
    params = normal(table=(ROWS, WIDTH), head=(WIDTH,)) | normal(**shapes)
    return optax_step(score, optax.sgd(0.1, momentum=0.5), params)


@pytest.mark.parametrize("kind", cases([AUTO, EXPLICIT], AUTO))
def test_sharded_tables_that_share_a_store(kind, float64):
    def loss(p, ids, targets):
        return jnp.mean(((p["a"][ids] * p["b"][ids % 12]).sum(1) - targets) ** 2)

    tx = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, momentum=0.5))
    step, plain = optax_step(loss, tx, normal(a=(52, WIDTH), b=(12, WIDTH)))
    trainer, data = sparse.Trainer.from_step(jax.jit(step, donate_argnums=0)), batches(6)
    state = trainer.init(place(plain, make_mesh(kind), P("x")), *data[0])
    for batch in data:
        (state, found), (plain, expected) = trainer.step(state, *batch), step(plain, *batch)
        assert_same(found, expected)
    assert (len(trainer.report(state).sparse), len(state._stored)) == (2, 1)
    assert_same(trainer.train_state(state), plain)
    assert_same(trainer.rows(state, [11, 3], "b"), plain["params"]["b"][np.array([11, 3])])
    assert all(is_sharded_as(x, P("x")) for x in jax.tree.leaves(trainer.train_state(state)))


@pytest.mark.parametrize("order", cases(["inside", "outside"], "inside"))
def test_with_a_loss_head_in_blocks(order):
    def loss(p, ids, _):
        logits = p["table"][ids] @ p["words"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids).mean()

    def blocked(function):
        return jg.transform(function, jg.passes.blockwise(block_size=16))

    step, plain = optax_step(loss, optax.adagrad(0.1), normal(table=(ROWS, 2), words=(2, ROWS)))
    data = batches(2, 64)
    trainer = sparse.Trainer.from_step(blocked(step) if order == "inside" else step)
    run, state = (
        trainer.step if order == "inside" else blocked(trainer.step),
        trainer.init(plain, *data[0]),
    )
    assert any(map(made_by("blockwise"), equations_of(run, state, *data[0])))
    for batch in data:
        (state, _), (plain, _) = run(state, *batch), step(plain, *batch)
    assert trainer.report(state).sparse == ("state['params']['table']",)
    assert_same(trainer.train_state(state), plain, 1e-5)


def test_a_state_that_does_not_fit_is_refused_and_kept():
    (step, plain), batch = momentum_step(), batches()[0]
    for wrong, message in [
        (lambda *xs: step(*xs)[::-1], "result number 1"),
        (lambda *xs: (step(*xs)[0]["params"], 0), "structure of the state unchanged"),
        (lambda *xs: (step(*xs)[0] | {"params": {"head": "", "table": ""}}, 0), "other than an"),
    ]:
        with pytest.raises(GraphError, match=HERE + message):
            sparse.Trainer.from_step(wrong).init(plain, *batch)
    trainer = sparse.Trainer.from_step(step)
    state = trainer.init(plain, *batch)
    other = sparse.Trainer.from_step(optax_step(score, optax.sgd(0.2, 0.5), plain["params"])[0])
    for call, message in [
        (lambda: trainer.init(plain["params"], *batch), "It raised KeyError: 'params'"),
        (lambda: trainer.init(plain, batch[0]), "It raised TypeError"),
        (lambda: trainer.get(state, "heat"), "Did you mean 'head'. Name one of"),
        (lambda: trainer.step(plain, *batch), "where the state belongs"),
        (lambda: other.step(state, *batch), "another step"),
        (lambda: sparse.Trainer(score, optax.sgd(0.1)).step(state, *batch), "another loss"),
        (lambda: trainer.init(plain, *batch, opt_state=plain), "passes opt_state"),
        (lambda: trainer.set(state, "state['params']['table']", 0.0), "sparse table"),
        (lambda: trainer.set(state, lambda s: s["params"]["head"], [1, 2]), "of that type"),
    ]:
        with pytest.raises(GraphError, match=HERE + message):
            call()
    assert_same(sparse.Trainer.from_step(momentum_step()[0]).train_state(state), plain, 0)


def test_a_static_argument_and_a_step_that_returns_only_its_state():
    @functools.partial(jax.jit, static_argnums=2)
    def step(table, ids, count):
        return table - jax.grad(lambda t: t[ids[:count]].sum())(table)

    trainer, ids = sparse.Trainer.from_step(step), np.array([2, 0, 1])
    state = trainer.step(trainer.init(np.zeros(3, np.float32), ids, 1), ids, 2)
    assert trainer.train_state(state).tolist() == [-1, 0, -1]


def test_an_injected_rate_is_set_in_place(float64):
    tx = optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.5)
    weak = jnp.full((ROWS, WIDTH), 0.1)  # A step makes its type strong.
    step, plain = optax_step(score, tx, normal(head=(WIDTH,)) | {"table": weak})
    trainer, data = sparse.Trainer.from_step(step), batches(4)
    state = trainer.init(plain, *data[0])
    for batch in data:
        rate, table = trainer.get(state, "learning_rate") / 2, state._stored[0].stale_rows[0]
        state = trainer.set(state, "learning_rate", float(rate))
        assert state._stored[0].stale_rows[0] is table
        state, _ = trainer.step(state, *batch)
        plain, _ = step(optax.tree.set(plain, learning_rate=rate), *batch)
    assert_same(trainer.train_state(state), plain)
    assert (rate, trainer._step.usual._cache_size(), trainer.report(state).whole_passes) == (
        0.1 / 16,
        1,
        0,
    )


def test_evaluate_compiles_once_for_functions_that_compute_the_same(caplog):
    step, plain = momentum_step()
    trainer, ids = sparse.Trainer.from_step(step), np.array([1, 2])
    state, table = trainer.init(plain, *batches()[0]), np.asarray(plain["params"]["table"])

    def weighted(weights, shift):
        def fn(state, ids):
            return (
                jax.lax.map(lambda i: jax.nn.relu(state["params"]["table"][i + shift]), ids)
                @ weights
            )

        return trainer.evaluate(state, fn, ids), np.maximum(table[ids + shift], 0) @ weights

    for number, (shift, compiles) in enumerate([(0, True), (0, False), (1, True)]):
        caplog.clear()
        with jax.log_compiles():
            found, expected = weighted(np.arange(WIDTH, dtype=np.float32) + number, shift)
        assert ("Compiling" in caplog.text) == compiles
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_short_batch_is_compiled_quickly_until_it_is_common():
    trainer = sparse.Trainer(lambda table, ids: table[ids].sum(), optax.sgd(1.0))
    state, sizes = trainer.init(jnp.zeros(3), np.arange(3)), []
    for count in [3, *[2] * 18]:
        state, _ = trainer.step(state, np.arange(count))
        sizes.append(trainer._step._quick_steps.total())
    assert sizes == [*range(17), 16, 16]
    state, _ = jax.jit(trainer.step)(state, np.arange(1))
    assert trainer.params(state).tolist() == [-20, -19, -1]


def test_saving_the_raw_state_warns(tmp_path):
    step, plain = momentum_step()
    state = sparse.Trainer.from_step(step).init(plain, *batches()[0])
    with pytest.warns(UserWarning, match="stale.*train_state"):
        eqx.tree_serialise_leaves(tmp_path / "raw.eqx", state)
    with pytest.warns(UserWarning, match="stale"), ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "raw", state)


def test_a_large_table_that_goes_dense_logs_once(caplog):
    trainer = sparse.Trainer(lambda p, ids: sum(x[ids].sum() for x in p), optax.lamb(0.1))
    tables = [jax.ShapeDtypeStruct((rows, 16), "float32") for rows in (100_000, 100)]
    with caplog.at_level(logging.WARNING, "jaxgraph"):
        for _ in range(2):
            jax.eval_shape(trainer.init, tables, np.zeros(3, int))
    assert ["params[0] is dense" in record.message for record in caplog.records] == [True]
