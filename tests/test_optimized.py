"""Each feature once with all of XLA's optimisations, which the other tests do without."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph import passes, sparse

from .backends.checks import agree, conv, normal, notes, with_gradient
from .ops import oracle

pytestmark = pytest.mark.optimized

IMAGES, KERNEL = normal(2, 8, 12, 10), normal(8, 8, 3, 3) / 8


def network(x, kernel):
    return jnp.tanh(conv(jax.nn.relu(x + conv(x, kernel)), kernel, 2)).mean((2, 3))


def smooth_network(x, kernel):
    """Rounding would move a ReLU's kink, and so change single slopes by much."""
    return conv(jnp.tanh(conv(x, kernel)), kernel, 2)


def attention(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def test_the_compiler_optimises_here(tmp_path):
    options = {"xla_dump_to": str(tmp_path), "xla_dump_hlo_as_text": True}
    jax.jit(lax.sin, compiler_options=options)(1.0)
    (dump,) = tmp_path.glob("*.debug_options")
    assert "xla_llvm_disable_expensive_passes: true" not in dump.read_text()
    assert "xla_cpu_use_fusion_emitters: false" not in dump.read_text()


BACKENDS = {
    "openvino": (network, (IMAGES, KERNEL), {}),
    "channels_last": (network, (IMAGES, KERNEL), {}),
    "bfloat16": (smooth_network, (IMAGES, KERNEL), {}),
    "attention": (attention, [normal(2, 40, 2, 8, seed=i) for i in range(3)], {"block_size": 16}),
}


@pytest.mark.parametrize("name", BACKENDS)
def test_a_backend_keeps_values_and_gradients(name):
    fn, args, options = BACKENDS[name]
    fast = jg.optimize_for(fn, name, **options)
    assert {region.backend for region in fast.graph(*args).regions} == {name}

    def use(f):
        return lambda *args: (f(*args), with_gradient(f)(*args))

    agree(fn, fast, *args, use=use, rtol=2e-2 if name == "bfloat16" else None)


def test_auto_races_on_the_real_clock():
    fast = jg.optimize_for(network, "auto")
    said = notes(fast.graph(IMAGES, KERNEL))
    assert "channels_last" in said and "failed" not in said
    agree(network, fast, IMAGES, KERNEL)


def test_a_rewritten_function():
    def fn(x, w):
        return jnp.log(1 + jnp.exp(x @ w))

    rule = jg.Rule("softplus", lambda x: jnp.log(1 + jnp.exp(x)), jax.nn.softplus)
    args, fast = (normal(9, 17), normal(17, 33)), jg.transform(fn, jg.rewrite(rule))
    assert "log" not in {node.op for node in fast.graph(*args).walk()}
    agree(fn, fast, *args, use=with_gradient)


def test_the_compiler_does_not_undo_recomputation():
    def loss(ws, h):
        for w in ws:
            h = jnp.tanh(h @ w)
        return (h**2).sum()

    args = list(normal(16, 16, 16) / 4), normal(512, 16)
    plain, lean = (
        jax.jit(jax.grad(fn)).lower(*args).compile()
        for fn in (loss, jg.transform(loss, passes.rematerialize()))
    )
    before, after = (x.memory_analysis().temp_size_in_bytes for x in (plain, lean))
    assert after < 0.7 * before
    jg.verify(plain, lean, *args)


@pytest.mark.parametrize(
    ("direction", "ties", "method"),
    [("top", "first", "sequential"), ("right", "last", "associative")],
)
def test_corner_pooling(direction, ties, method):
    x, weights = oracle.tied((2, 9, 11, 17))
    x[0, 4, 5, ::3], x[1, 2, 7, ::4] = np.nan, np.inf
    oracle.check(x, weights, direction, ties=ties, method=method)


def test_a_trainer_follows_the_dense_optimizer():
    def loss(params, ids):
        return ((params["table"][ids] @ params["head"] - 1) ** 2).mean()

    @jax.jit
    def dense_step(params, opt_state, ids):
        updates, opt_state = tx.update(jax.grad(loss)(params, ids), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    tx = optax.adamw(0.01)
    params = jax.device_put({"table": normal(20_000, 16), "head": normal(16)})
    batches = np.random.default_rng(0).integers(0, 200, (30, 12))
    trainer = sparse.Trainer(loss, tx)
    state, opt_state = trainer.init(params, batches[0]), jax.jit(tx.init)(params)
    for ids in batches:
        state, _ = trainer.step(state, ids)
        params, opt_state = dense_step(params, opt_state, ids)
    assert trainer.report(state).sparse == ("params['table']",)
    jg.verify(lambda: params, lambda: trainer.params(state))
