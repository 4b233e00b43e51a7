"""Which trainers may use a state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxgraph import GraphError, sparse

from .runs import assert_same

TABLE = jnp.ones(5)


def build(rate=1.0, weights=(1.0, 2.0), optimizer=optax.sgd):
    """New functions on each call, as when a notebook's cell runs again."""
    scales = np.array(weights, np.float32)

    def loss(table, row):
        return jax.nn.relu(table[row] * scales).sum()

    return sparse.Trainer(loss, optimizer(rate, momentum=0.5))


INJECTED = {"optimizer": optax.inject_hyperparams(optax.sgd)}
PAIRS = {
    "rate": ({}, {"rate": 0.5}, "optimizer"),
    "schedule": ({"rate": lambda n: 1 / (n + 1)}, {"rate": lambda n: 1 / (n + 2)}, "optimizer"),
    "injected rate": (INJECTED, INJECTED | {"rate": 0.5}, "optimizer"),
    "rule": ({}, {"optimizer": optax.rmsprop}, "optimizer"),
    "loss": ({}, {"weights": (1.0, 3.0)}, "loss"),
}


@pytest.mark.parametrize("name", PAIRS)
def test_every_method_refuses_another_trainers_state(name):
    *settings, difference = PAIRS[name]
    owner, other = (build(**x) for x in settings)
    state = owner.init(TABLE, 0)
    for call in (
        lambda: other.step(state, 0),
        lambda: jax.jit(other.step, donate_argnums=0)(state, 0),
        lambda: other.params(state),
        lambda: other.opt_state(state),
        lambda: other.rows(state, [0]),
        lambda: other.evaluate(state, lambda table: table[0]),
        lambda: other.report(state),
    ):
        with pytest.raises(GraphError, match=rf"test_other_trainers.py:\d+.*another {difference}"):
            call()
    assert_same(owner.params(state), TABLE)


def test_a_trainer_for_another_model_is_refused():
    other = sparse.Trainer(lambda params: params.head.sum(), optax.sgd(1.0))
    with pytest.raises(GraphError, match="another loss"):
        other.params(build().init(TABLE, 0))


def test_a_trainer_that_is_built_again_goes_on():
    first = build()
    state, _ = first.step(first.init(TABLE, 0), 0)
    state, _ = jax.jit(lambda state: build().step(state, 1))(state)
    assert build().params(state)[:2].tolist() == [-3.5, -2]


def test_one_optimizer_may_take_turns_on_two_losses():
    tx = optax.sgd(1.0, momentum=0.5)
    first, second = (sparse.Trainer(lambda table, k=k: table[jnp.array(k)], tx) for k in (0, 1))
    state, _ = second.step(first.step(first.init(TABLE))[0])
    assert first.params(state)[:2].tolist() == [-0.5, 0]


def test_the_cure_needs_no_old_trainer_and_keeps_the_momentum():
    state, _ = build().step(build().init(TABLE, 0), 0)
    slower = build(rate=0.5)
    taken, _ = slower.step(slower.init(state, 0, opt_state=state), 1)
    assert slower.params(taken)[:2].tolist() == [-2.75, -0.5]
    afresh, _ = slower.step(slower.init(state, 0), 1)
    assert slower.params(afresh)[:2].tolist() == [-2, -0.5]
