"""The route to cuDNN, with a stand-in for the GPU and its kernel."""

import jax
import jax.numpy as jnp
import pytest

import jaxgraph as jg
from jaxgraph.partition.backends import _attention
from jaxgraph.partition.backends._attention import cudnn, shortcut
from tests.backends.checks import agree, normal, notes, with_gradient

from .checks import B, D, H, T, attend, qkv

REAL = jax.nn.dot_product_attention
HALF = qkv(keys=T, dtype=jnp.bfloat16)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(_attention, "_default_platform", lambda: "gpu")
    cudnn._kernel.cache_clear()
    yield
    cudnn._kernel.cache_clear()


def install_kernel(monkeypatch, error=0.0):
    """Like cuDNN's, it has a backward pass and no other derivative. Returns the passes traced."""
    passes = []

    def kernel(q, k, v, *, implementation, **settings):
        def run(*qkv):
            passes.append("forward")
            return REAL(*qkv, **settings) + error

        def backward(qkv, cotangent):
            passes.append("backward")
            return jax.vjp(run, *qkv)[1](cotangent)

        assert implementation == "cudnn"
        fused = jax.custom_vjp(run)
        fused.defvjp(lambda *qkv: (run(*qkv), qkv), backward)
        return fused(q, k, v)

    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    return passes


def masked(mask, fill=-jnp.inf):
    return lambda q, k, v: attend(q, k, v, lambda s: jnp.where(mask(q), s, fill))


def test_causal_grouped_heads_take_the_kernel_both_ways(gpu, monkeypatch):
    def model(q, k, v):
        return REAL(q, k, v, is_causal=True)

    passes = install_kernel(monkeypatch)
    args = [normal(B, T, n, D, seed=i).astype(jnp.bfloat16) for i, n in enumerate((2 * H, H, H))]
    fast = jg.optimize_for(model, "attention")
    assert "runs through cuDNN" in notes(fast.graph(*args))
    for platform, expected in (("cpu", set()), ("cuda", {"forward", "backward"})):
        passes.clear()
        jax.jit(with_gradient(fast)).trace(*args).lower(lowering_platforms=(platform,))
        assert set(passes) == expected

    def all_modes(fn):
        def slope(q, k, v):
            return jax.grad(lambda q: (fn(q, k, v).astype("float32") ** 2).sum())(q)

        def run(*xs):
            batched = jax.vmap(fn, (0, None, None))(jnp.stack([xs[0], -xs[0]]), *xs[1:])
            return with_gradient(fn)(*xs), jax.jvp(slope, xs, xs), jax.jvp(fn, xs, xs), batched

        return run

    monkeypatch.setattr(shortcut, "_KERNEL_PLATFORMS", ("cpu",))
    agree(model, fast, *args, use=all_modes, rtol=5e-2)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (attend, (0.5, False)),
        (lambda q, k, v: attend(q, k, v, lambda s: s / jnp.sqrt(4).astype(s.dtype)), (0.25, False)),
        (masked(lambda q: jnp.arange(T)[:, None] >= jnp.arange(T), -1e9), (0.5, True)),
        (masked(lambda q: jnp.tri(T, k=-1, dtype=bool)), "not known to be causal"),
        (masked(lambda q: jnp.tri(T, dtype=bool).T), "not known to be causal"),
        (masked(lambda q: jnp.tri(T, dtype=bool) & (q[0, 0, :, 0] > 0)), "not known to be causal"),
        (masked(lambda q: jnp.tri(T, dtype=bool), -5.0), "not known to be causal"),
        (lambda q, k, v: attend(q, k, v, lambda s: s * q[0, 0, 0, 0]), "positive constant"),
        (lambda q, k, v: attend(q, k, v, jnp.tanh), "a bias or another change"),
        (lambda q, k, v: attend(q, k, v, softmax=lambda s: 2 * jax.nn.softmax(s)), "plain softmax"),
        (lambda q, k, v: attend(q, k, v[..., :2]), "differ in width"),
        (lambda q, k, v: attend(q, k, v[0, 0]), "do not share"),
        (lambda q, k, v: attend(q, k, v.astype("float32")), "not all in bfloat16"),
    ],
)
def test_only_standard_attention_is_offered(gpu, monkeypatch, model, expected):
    offers = []
    monkeypatch.setattr(
        cudnn, "_kernel", lambda *spec: offers.append(spec[2:]) or (lambda q, *_: q)
    )
    monkeypatch.setattr(cudnn._kernel, "cache_clear", list, raising=False)
    text = notes(jg.optimize_for(model, "attention").graph(*HALF))
    assert expected in text and not offers if isinstance(expected, str) else offers == [expected]


def test_a_kernel_that_is_missing_or_wrong_is_not_used(gpu, monkeypatch):
    def report(**options):
        cudnn._kernel.cache_clear()
        return notes(jg.optimize_for(attend, "attention", block_size=4, **options).graph(*HALF))

    assert "cuDNN" not in report(cudnn=False)
    if jax.default_backend() == "cpu":
        assert "a trial raised" in (text := report()) and "at a time" in text
    install_kernel(monkeypatch, error=0.1)
    assert "was off by" in (text := report()) and "at a time" in text
