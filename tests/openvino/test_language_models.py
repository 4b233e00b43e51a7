"""Weights in bfloat16, scanned layers and key-value caches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph.partition.backends._openvino import freezing
from jaxgraph.partition.backends._openvino.engine import Engine

from .checks import normal, on_engine, spy

X, STACKED = normal(4, 32), normal(3, 32, 32) / 6
HALVED = STACKED.astype(jnp.bfloat16)
HEADS, TOKENS, WIDTH = 2, 256, 16


def layer(h, w):
    return jnp.tanh(h @ w), h.sum()


def operand_shapes(fast, *args):
    """Of what the engines are given, on a call that must agree with JAX."""
    with spy("_run") as runs:
        jg.verify(fast.__wrapped__, fast, *args)
    return {x.shape for call in runs.call_args_list for x in call.args[1]}


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_a_model_in_bfloat16_is_taken_with_its_weights_frozen(precision):
    def model(x):
        return jax.nn.softmax(jax.nn.gelu(x @ HALVED[0] + HALVED[2, 0]) @ HALVED[1])

    x = X.astype(jnp.bfloat16)
    fast = on_engine(model, x, rtol=3e-2, precision=precision, check=True)
    assert fast.graph(x).regions[0].constants


def test_jaxs_own_attention_in_bfloat16_is_one_region():
    q, k, v = (normal(2, 8, HEADS, WIDTH, seed=seed).astype(jnp.bfloat16) for seed in range(3))
    on_engine(jax.nn.dot_product_attention, q, k, v, rtol=3e-2, check=True)
    rounds = functools.partial(jnp.dot, precision=lax.DotAlgorithmPreset.BF16_BF16_F32)
    assert not jg.optimize_for(rounds, "openvino").graph(X, STACKED[0]).regions


def test_rounding_to_bfloat16_is_exact():
    ties = np.float32([1 + 2**-8, 1 + 3 * 2**-8, -257, 259, 0, 2.0**120, 255.9, 1e-30])
    x = jnp.concatenate([ties, normal(248) * 100]).reshape(8, 32)

    def rounded(x):
        return x.astype(jnp.bfloat16).astype(jnp.float32), X @ x[1:].T

    np.testing.assert_array_equal(on_engine(rounded, x)(x)[0], rounded(x)[0])


def in_loop(x, w):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.tanh(c[1] @ w)), (0, x))[1]


SCANNED = {
    "checkpointed": lambda x: lax.scan(jax.checkpoint(layer), x, STACKED),
    "in reverse, from bfloat16": lambda x: lax.scan(layer, x, HALVED.astype(float), reverse=True),
    "indexed by a counter": lambda x: lax.fori_loop(0, 3, lambda i, h: layer(h, STACKED[i])[0], x),
    "inside another loop": lambda x: lax.scan(
        lambda h, _: lax.scan(layer, h, STACKED), x, length=2
    ),
    "around a sort": lambda x: lax.scan(
        jax.checkpoint(lambda h, w: layer(lax.sort(h), w)), x, STACKED
    ),
    "unstacked around sorts": lambda x: functools.reduce(lambda h, w: lax.sort(h @ w), STACKED, x),
    "widened before a loop": lambda x: in_loop(x, HALVED[0].astype(float).T),
}


@pytest.mark.parametrize("name", SCANNED)
def test_weights_that_are_reworked_outside_their_region_are_frozen(name):
    fast = jg.optimize_for(SCANNED[name], "openvino")
    shapes = operand_shapes(fast, X)
    assert X.shape in shapes and not any(shape[-2:] == (32, 32) for shape in shapes)
    assert "cannot pack" not in fast.graph(X).report()


def test_an_unrolled_scan_keeps_its_gradient_and_its_attributes():
    def loss(x):
        with jg.annotate(__part__="stack"):
            return SCANNED["checkpointed"](x)[0].sum()

    fast = jg.optimize_for(loss, "openvino")
    jg.verify(jax.grad(loss), jax.grad(fast), X)
    assert all(node.attrs["part"] == "stack" for node in fast.graph(X).regions[0].nodes)


def test_a_scan_over_data_stays_a_loop():
    def rnn(h):
        return lax.scan(lambda h, x: layer(h + x @ STACKED[1], STACKED[0]), h, normal(5, 4, 32))

    assert "scan" in [node.op for node in jg.optimize_for(rnn, "openvino").graph(X).nodes]


def test_a_scan_that_is_too_long_says_so(monkeypatch):
    monkeypatch.setattr(freezing, "MAX_UNROLLED_NODES", 5)
    fast = jg.optimize_for(SCANNED["checkpointed"], "openvino")
    assert "above the limit of 5" in " ".join(map(str, fast.graph(X).notes))


def attend(x, w, cache, position, layout, write):
    """One layer. `layout` names the axes of its keys and values."""
    q, k, v = (f(x @ w).reshape(1, -1, HEADS, WIDTH) for f in (jnp.sin, jnp.cos, jnp.tanh))
    keys, values = (
        write(old, jnp.einsum(f"bkhd->{layout}", new), position, layout.index("k"))
        for old, new in zip(cache, (k, v), strict=True)
    )
    scores = jnp.einsum(f"bqhd,{layout}->bhqk", q, keys)
    weights = jax.nn.softmax(jnp.where(jnp.arange(TOKENS) <= abs(position) + 1, scores, -1e9))
    return jnp.einsum(f"bhqk,{layout}->bqhd", weights, values).reshape(x.shape), (keys, values)


def scatter(cache, new, position, axis):
    return cache.at[(*[slice(None)] * axis, position + jnp.arange(new.shape[axis]))].set(new)


def decoder(layout, write, scanned):
    def step(cache, x, position):
        if scanned:
            return lax.scan(
                lambda x, own: attend(x, *own, position, layout, write), x, (STACKED, cache)
            )
        updated = []
        for w, own in zip(STACKED, cache, strict=True):
            x, own = attend(x, w, own, position, layout, write)
            updated.append(own)
        return x, updated

    shape = [{"b": 1, "k": TOKENS, "h": HEADS, "d": WIDTH}[axis] for axis in layout]
    stacks = tuple(normal(len(STACKED), *shape, seed=seed) for seed in (1, 2))
    return step, stacks if scanned else list(zip(*stacks, strict=True))


WRITES = {"slice": lax.dynamic_update_slice_in_dim, "scatter": scatter}


@pytest.mark.parametrize(
    ("layout", "write", "scanned", "rows"),
    [
        ("bhkd", "slice", False, 1),
        ("bkhd", "slice", False, 2),
        ("bkhd", "scatter", True, 1),
        ("bhkd", "slice", True, 1),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                ("bhkd", "scatter", False, 2),
                ("bhdk", "slice", False, 3),
                ("bkhd", "slice", True, 2),
            ]
        ),
    ],
)
def test_a_cache_is_never_copied(layout, write, scanned, rows, monkeypatch):
    models, original = [], Engine._compile
    monkeypatch.setattr(Engine, "_compile", lambda *a: models.append(original(*a)) or models[-1])
    step, cache = decoder(layout, WRITES[write], scanned)
    fast, size = jg.optimize_for(step, "openvino"), HEADS * TOKENS * WIDTH
    for position in (0, 100, TOKENS - 1, TOKENS + 5, -3):
        jg.verify(jax.jit(step), jax.jit(fast), cache, X[:rows], np.int32(position))
    args = cache, X[:rows], np.int32(0)
    if write == "slice" and not scanned:
        assert len(fast.graph(*args).regions) == 1
    compiled = jax.jit(fast, donate_argnums=0).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * size
    for node in (node for made in models for node in made.model.get_runtime_model().get_ops()):
        if node.get_rt_info()["layerType"].astype(str) not in ("Input", "Reshape", "Output"):
            assert np.prod(node.output(0).shape) < size, node


def test_a_nan_that_is_overwritten_in_a_cache_does_no_harm():
    step, cache = decoder("bkhd", WRITES["slice"], False)
    cache = jax.tree.map(lambda x: x.at[:, 7].set(np.nan), cache)
    fast = on_engine(step, cache, X[:1], np.int32(7), fallback=True, rtol=1e-4)
    assert np.isfinite(fast(cache, X[:1], np.int32(7))[0]).all()
    jg.verify(step, fast, cache, X[:1], np.int32(8))
