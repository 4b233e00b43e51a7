import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph as jg

X = jnp.array([1.0, -2.0, 4.0])


@pytest.mark.parametrize(
    ("expected", "actual", "message"),
    [
        ({"y": X}, {"y": X.at[2].add(0.5)}, r"output\['y'\] differs by 0.5.*index \[2\]"),
        ((X,), [X], "structure"),
        (X, X[:, None], r"float32\[3,1\]"),
        (X, X.astype(jnp.float16), "float16"),
        (jnp.asarray(1.0), jnp.float32(1), "weak_type"),
        (X, X.at[0].set(jnp.nan), "NaN"),
        (X.at[0].set(jnp.inf), X.at[0].set(-jnp.inf), "infinity"),
        (X.at[0].set(-1e9), X.at[0].set(-1e9).at[1].add(0.01), "differs by 0.01"),
        (X * 1e-20, X * 2e-20, "differs"),
        (X * 0, X * 1e-3, "differs"),
        (X + 0j, X + 1j, "differs"),
        (np.int32([2**30]), np.int32([2**30 + 1]), "by up to 1"),
        (np.array([True]), np.array([False]), "in 1 places"),
        (jax.random.key(0), jax.random.key(1), "differs"),
        ("a", "b", "'b', not 'a'"),
    ],
)
def test_disagreements(expected, actual, message):
    with pytest.raises(jg.MismatchError, match=message):
        jg.verify(lambda: expected, lambda: actual)
    assert jg.verify(lambda: expected, lambda: expected) == 0


def test_tolerances():
    assert 0 < jg.verify(jnp.sin, lambda x: jnp.sin(x) * (1 + 1e-6), X) < 1e-5
    assert jg.verify(jnp.sin, lambda x: jnp.sin(x) * 1.01, X, rtol=2e-2) > 1e-3
    jg.verify(jnp.zeros_like, lambda x: x * 1e-9, X, atol=1e-8)


def test_arguments_survive_donation_and_refs_are_compared():
    donating = jax.jit(lambda x: x + 1, donate_argnums=0)
    jg.verify(donating, donating, X)
    assert not X.is_deleted()
    with pytest.raises(jg.MismatchError, match=r"the Ref args\[0\]"):
        jg.verify(lambda ref: jax.ref.set(ref, ..., X * 2), lambda ref: None, jax.new_ref(X))
