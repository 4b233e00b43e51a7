"""Ways to store, read and update tables that keep them sparse, and the choice by cost."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from jaxgraph import sparse

from .runs import assert_same, cases, check_equal_to_dense, problem
from .steps import ROWS, WIDTH, batches, check_step, normal, optax_step, score

ADAM, MOMENTUM = optax.adam(0.05, 0.5), optax.sgd(0.1, momentum=0.5)
CLIP = optax.clip_by_global_norm(0.5)
STACK, LEVELS = (3, 100, 4), np.arange(3)[:, None]
# The table's shape, and the lookup.
SPELLINGS = {
    "level and slot": (STACK, lambda t, i: t[LEVELS, i + LEVELS]),
    "level, then slot": (STACK, lambda t, i: jnp.stack([t[n][i + n] for n in range(3)])),
    "unstacked": (STACK, lambda t, i: jnp.stack([level[i] for level in t])),
    "level by id": (STACK, lambda t, i: t[i[0] % 3][i]),
    "every level": (STACK, lambda t, i: t[:, i]),
    "vmap": (STACK, lambda t, i: jax.vmap(lambda x, j: x[j])(t, i + LEVELS)),
    "map": (STACK, lambda t, i: lax.map(lambda x: (2 * x)[i], t)),
    "flattened": (STACK, lambda t, i: t.reshape(-1, 4)[i * 6]),
    "columns": ((ROWS, 8), lambda t, i: t[:, :4][i] * t[:, 4:][i // 2]),
    "split": ((ROWS, 8), lambda t, i: jnp.multiply(*(x[i] for x in jnp.split(t, 2, 1)))),
    "from a row on": ((ROWS, 4), lambda t, i: t[1::2][i // 2] + t[:5]),
    "root": ((ROWS, 4), lambda t, i: (t * jnp.sqrt(16))[i]),
    "by a number in the batch": ((ROWS, 4), lambda t, i: (t * i[0] / 50)[i]),
    "in a scan and a cond": (
        (ROWS, 4),
        lambda t, i: lax.map(lambda j: lax.cond(j > 20, lambda: t[j], lambda: -t[j + 1]), i),
    ),
    "recomputed": ((ROWS, 4), jax.checkpoint(lambda t, i: jnp.tanh(t[i]))),
    "stopped rows": ((ROWS, 4), lambda t, i: t[i] * lax.stop_gradient(t)[i // 2]),
}


def fitting(lookup):
    return lambda table, ids, targets: jnp.sum(jnp.sin(lookup(table, ids) - targets[0]))


@pytest.mark.parametrize(
    "name", cases(SPELLINGS, "level and slot", "level, then slot", "map", "columns", "root")
)
def test_ways_to_look_up(name, float64):
    shape, lookup = SPELLINGS[name]
    trainer, state = check_step(*optax_step(fitting(lookup), MOMENTUM, normal(t=shape)["t"]))
    report = trainer.report(state)
    assert (report.sparse, report.whole_passes) == (("state['params']",), 0)
    assert len(state._stored[0].stale_rows[0]) == np.prod(shape[:-1])


def test_a_hash_grid_needs_no_more_memory_than_a_dense_step(by_cost):
    def loss(table, slots):
        return jnp.mean((table[jnp.arange(16)[:, None], slots].sum((0, 2)) - 1) ** 2)

    table, trainer = jax.ShapeDtypeStruct((16, 2**19, 2), "float32"), sparse.Trainer(loss, ADAM)
    slots = jax.ShapeDtypeStruct((16, 32768), "int32")
    state = jax.eval_shape(trainer.init, table, slots)
    for function, first in [(trainer.step, state), (sparse.value_and_grad(loss), table)]:
        compiled = jax.jit(function, donate_argnums=0).lower(first, slots).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 3 * table.size * 4


ACCUMULATING = {
    "adam": optax.MultiSteps(optax.chain(CLIP, optax.adamw(0.01, weight_decay=0.1)), 3),
    "adagrad": optax.MultiSteps(optax.adagrad(0.1), 4, use_grad_mean=False),
    "clipped": optax.MultiSteps(optax.chain(CLIP, MOMENTUM), 2),
    "scheduled": optax.MultiSteps(optax.adagrad(0.1), lambda step: 2 + step % 3),
    "every": optax.chain(optax.apply_every(3), optax.adagrad(0.1)),
}


@pytest.mark.parametrize("name", cases(ACCUMULATING, "adam"))
def test_accumulation(name, float64):
    tx = optax.GradientTransformation(ACCUMULATING[name].init, ACCUMULATING[name].update)
    report = check_equal_to_dense(tx, *problem(1000 if name == "adam" else 100))
    assert (report.sparse, report.whole_passes) == (("params['table']",), 0), report


def test_accumulation_resumed_midway_and_with_more_ids_than_planned(float64):
    params = normal(table=(ROWS, WIDTH), head=(WIDTH,))
    step, plain = optax_step(score, ACCUMULATING["adagrad"], params)
    plain, _ = jax.jit(step)(plain, *batches(1, 9)[0])
    trainer, state = check_step(step, plain, [*batches(7, 2), *batches(4, 9), *batches(4, 2)])
    assert trainer.report(state).whole_passes == 6


def penalized(params, ids, targets):
    rows = params["table"][ids] * params["gain"]
    return jnp.mean((rows - targets) ** 2) + 0.01 * jnp.sum(params["table"] ** 2)


PENALIZED = {"sgd": optax.sgd(0.1), "clipped momentum": optax.chain(CLIP, MOMENTUM)}


@pytest.mark.parametrize("name", cases(PENALIZED, "clipped momentum"))
def test_a_penalty_on_the_whole_table(name, float64):
    report = check_equal_to_dense(PENALIZED[name], *problem(600), penalized)
    assert (report.sparse, report.whole_passes) == (("params['table']",), 1)


def test_a_penalty_under_accumulation_needs_no_pass(float64):
    tx = optax.MultiSteps(optax.sgd(0.1), 3)  # Optax may accumulate in float32.
    report = check_equal_to_dense(tx, *problem(40), penalized, tolerance=1e-8)
    assert (report.sparse, report.whole_passes) == (("params['table']",), 0)


@pytest.mark.thorough
def test_accumulation_that_skips_what_is_not_finite(float64):
    tx = optax.MultiSteps(ADAM, 3, should_skip_update_fn=optax.skip_not_finite)
    params, (ids, targets) = problem(30)
    report = check_equal_to_dense(tx, params, (ids, targets.at[10].set(np.nan)))
    assert (report.sparse, report.whole_passes) == (("params['table']",), 1), report


@pytest.mark.thorough
def test_a_penalty_stays_exact_in_float32_while_the_table_collapses():
    def loss(table, ids, _):
        return jnp.sum(table[ids] ** 2) + 1e-3 * jnp.sum(table**2)

    table = jnp.full((ROWS, WIDTH), 1e-2).at[:5].set(1e3)
    check_step(*optax_step(loss, optax.sgd(0.2), table), [(np.arange(5), 0.0)] * 40, 1e-4)


def mining(params, ids, targets):
    table = params["table"]
    hardest = jnp.argmin(table[ids] @ lax.stop_gradient(table).T, axis=1)
    return score(params, ids, targets) + (table[ids] * table[hardest]).mean()


@pytest.mark.parametrize("name", cases(["moving", "still"], "moving"))
def test_reading_all_rows_without_a_gradient(name, float64):
    tx = optax.chain(CLIP, ADAM if name == "moving" else optax.adagrad(0.1))
    trainer, state = check_step(*optax_step(mining, tx, normal(table=(ROWS, WIDTH), head=(WIDTH,))))
    report = trainer.report(state)
    assert report.sparse
    assert ("visited whole in each step" in str(report)) == (name == "moving")
    assert report.whole_passes == (12 if name == "moving" else 0)


def summed(lookup):
    return lambda table, ids: lookup(table, ids).sum()


def by_id(table, ids):
    return table[ids].sum()


DENSE = {
    "multiply after the lookup": (summed(lambda t, i: (t @ jnp.ones((4, 8)))[i]), MOMENTUM),
    "tied output layer": (summed(lambda t, i: t[i] @ t.T), optax.chain(CLIP, ADAM)),
    "A penalty on the whole table": (lambda t, i: by_id(t, i) + jnp.sum(t**2), ADAM),
    "before the lookup": (summed(lambda t, i: (t / jnp.linalg.norm(t, axis=1)[:, None])[i]), ADAM),
    "a padding row": (summed(lambda t, i: t.at[0].set(0)[i]), ADAM),
    "joined to other rows": (summed(lambda t, i: jnp.concatenate([jnp.zeros((1, 4)), t])[i]), ADAM),
    "another optimizer": (by_id, optax.chain(optax.adagrad(0.1), optax.keep_params_nonnegative())),
}


@pytest.mark.parametrize("reason", DENSE)
def test_what_goes_dense_says_why(reason):
    trainer = sparse.Trainer(*DENSE[reason])
    state = jax.eval_shape(trainer.init, np.ones((ROWS, 4), np.float32), np.array([1, 5]))
    (note,) = trainer.report(state).notes
    assert reason in note.message
    assert ("weight decay" in note.message) == ("penalty" in reason)


def descending(metric):
    def step(table, ids):
        grad = jax.grad(by_id)(table, ids)
        return table - grad, metric(grad)

    return step


STEPS = {
    "for a metric": descending(lambda grad: grad.sum(1).argmax()),
    "already writes only some of its rows": lambda t, i: t.at[i].add(-t[i] / 2),
    "looked up by id is not trained": lambda t, i: (t, t[i]),
}


@pytest.mark.parametrize("reason", STEPS)
def test_the_report_on_a_step_names_the_true_cause(reason):
    trainer = sparse.Trainer.from_step(STEPS[reason])
    state = jax.eval_shape(trainer.init, np.ones((ROWS, 4), np.float32), np.array([1, 5]))
    assert reason in str(trainer.report(state))


def test_gradients_for_each_example(float64):
    def step(table, ids, targets):
        each = jax.vmap(jax.grad(lambda t, i, y: jnp.sin(t[i] - y).sum()), (None, 0, 0))
        return (table - each(table, ids, targets).mean(0),)

    data = [(np.array([3, 3, -1, ROWS + 2, 7]), targets) for _, targets in batches(3)]
    trainer, state = check_step(step, normal(t=(ROWS, WIDTH))["t"], data)
    assert trainer.report(state).sparse == ("state",)


def test_tables_share_a_store_unless_they_are_treated_apart(float64):
    def loss(p, ids, targets):
        return jnp.sum(jnp.sin(p["a"][ids] * p["b"][ids % 7] + p["c"][ids // 2] - targets[0]))

    tx = optax.chain(
        CLIP, MOMENTUM, optax.masked(optax.scale(0.5), {"a": False, "b": False, "c": True})
    )
    params = normal(a=(ROWS, WIDTH), b=(7, WIDTH), c=(30, WIDTH))
    trainer, state = check_step(*optax_step(loss, tx, params))
    assert [len(x.stale_rows[0]) for x in state._stored] == [ROWS + 7, 30]
    expected = trainer.params(state)["b"][np.array([6, 0])]
    assert_same(trainer.evaluate(state, lambda s: s["params"]["b"][np.array([6, 0])]), expected)


def test_a_small_table_is_dense_because_that_is_faster(by_cost):
    trainer = sparse.Trainer(lambda p, ids: sum(by_id(x, ids) for x in p), ADAM)
    tables = [jax.ShapeDtypeStruct((rows, 32), "float32") for rows in (1_000_000, 300)]
    state = jax.eval_shape(trainer.init, tables, np.zeros(1024, int))
    assert state._plan.report.sparse == ("params[0]",)
    assert "params[1] is dense: that is faster" in str(state._plan.report)


def test_strict_dtype_promotion():
    tx = optax.chain(CLIP, MOMENTUM)
    with jax.numpy_dtype_promotion("strict"):
        trainer, state = check_step(
            *optax_step(by_id, tx, jnp.ones((9, 2))), [(np.array([1, 5]),)], 1e-5
        )
    assert trainer.report(state).sparse
