import jax.numpy as jnp
import numpy as np
import pytest

from jaxgraph import optim


def test_known_answer():
    tx, params = optim.remove_not_finite(0.1), [jnp.array(x) for x in (1.0, 2.0, 3.0)]
    steps = [jnp.array(x) for x in (jnp.nan, jnp.inf, 0.123)]
    np.testing.assert_allclose(tx.update(steps, tx.init(params), params)[0], [0.9, 1.8, 0.123])


def test_one_bad_element_replaces_its_whole_tensor_and_keeps_the_dtype():
    tx, grad = optim.remove_not_finite(0.5), jnp.array([-jnp.inf, 1.0], jnp.bfloat16)
    update, _ = tx.update(grad, (), jnp.array([2.0, 4.0]))
    assert (update.tolist(), update.dtype) == ([1, 2], jnp.bfloat16)


def test_it_needs_the_parameters():
    with pytest.raises(ValueError, match="needs the parameters"):
        optim.remove_not_finite(0.9).update(jnp.ones(2), ())
