"""Numeric arguments that make no sense."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxgraph import GraphError, optim, sparse
from jaxgraph.sparse import RowSparse

ONES = np.ones((4, 2), np.float32)
CALLS = {
    "weight_decay": optim.add_decayed_weights,
    "wd_mult": lambda x: optim.add_decayed_weights(0.1, x).init(ONES),
    "lr_mult": lambda x: optim.scale_by_lr_mult(x).init(ONES),
    "scaler": optim.remove_not_finite,
    "lazy": optim.lazy,
    "argnums": lambda x: sparse.value_and_grad(jnp.sum, x)(ONES),
    "each of argnums": lambda x: sparse.value_and_grad(jnp.sum, (x,))(ONES),
    "shape": lambda x: RowSparse(ONES, None, (x, 2)),
    "zeros": lambda x: RowSparse.zeros((4, x)),
    "from_initializer": lambda x: RowSparse.from_initializer(jax.random.normal, None, (x,)),
    "empty": lambda x: RowSparse.empty((4, 2), capacity=x),
    "fromdense": lambda x: RowSparse.fromdense(ONES, capacity=x),
    "sum_duplicates": lambda x: RowSparse.ones((4, 2)).sum_duplicates(capacity=x),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_bad_number_is_refused_with_its_line(name):
    # After the learning rate, a decay is negative.
    negative = () if name in ("weight_decay", "scaler") else (-3,)
    for value in (float("nan"), float("inf"), "3", *negative):
        with pytest.raises(GraphError, match=r"test_bad_numbers.py:\d+"):
            CALLS[name](value)


def test_arrays_and_traced_settings_are_accepted():
    def both(decay, scaler):
        return optax.chain(optim.remove_not_finite(scaler), optim.add_decayed_weights(decay))

    tx = optax.inject_hyperparams(both)(np.float32(0.5), jnp.array(0.9))
    assert jax.jit(tx.update)(ONES, tx.init(ONES), ONES)[0][0, 0] == 1.5
