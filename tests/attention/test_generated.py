"""Generated attention with its gradient. Axes have equal lengths, so only values show a mix-up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.backends.checks import agree, normal, notes, with_gradient

from .checks import blocked

LENGTHS = {"b": 2, "h": 2, "g": 2, "t": 8, "s": 8, "w": 8, "x": 8}


def generated(seed):
    random = np.random.default_rng(seed)

    def some(optional, needed):
        return "".join(
            random.permutation([*(x for x in optional if random.random() < 0.6), *needed])
        )

    batch = some("bh", "")
    rows = batch + some("g", "t")
    q, k, v, scores, result = (
        some("", x) for x in (rows + "w", batch + "sw", batch + "sx", rows + "s", rows + "x")
    )
    key = scores.index("s")

    def spread(array, axes):
        array = jnp.einsum(f"{axes}->{''.join(x for x in scores if x in axes)}", array)
        return jnp.expand_dims(array, [place for place, x in enumerate(scores) if x not in axes])

    def shaped(axes, seed):
        return normal(*map(LENGTHS.get, axes), seed=seed)

    tri, term = jnp.tri(8, dtype=bool), some(batch, random.choice(["s", "t"]))
    changes = [
        lambda s, data: s / 3,
        lambda s, data: jnp.where(spread(tri, "ts"), s, -1e9),
        lambda s, data: jnp.where(spread(tri, "ts"), s, -1e9),
        lambda s, data: jnp.where(spread(tri, "st"), s, -1e9),
        lambda s, data: jnp.where(spread(~tri | jnp.tri(8, k=-3, dtype=bool), "ts"), -1e30, s),
        lambda s, data: s + spread(jnp.where(tri, 0, -jnp.inf), "ts"),
        lambda s, data: jnp.where(spread(data, term) > -0.5, s, -1e9),
        lambda s, data: s - 2 * spread(data, term),
    ]
    softmaxes = [
        lambda s: jax.nn.softmax(s, key),
        lambda s: jnp.exp(jax.nn.log_softmax(s, key)),
        lambda s: (
            (e := jnp.exp(s - lax.stop_gradient(s.max(key, keepdims=True))))
            / e.sum(key, keepdims=True)
        ),
        lambda s: jnp.exp(s - jax.nn.logsumexp(s, key, keepdims=True)),
    ]
    chosen, softmax = (
        random.choice(changes, random.integers(3), replace=False),
        random.choice(softmaxes),
    )

    def model(queries, keys, values, data):
        s = jnp.einsum(f"{q},{k}->{scores}", queries, keys)
        for change in chosen:
            s = change(s, data)
        return jnp.einsum(f"{scores},{v}->{result}", softmax(s), values)

    return model, [shaped(axes, place) for place, axes in enumerate((q, k, v, term))]


def check(seed):
    """Returns whether hidden keys were skipped."""
    model, args = generated(seed)
    fn, use = (model, with_gradient) if seed % 3 == 0 else (with_gradient(model), lambda f: f)
    fast = blocked(fn, 2)
    report = notes(fast.graph(*args))
    assert "at a time" in report
    agree(fn, fast, *args, use=use, rtol=1e-4, atol=1e-5)
    return "skips most" in report


def test_generated_attention():
    assert sum(map(check, range(5)))


@pytest.mark.thorough
@pytest.mark.parametrize("first", range(5, 305, 30))
def test_more_generated_attention(first):
    assert sum(map(check, range(first, first + 30)))
