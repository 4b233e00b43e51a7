"""What the first release pickled still opens. The file holds the objects that are rebuilt here."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

from jaxgraph import optim
from jaxgraph.sparse import RowSparse

from .runs import assert_same

SOME = RowSparse([[1.0, 2.0], [3.0, 4.0]], [2, 0], (3, 2))


@pytest.fixture(scope="module")
def stored():
    return pickle.loads((Path(__file__).parent / "first_release.pickle").read_bytes())


def test_arrays(stored):
    assert_same([stored["some"], stored["every"]], [SOME, RowSparse.ones((3, 2))], 0)
    assert stored["structure"] == jax.tree.structure(SOME)


def test_an_optimizer_goes_on_from_its_state(stored):
    front = optim.remove_not_finite(0.5), optim.add_decayed_weights(0.1, 1.0)
    tx = optim.lazy(optax.chain(*front, optax.adam(0.1), optim.scale_by_lr_mult(2.0)))
    table, update = jnp.ones((3, 2)), jax.jit(tx.update)
    _, state = update(SOME, tx.init(table), table)
    assert_same(update(SOME, stored["opt_state"], table), update(SOME, state, table), 1e-5)
