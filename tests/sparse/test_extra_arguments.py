"""What the trainer passes to an optimizer beside the gradients."""

import jax
import jax.numpy as jnp
import optax
import pytest

from jaxgraph import GraphError, sparse


def transform(update):
    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def by_value(updates, state, params=None, *, value=None, **_):
    return (updates if value is None else updates / value), state


def by_value_alone(grad, state, params=None, value=1.0):
    return grad / value, state


def by_grad(updates, state, params=None, *, grad=None, **_):
    return (updates if grad is None else grad / 4), state


def first_row(tx):
    trainer = sparse.Trainer(lambda table, row: -table[row], tx)
    state, _ = trainer.step(trainer.init(jnp.full(8, -4.0), 0), 0)
    assert trainer.report(state).sparse == ("params",)
    return trainer.params(state)[0]


OPTIONAL = {
    "value": transform(by_value),
    "no other keywords": optax.GradientTransformation(optax.init_empty_state, by_value_alone),
    "nested": optax.chain(optax.clip(9.0), optax.partition({0: transform(by_value)}, 0)),
    "compiled": transform(jax.jit(by_value)),
    "grad": optax.chain(optax.scale(7.0), transform(by_grad)),
}


@pytest.mark.parametrize("name", OPTIONAL)
def test_an_optional_argument_is_passed(name):
    assert first_row(OPTIONAL[name]) == -4.25


def test_an_optional_value_fn_is_refused_as_a_required_one_is():
    def search(updates, state, params=None, *, value_fn=None, **_):
        return (updates if value_fn is None else updates / value_fn(params)), state

    with pytest.raises(GraphError, match=r"calls value_fn(.|\n)*needs its own loop"):
        first_row(optax.chain(transform(search)))
