"""Attention as people write it: values and gradients, with the weights never whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.backends.checks import normal, notes

from .checks import B, D, H, S, T, attend, blocked, check, qkv

LENGTHS = np.array([S, 5])


def causal():
    return jnp.tri(T, S, dtype=bool)


def padding():
    """With the causal mask, row 0 of the second example has no key at all."""
    return ((jnp.arange(S) < LENGTHS[:, None]) & (jnp.arange(S) >= np.arange(B)[:, None]))[
        :, None, None
    ]


def manual(s):
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def einsum_scaled_first(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q * 0.5, k, precision="highest"))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def keys_first(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bhkd,bhqd->kbqh", k, q), axis=0)
    return jnp.einsum("bhkd,kbqh->dqbh", v, weights)


def divided_late(q, k, v):
    s = q @ k.mT
    e = jnp.exp(s - lax.stop_gradient(s.max(-1, keepdims=True)))
    return (e @ v) / e.sum(-1)[..., None]


def with_logsumexp(q, k, v):
    s = q @ k.mT
    total = jax.nn.logsumexp(s, -1, keepdims=True)
    return jnp.exp(s - total) @ v, total


def heads_merged_into_the_batch(q, k, v):
    q, k, v = (x.reshape(B * H, -1, D) for x in (q, k, v))
    s = (q @ k.mT).reshape(B, H, T, S) + jnp.where(padding(), 0.0, -30.0)
    return jax.nn.softmax(s.reshape(B * H, T, S)) @ v


def groups_merged_for_the_softmax(q, k, v):
    s = jnp.einsum("gktd,ksd->tkgs", q, k[0]).reshape(T, H * B, S)
    weights = jax.nn.softmax(s * jnp.arange(1.0, H * B + 1)[:, None] / 6)
    return jnp.einsum("tkgs,ksd->tkgd", weights.reshape(T, H, B, S), v[0])


def two_softmaxes(q, k, v):
    first, second = (jax.nn.softmax(q[..., i::2] @ k[..., i::2].mT) for i in range(2))
    return (first - 0.3 * second) @ v


def unused_weights(q, k, v):
    weights = jax.nn.softmax(q @ k.mT)
    jnp.sort(weights.mean(1))
    return weights @ v


def alibi(s):
    return s - jnp.arange(H)[:, None, None] * jnp.abs(jnp.arange(T)[:, None] - jnp.arange(S)) / 8


def steps(**changes):
    return lambda q, k, v: attend(q, k, v, **changes)


SPELLINGS = {
    "one key head": lambda q, k, v: attend(q, k[:, :1], v[:, :1]),
    "vmap": jax.vmap(
        jax.vmap(jax.vmap(lambda q, k, v: jax.nn.softmax(k @ q) @ v, (0, None, None)))
    ),
    "manual softmax": steps(softmax=manual),
    "no maximum": steps(softmax=lambda s: (e := jnp.exp(s)) * (1 / e.sum(-1, keepdims=True))),
    "log softmax": steps(softmax=lambda s: jnp.exp(jax.nn.log_softmax(s))),
    "-1e9, empty rows": steps(before=lambda s: jnp.where(causal() & padding(), s, -1e9)),
    "-inf, empty rows": steps(before=lambda s: jnp.where(causal() & padding(), s, -jnp.inf)),
    "finfo, inverted": steps(before=lambda s: jnp.where(~causal(), jnp.finfo(s.dtype).min, s)),
    "where=": steps(softmax=lambda s: jax.nn.softmax(s, where=causal() & padding())),
    "added mask": steps(before=lambda s: s + (1 - jnp.tril(jnp.ones((T, S)))) * -1e4),
    "capped alibi": steps(before=lambda s: alibi(3 * jnp.tanh(s / 3))),
    **{
        fn.__name__: fn
        for fn in (
            *(einsum_scaled_first, keys_first, divided_late, with_logsumexp, two_softmaxes),
            *(heads_merged_into_the_batch, groups_merged_for_the_softmax, unused_weights),
        )
    },
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name):
    check(SPELLINGS[name], *qkv())


@pytest.mark.optimized
def test_a_learned_bias_and_temperature():
    def model(q, k, v, bias, temperature):
        return attend(q, k, v, lambda s: s * temperature + bias)

    check(model, *qkv(), normal(H, T, S), np.float32(0.7), may_hold=H * T * S)


def test_keys_on_a_grid():
    def model(q, k, v, by_row):
        def add_rows(s):
            return (s.reshape(B, H, T, 3, 5) + by_row[..., None]).reshape(s.shape)

        return attend(q, k, v, add_rows)

    check(model, *qkv(keys=15), normal(T, 3), having=(B, T, 5))


@pytest.mark.parametrize("block_size", [1, 2 * T])
def test_blocks_of_one_query_or_of_several_heads(block_size):
    model = SPELLINGS["-1e9, empty rows"]
    check(model, *qkv(), block_size=block_size, may_hold=block_size * S)


def test_a_shorter_last_block():
    def model(q, k, v, bias):
        return attend(q, k, v, lambda s: jnp.where(jnp.tri(11, S, dtype=bool), s + bias, -jnp.inf))

    check(model, *qkv(queries=11), normal(S), having=(11, S))


@pytest.mark.parametrize(("offset", "skips"), [(0, True), (-1, False)])
def test_hidden_keys_are_skipped_only_if_every_row_keeps_one(offset, skips):
    def model(q, k, v):
        return attend(q, k, v, lambda s: jnp.where(np.tri(11, k=offset, dtype=bool), s, -1e9))

    args = [x[0] for x in qkv(11, 11)]
    fast = check(model, *args, block_size=2, having=(11, 11), may_hold=11 * 11)
    assert ("skips most" in notes(fast.graph(*args))) == skips


def test_a_softmax_in_lower_precision_runs_as_it_is_written():
    def model(q, k, v):
        def rounded(s):
            return jax.nn.softmax(s.astype("bfloat16")).astype(s.dtype)

        return attend(q, k, v, lambda s: jnp.where(jnp.tri(T, dtype=bool), s, -1e9), rounded)

    report = notes(blocked(model, 2).graph(*qkv(keys=T)))
    assert "at a time" in report and "skips" not in report


def test_float16_with_the_softmax_in_float32():
    def model(q, k, v):
        return attend(q, k, v, softmax=lambda s: manual(s.astype("float32")).astype(s.dtype))

    check(model, *qkv(dtype=jnp.float16))


def test_half_precision_gradients_are_summed_in_float32():
    q, k, v = (jnp.ones((n, 1), jnp.bfloat16) for n in (1024, 2, 2))
    fast = check(attend, q, k, v, block_size=1, having=(1024, 2))
    # A sum in bfloat16 would stall at 128.
    assert jax.grad(lambda v: fast(q, k, v).astype("float32").sum())(v).tolist() == [[512], [512]]
