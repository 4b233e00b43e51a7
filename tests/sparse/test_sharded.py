"""Trainer on row-sharded tables, against a dense run on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.sharded import bytes_exchanged, bytes_held, compile_step
from jaxgraph import GraphError, optim, sparse

from .meshes import AUTO, EXPLICIT, holds_whole, is_sharded_as, make_mesh, place, sharded_run
from .runs import assert_same, dense_run, loss_fn

ROWS, WIDTH = 404, 3
CLIP = optax.clip_by_global_norm(0.05)
# Optax computes a schedule in float32, where these rates are exact however they are compiled.
RATE = optax.linear_schedule(2**-5, 2**-6, 8)
ADAMW = optax.chain(CLIP, optax.adamw(RATE, 0.5, weight_decay=0.1))
MOMENTUM = optax.chain(CLIP, optax.sgd(0.5, momentum=0.9))


def problem(batch):
    """Ids spread evenly, all on one shard, on all but one, out of range, and all the same."""
    rng = np.random.default_rng(0)
    ranges = [(0, ROWS), (0, 101), (303, ROWS), (101, ROWS), (-500, 500), (202, 203), (0, ROWS)]
    ids = np.stack([rng.integers(*limits, batch) for limits in ranges])
    params = {"table": rng.normal(size=(ROWS, WIDTH)), "gain": np.ones(WIDTH)}
    return params, (ids, rng.normal(size=(*ids.shape, WIDTH)))


def with_sharded_table(params, mesh):
    return params | {"table": place(params["table"], mesh, P("x"))}


def test_adamw_with_a_split_batch_and_reading_rows(float64):
    mesh, (params, batches) = make_mesh(AUTO), problem(400)
    trainer, state, result = sharded_run(
        loss_fn, ADAMW, with_sharded_table(params, mesh), batches, NamedSharding(mesh, P("x"))
    )
    expected = dense_run(loss_fn, ADAMW, params, batches)
    assert_same(result, expected)
    assert (trainer.report(state).sparse, trainer.report(state).whole_passes) == (
        ("params['table']",),
        0,
    )
    for leaf in jax.tree.leaves((state, result[:2])):
        assert leaf.size <= WIDTH or is_sharded_as(leaf, P("x"))

    ids = np.array([[403, 5, 403], [-1, ROWS, 202], [0, -999, 101]])
    rows = trainer.rows(state, ids)
    assert rows.is_fully_replicated
    assert_same(rows, jnp.take(expected[0]["table"], ids, axis=0))


def test_plain_code_on_an_explicit_mesh_resumes_on_fewer_devices(float64, tmp_path):
    params, batches = problem(7)
    first, second = ([x[part] for x in batches] for part in (slice(4), slice(4, None)))
    mesh, smaller = make_mesh(EXPLICIT), make_mesh(EXPLICIT, devices=2)
    with jax.set_mesh(mesh):
        run = sharded_run(loss_fn, MOMENTUM, with_sharded_table(params, mesh), first)
    trainer, state, (*saved, _) = run
    assert trainer.report(state).sparse
    assert jax.typeof(saved[0]["table"]).sharding.spec == P("x", None)

    def on_smaller(x):
        sharding = NamedSharding(smaller, x.sharding.spec)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", saved)
        checkpointer.wait_until_finished()
        now, opt_state = checkpointer.restore(tmp_path / "saved", jax.tree.map(on_smaller, saved))
    _, _, result = sharded_run(loss_fn, MOMENTUM, now, second, opt_state=opt_state)
    assert result[0]["table"].sharding.num_devices == 2
    assert_same(result[:2], dense_run(loss_fn, MOMENTUM, params, batches)[:2])


def test_code_written_for_explicit_axes_inside_scan(float64):
    def loss(params, ids, targets):
        rows = params["table"].at[ids].get(out_sharding=P("x"))
        assert jax.typeof(rows).sharding.spec in (P("x", None), P(None, None))
        return jnp.mean((jax.sharding.reshard(rows * params["gain"], P("x")) - targets) ** 2)

    mesh, tx, (params, batches) = make_mesh(EXPLICIT), optax.sgd(0.1), problem(8)
    trainer = sparse.Trainer(loss, tx)

    @jax.jit
    def run(params, batches):
        state = trainer.init(params, *(x[0] for x in batches))
        state, losses = jax.lax.scan(lambda s, batch: trainer.step(s, *batch), state, batches)
        return (trainer.params(state), trainer.opt_state(state), losses), state

    with jax.set_mesh(mesh):
        result, state = run(with_sharded_table(params, mesh), place(batches, mesh, P(None, "x")))
    assert trainer.report(state).sparse
    assert_same(result, dense_run(loss_fn, tx, params, batches))


def test_a_loss_that_closes_over_arrays_on_an_explicit_mesh(float64):
    def closing_over(weights, order):
        return lambda params, ids, targets: loss_fn(params, order[ids], targets * weights)

    mesh, tx, (params, batches) = make_mesh(EXPLICIT), optax.sgd(0.1), problem(8)
    constants = np.arange(1.0, 1 + WIDTH), np.arange(ROWS)[::-1]
    loss = closing_over(*place(constants, mesh, P()))
    trainer, state, result = sharded_run(loss, tx, with_sharded_table(params, mesh), batches)
    assert trainer.report(state).sparse
    assert_same(result, dense_run(closing_over(*map(jnp.asarray, constants)), tx, params, batches))


def test_closed_over_arrays_that_cannot_be_served():
    mesh, (params, batches) = make_mesh(EXPLICIT), problem(8)
    params, batch = with_sharded_table(params, mesh), [x[0] for x in batches]
    scale, frozen = place(np.float32(0.1), mesh, P()), params["table"]

    def scaled(*args):
        return scale * loss_fn(*args)

    for loss, tx, message in [
        (lambda p, ids, _: (p["table"][ids] * frozen[ids]).sum(), MOMENTUM, "in the batch"),
        (scaled, optax.lamb(0.1), "in the batch"),  # It would have to gather the table.
        (loss_fn, optax.inject_hyperparams(optax.sgd)(scale), "Python numbers"),
    ]:
        trainer = sparse.Trainer(loss, tx)
        with pytest.raises(GraphError, match=rf"(?s)test_sharded.py:\d+.*closes over.*{message}"):
            jax.eval_shape(trainer.step, jax.eval_shape(trainer.init, params, *batch), *batch)


@pytest.mark.thorough
def test_several_tables_on_two_axes(float64):
    def loss(p, ids, targets):
        rows = p["table"][ids] + p["table"][jnp.argmax(p["tied"][ids[:3]], 1) * 150].sum(0)
        rows += p["everywhere"][ids % 5] * p["both"][ids[::-1]][:, None]
        return jnp.mean((rows * p["gain"] - targets) ** 2) + jnp.mean(rows @ p["tied"].T) ** 2

    def by_row_number(updates, _):
        return updates | {"both": updates["both"] * jnp.arange(ROWS)}

    mesh, (params, batches) = make_mesh(EXPLICIT, EXPLICIT), problem(12)
    table = params["table"]
    params |= {"both": table[:, 0], "everywhere": table[:5], "tied": table[::-1]}
    specs = {"table": P("x"), "both": P(("x", "y")), "tied": P("y")}
    placed = params | {name: place(params[name], mesh, spec) for name, spec in specs.items()}
    tx = optax.chain(optax.stateless(by_row_number), CLIP, optax.adagrad(0.1))
    trainer, state, result = sharded_run(loss, tx, placed, batches, NamedSharding(mesh, P("y")))
    assert_same(result, dense_run(loss, tx, params, batches))
    assert len(trainer.report(state).sparse) == 3
    for name, sums in result[1][2][0].sum_of_squares.items():
        assert is_sharded_as(sums, specs.get(name, P()))
        assert is_sharded_as(result[0][name], specs.get(name, P()))


@pytest.mark.thorough
def test_steps_that_are_not_finite_or_use_the_whole_table(float64):
    def penalized(params, ids, targets):
        return loss_fn(params, ids, targets) + jnp.mean(params["table"] ** 2)

    mesh, (params, batches) = make_mesh(AUTO), problem(8)
    batches[1][2, 0, 0] = np.inf
    tx = optax.chain(optim.remove_not_finite(0.9), MOMENTUM)
    trainer, state, result = sharded_run(loss_fn, tx, with_sharded_table(params, mesh), batches)
    now, opt_state, _ = expected = dense_run(loss_fn, tx, params, batches)
    assert_same(result, expected)
    assert trainer.report(state).whole_passes == 1

    last = [x[-1:] for x in batches]
    now, _, (value,) = dense_run(penalized, tx, now, last, opt_state)
    with pytest.warns(UserWarning, match="is dense"):
        state, found = sparse.Trainer(penalized, tx).step(state, *(x[0] for x in last))
    assert_same((trainer.params(state), found), (now, value))


def test_a_table_on_the_dense_path_stays_sharded(float64):
    mesh, tx, (params, batches) = make_mesh(EXPLICIT), optax.lamb(0.01), problem(8)
    trainer, state, result = sharded_run(
        loss_fn, tx, with_sharded_table(params, mesh), batches, NamedSharding(mesh, P("x"))
    )
    assert_same(result, dense_run(loss_fn, tx, params, batches))
    assert "trust ratio" in str(trainer.report(state))
    assert trainer.rows(state, np.zeros(0, int), "table").shape == (0, WIDTH)
    assert is_sharded_as(result[1][0].mu["table"], P("x"))
    batch = place([x[0] for x in batches], mesh, P("x"))
    assert not holds_whole(jax.jit(trainer.step).lower(state, *batch).compile(), ROWS)


def test_traffic_and_memory_do_not_grow_with_the_table():
    sharding = NamedSharding(make_mesh(AUTO), P("x"))
    trainer = sparse.Trainer(lambda table, ids: jnp.sum(table[ids] ** 2), MOMENTUM)
    ids, rows = jax.device_put(np.arange(4096, dtype=np.int32), sharding), 10**6
    tables = [jax.ShapeDtypeStruct((n, 64), "float32", sharding=sharding) for n in (20_000, rows)]
    small, large = (compile_step(trainer, table, ids) for table in tables)
    # Rows go out and gradients come back, for a quarter of the ids and with room to spare.
    assert 2 * 1024 * 256 < bytes_exchanged(small) == bytes_exchanged(large) < 3 * 1024 * 256
    share = rows * 256 // 4
    assert bytes_held(large) < 1.1 * 2 * share
    copies = [line for line in large.as_text().splitlines() if " copy(" in line]
    assert not [line for line in copies if f"[{rows // 4}" in line]
    assert not holds_whole(large, rows)

    there_and_back = jax.jit(lambda table: trainer.params(trainer.init(table, ids)))
    compiled = there_and_back.lower(tables[1]).compile()
    assert bytes_exchanged(compiled) == 0
    assert not holds_whole(compiled, rows)


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_a_mesh_makes_no_optimizer_dense(kind):
    mesh, (params, batches) = make_mesh(kind), problem(8)
    params, batch = with_sharded_table(params, mesh), [x[0] for x in batches]
    for tx in (
        optax.chain(CLIP, optim.remove_not_finite(0.9), optax.adadelta(1.0)),
        optax.chain(optax.zero_nans(), optax.clip(1.0), optax.rmsprop(0.1)),
        optax.apply_if_finite(optax.adagrad(0.1), 3),
    ):
        trainer = sparse.Trainer(loss_fn, tx)
        state = jax.eval_shape(trainer.init, params, *batch)
        assert "sparse tables [\"params['table']\"]" in repr(state)
        jax.eval_shape(trainer.step, state, *batch)


def test_shardings_that_cannot_be_served():
    mesh, table = make_mesh(AUTO), np.zeros((8, 4), np.float32)
    trainer = sparse.Trainer(lambda p: p["a"][jnp.arange(2)].sum() + p["b"].sum(), optax.sgd(1.0))
    backwards = Mesh(mesh.devices[::-1], ("x",), axis_types=(AUTO,))
    on_host = NamedSharding(mesh, P("x"), memory_kind="pinned_host")
    for a, b, message in [
        (place(table, mesh, P(None, "x")), table, "parts of a row"),
        (place(table, make_mesh(EXPLICIT, EXPLICIT), P("x", "y")), table, "parts of a row"),
        (place(table, mesh, P("x")), place(table, backwards, P("x")), "different meshes"),
        (place(table, make_mesh(EXPLICIT, AUTO), P(("x", "y"))), table, "both Auto and Explicit"),
        (jax.device_put(table, on_host), table, "pinned_host memory"),
    ]:
        with pytest.raises(GraphError, match=rf"params\['a'\].*test_sharded.py:\d+.*{message}"):
            trainer.init({"a": a, "b": b})


def test_rows_that_do_not_divide_are_not_copied_silently():
    sharding = NamedSharding(make_mesh(AUTO), P("x"))
    trainer = sparse.Trainer(lambda table: table[jnp.arange(2)].sum(), optax.sgd(1.0))

    def start():
        return trainer.init(jax.lax.with_sharding_constraint(jnp.ones((9, 2)), sharding))

    with pytest.warns(UserWarning, match=r"test_sharded.py:\d+.*9 rows.*multiple of 4"):
        jax.eval_shape(start)


def test_more_rows_than_int32_can_name(float64):
    trainer = sparse.Trainer(lambda table, ids: table[ids].sum(), optax.sgd(1.0))
    table, ids = jax.ShapeDtypeStruct((2**32, 1), "float32"), np.array([2**31])
    with pytest.raises(GraphError, match="Split it into several tables"):
        jax.eval_shape(lambda table: trainer.step(trainer.init(table, ids), ids), table)


def test_a_loop_of_your_own_needs_auto_axes():
    mesh = make_mesh(EXPLICIT)
    table, ids = place(np.ones((8, 2), np.float32), mesh, P("x")), np.array([5, 1])
    fn = sparse.value_and_grad(lambda table: table.at[ids].get(out_sharding=P()).sum())
    with jax.set_mesh(mesh), pytest.raises(GraphError, match=r"test_sharded.py:\d+.*Auto axes"):
        fn(table)


def test_gradients_inside_shard_map():
    def gradient(table, ids):
        return sparse.value_and_grad(lambda t: (t[ids] ** 2).sum())(table)[1].todense()

    each = jax.shard_map(gradient, mesh=make_mesh(AUTO), in_specs=P("x"), out_specs=P("x"))
    assert jax.jit(each)(jnp.ones(8), jnp.arange(4) % 2).tolist() == [2, 0, 0, 2] * 2
