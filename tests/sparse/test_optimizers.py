"""Trainer against dense optax, optimizer by optimizer."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxgraph import GraphError, optim, sparse

from .runs import ROWS, cases, check_equal_to_dense, dense_run, loss_fn, problem, sparse_run

TABLE = ("params['table']",)
RATE = optax.warmup_cosine_decay_schedule(0.0, 0.01, 20, 2500)
CLIP = optax.clip_by_global_norm(0.5)
REQUIRED = {
    "sgd": optax.sgd(RATE),
    "momentum": optax.sgd(RATE, momentum=0.9),
    "nesterov": optax.sgd(RATE, momentum=0.9, nesterov=True),
    "adagrad": optax.adagrad(RATE),
    "rmsprop": optax.rmsprop(RATE),
    "adadelta": optax.adadelta(lambda step: 100 * RATE(step)),
    "adam": optax.adam(RATE),
    "adamw": optax.adamw(RATE, weight_decay=0.1),
}


# The history relies on how sums round, which an optimizing compiler could change.
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("adamw", marks=pytest.mark.optimized),
        *cases([x for x in REQUIRED if x != "adamw"], "sgd", "momentum", "adagrad", "adadelta"),
    ],
)
def test_two_thousand_float32_steps(name):
    labels = {"table": "rows", "gain": "rest"}
    parts = optax.partition({"rows": REQUIRED[name], "rest": optax.sgd(1e-3)}, labels)
    tx, (params, batches) = optax.chain(CLIP, parts), problem(2000)
    (trained, opt_state, _), report = sparse_run(loss_fn, tx, params, batches)
    expected, expected_state, _ = dense_run(loss_fn, tx, params, batches)
    assert report.sparse == TABLE
    assert report.whole_passes <= 3
    moved = np.abs(np.subtract(expected["table"], params["table"])).max()
    assert np.abs(np.subtract(trained["table"], expected["table"])).max() < 1e-4 * moved
    for got, wanted in zip(*map(jax.tree.leaves, (opt_state, expected_state)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max())


def exported_optimizers():
    """Everything in optax that builds an optimizer from a learning rate."""
    for name, factory in inspect.getmembers(optax, inspect.isfunction):
        arguments = inspect.signature(factory).parameters
        if "learning_rate" in arguments and not name.startswith(("scale_by", "_")):
            # The required ones ran above, and the variants differ little from them.
            repeats = name in REQUIRED or name.startswith(
                ("optimistic_", "nadam", "radam", "adamax")
            )
            marks = [pytest.mark.thorough] if repeats else []
            yield pytest.param(factory, {"learning_rate": 0.01}, id=name, marks=marks)
    yield pytest.param(optax.polyak_sgd, {"max_learning_rate": 0.1}, id="polyak_sgd")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("factory", "options"), list(exported_optimizers()))
def test_every_optax_optimizer(factory, options, float64):
    name = factory.__name__
    tx = factory(**options, **({"key": 0} if name == "noisy_sgd" else {}))
    if name == "lbfgs":
        with pytest.raises(GraphError, match="needs its own loop"):
            sparse_run(loss_fn, tx, *problem(2))
        return
    report = check_equal_to_dense(tx, *problem(30, rows=40))
    assert (report.sparse == TABLE) != bool(report.notes)
    assert report.whole_passes == 0
    if name in ("lamb", "lars", "adafactor", "lion"):
        assert "params['table'] is dense: the optimizer given at runs.py:" in str(report)
    if name in ("adam", "adamw", "nadamw", "radam", "yogi", "sign_sgd", "polyak_sgd"):
        assert report.sparse == TABLE


def row_wise_adagrad():
    def update(grads, sums, params):
        sums = jax.tree.map(lambda g, s: 0.99 * s + jnp.mean(g**2, axis=-1), grads, sums)
        return jax.tree.map(
            lambda g, s: -0.1 * g / jnp.sqrt(s + 1e-3)[..., None], grads, sums
        ), sums

    def init(params):
        return jax.tree.map(lambda x: jnp.zeros(x.shape[:-1]), params)

    return optax.GradientTransformation(init, update)


def freeze_even_rows(updates, _):
    return updates | {"table": updates["table"] * (jnp.arange(ROWS) % 2)[:, None]}


COMPOSED = {
    "injected": optax.inject_hyperparams(optax.adamw)(RATE, weight_decay=0.1),
    "coupled decay": optax.chain(optax.add_decayed_weights(0.05), optax.sgd(RATE, momentum=0.99)),
    "masked, then averaged": optax.chain(
        optax.masked(optax.scale_by_adam(0.5, 0.9), {"table": True, "gain": False}),
        optax.ema(0.8),
        optax.add_decayed_weights(lambda step: 0.1 / (1 + step), {"table": True, "gain": False}),
        optax.scale(-0.01),
    ),
    "mean over all rows": optax.chain(optax.clip_by_block_rms(1e-3), optax.sgd(0.1, 0.5)),
    "accumulated": optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 3).gradient_transformation(),
    "row-wise state": row_wise_adagrad(),
    "frozen rows": optax.chain(optax.adagrad(0.1), optax.stateless(freeze_even_rows)),
    "plateau": optax.chain(optax.sgd(0.1, 0.9), optax.contrib.reduce_on_plateau(0.9, patience=20)),
}


@pytest.mark.parametrize("name", cases(COMPOSED, "masked, then averaged"))
def test_composed_optimizers_are_sparse_and_equal_to_rounding(name, float64):
    report = check_equal_to_dense(COMPOSED[name], *problem(60 if name == "injected" else 1100))
    assert report.sparse == TABLE
    assert report.whole_passes <= 2


@pytest.mark.thorough
def test_a_step_that_the_record_cannot_hold_visits_every_row(float64):
    eps = optax.piecewise_constant_schedule(1e-8, {10: 1e5})
    b1 = optax.piecewise_constant_schedule(0.9, {20: 1.111})
    tx = optax.inject_hyperparams(optax.adam)(0.01, b1=b1, eps=eps)
    report = check_equal_to_dense(tx, *problem(25))
    assert (report.sparse, report.whole_passes) == (TABLE, 6)


NOT_FINITE = {
    "recipe": optax.chain(CLIP, optim.remove_not_finite(0.9), optax.adadelta(1.0, 0.95)),
    "before the clip": optax.chain(optim.remove_not_finite(0.9), CLIP, optax.sgd(0.1, 0.9)),
    "after the optimizer": optax.chain(optax.adadelta(1.0), optim.remove_not_finite(1.1)),
    "skipped": optax.apply_if_finite(optax.adamw(RATE), 5),
    "unguarded": optax.chain(CLIP, optax.sgd(0.1)),
}


@pytest.mark.parametrize("name", cases(NOT_FINITE, "recipe"))
def test_steps_that_are_not_finite(name, float64):
    params, (ids, targets) = problem(40)
    targets = np.array(targets)
    targets[10, 0, 0], targets[25, 1, 1] = np.inf, np.nan
    report = check_equal_to_dense(NOT_FINITE[name], params, (ids, targets))
    assert report.sparse == TABLE
    assert report.whole_passes >= 1
    assert report.whole_passes <= 2 or name in ("after the optimizer", "unguarded")


@pytest.mark.parametrize(
    ("tx", "reason"),
    [
        (optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.01)), "no closed form"),
        (optax.adam(0.01, mu_dtype=jnp.bfloat16), "float32"),
        (optax.adam(0.01, b1=0.99, b2=0.5), "never shrink"),
        (optax.chain(optax.adam(0.01), CLIP), "over all its rows"),
        (optax.flatten(optax.sgd(0.1)), "may mix its rows"),
        (optax.stateless_with_tree_map(lambda g, _: -0.1 * (g - g.mean(0))), "dense"),
        (optax.stateless_with_tree_map(lambda g, _: -0.1 * jnp.roll(g, 1, 0)), "may mix its rows"),
    ],
)
def test_what_cannot_be_proved_is_dense_with_a_note(tx, reason):
    report = check_equal_to_dense(tx, *problem(5), tolerance=1e-5)
    assert not report.sparse
    assert reason in report.notes[0].message


@pytest.mark.thorough
def test_a_decay_too_small_for_float32_still_adds_up():
    trainer = sparse.Trainer(lambda table, row: table[row], optax.adamw(1e-4, weight_decay=1e-4))
    state = trainer.init(jnp.ones(50_000), 0)
    state, _ = jax.lax.scan(trainer.step, state, jnp.zeros(3000, int))
    assert trainer.report(state).whole_passes == 0
    assert float(trainer.params(state)[1]) == pytest.approx((1 - 1e-8) ** 3000, abs=1e-7)


rates = st.sampled_from([0.0, 0.5, 0.9])
fronts = st.sampled_from([optax.identity(), CLIP, optax.clip(0.2), optax.zero_nans()])
rules = st.one_of(
    st.builds(optax.trace, rates, st.booleans()),
    st.builds(optax.scale_by_rms, rates, st.just(1e-4), bias_correction=st.booleans()),
    st.builds(optax.scale_by_adam, rates, st.just(0.99), nesterov=st.booleans()),
)
backs = st.one_of(st.builds(optax.add_decayed_weights, rates), st.builds(optax.ema, rates))


@settings(max_examples=2)
@given(fronts, rules, backs, st.lists(st.integers(-12, 12), min_size=6, max_size=6).map(np.array))
def test_any_chain_on_any_ids(front, rule, back, ids):
    with jax.enable_x64():
        params, (_, targets) = problem(12, rows=10, batch=2)
        ids = jnp.asarray(np.concatenate([ids, -ids, ids // 2, ids]).reshape(12, 2))
        tx = optax.chain(front, rule, back, optax.scale_by_schedule(lambda step: -0.1 / (1 + step)))
        report = check_equal_to_dense(tx, params, (ids, targets))
    assert (report.sparse, report.whole_passes) == (TABLE, 0)
