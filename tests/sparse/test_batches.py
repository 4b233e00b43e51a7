"""A batch that is no pytree is never taken for an earlier one."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxgraph import sparse


class Batch(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.split = "train"


class AttributeBatch(dict):
    __getattr__ = dict.__getitem__


def loss(table, batch):
    return (table[batch["ids"]] ** 2).sum()


def refilled(row, batch=AttributeBatch(ids=np.zeros(1, np.int32))):  # noqa: B008
    batch["ids"][0] = row
    return batch


@pytest.mark.parametrize("batch_of", [lambda row: Batch(ids=jnp.array([row])), refilled])
def test_each_step_trains_on_its_own_batch(batch_of):
    trainer = sparse.Trainer(loss, optax.sgd(0.25))
    state = trainer.init(jnp.ones((3, 1)), batch_of(0))
    for row in range(2):
        state, _ = trainer.step(state, batch_of(row))
    assert trainer.params(state).ravel().tolist() == [0.5, 0.5, 1.0]


def test_evaluate_and_gradients_follow_the_batch():
    table, trainer = jnp.arange(3.0)[:, None], sparse.Trainer(loss, optax.sgd(0.25))
    state = trainer.init(table, refilled(0))
    for row in (1, 2):
        assert trainer.evaluate(state, loss, refilled(row)) == row**2
        assert trainer.evaluate(state, functools.partial(loss, batch=refilled(row))) == row**2
        assert sparse.value_and_grad(loss)(table, refilled(row))[0] == row**2
