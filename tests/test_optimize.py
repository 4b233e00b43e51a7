"""`jg.optimize` on whole train steps."""

import dataclasses
import re

import cloudpickle
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxgraph as jg
from benchmarks import decoder
from benchmarks.absent_gpu import temporary_bytes
from jaxgraph.passes._blocks import tiling
from tests.backends.checks import normal, notes

TINY = decoder.Model(layers=2, width=8, heads=2, hidden=16, vocabulary=150, batch=2, length=48)


@pytest.fixture
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(tiling, "_CPU", tiling.BlockSizes(2**12, 2**10, 2**10, 4, 12))


def made_up(shapes):
    def like(x):
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return (
            normal(*x.shape) / 3 if is_float else abs(40 * normal(*x.shape)).astype(x.dtype) % 150
        )

    return jax.tree.map(like, shapes)


def backends(graph):
    return sorted(region.backend for region in graph.regions)


@pytest.mark.optimized
@pytest.mark.usefixtures("tiny_blocks")
def test_a_jitted_step_keeps_its_gradients_and_its_donation():
    step = jax.jit(decoder.plain(dataclasses.replace(TINY, layers=1)), donate_argnums=0)
    (params, _), tokens = made_up(decoder.shapes(dataclasses.replace(TINY, layers=1)))
    fast, results = cloudpickle.loads(cloudpickle.dumps(jg.optimize(step))), []
    for fn in (step, fast):
        state = jax.tree.map(jnp.array, (params, decoder.TX.init(params)))
        (_, opt_state), loss = fn(state, tokens)
        assert state[0]["words"].is_deleted()
        results.append((loss, optax.tree.get(opt_state, "mu")))
    jg.verify(lambda: results[0], lambda: results[1])
    assert backends(fast.graph((params, opt_state), tokens)) == ["attention"] * 2 + ["blockwise"]


@pytest.mark.usefixtures("tiny_blocks")
def test_a_train_state_with_flax_layers_under_scan():
    step, start = decoder.scanned_flax(TINY)
    state, tokens = jax.eval_shape(start, jax.random.key(0))
    params, tokens = made_up((state.params, tokens))
    state = state.replace(step=0 * tokens[0, 0], params=params, opt_state=state.tx.init(params))

    def moments(fn):
        return jax.jit(lambda *args: optax.tree.get(fn(*args)[0].opt_state, "mu"))

    fast = jg.optimize(step)
    jg.verify(moments(step), moments(fast), state, tokens, atol=1e-8)
    assert backends(fast.graph(state, tokens)) == ["attention"] * 2 + ["blockwise"]


def test_the_report_estimates_what_the_compiler_counts():
    model = dataclasses.replace(decoder.SMALL, layers=1)
    step, args = jax.jit(decoder.plain(model), donate_argnums=0), decoder.shapes(model)
    fast = jg.optimize(step)
    said = re.search(r"estimated ([\d,]+) MiB to ([\d,]+) MiB", fast.graph(*args).report())
    counted = [temporary_bytes(fn.lower(*args).compile()) / 2**20 for fn in (step, fast)]
    assert counted[1] < counted[0] / 3
    for estimate, count in zip(said.groups(), counted, strict=True):
        assert 0.5 < int(estimate.replace(",", "")) / count < 2


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_a_large_step_is_planned_for_any_platform_without_one(platform):
    model = dataclasses.replace(decoder.BILLION, layers=1)
    graph = jg.optimize(decoder.plain(model), platform=platform).graph(*decoder.shapes(model))
    assert backends(graph) == ["attention"] * 2 + ["blockwise"]
    assert "left out" not in notes(graph) and ("cuDNN" in notes(graph)) == (platform == "gpu")


def test_a_small_program_is_left_alone():
    step, args = decoder.plain(TINY), decoder.shapes(TINY)
    graph = jg.optimize(step).graph(*args)
    assert str(graph.jaxpr) == str(jg.trace(step, *args).jaxpr)
    assert "too short to gain" in notes(graph) and "leaves the program as it is" in notes(graph)


def test_unmasked_attention_holds_no_scores_forward_or_backward():
    def attend(q, k, v):
        return jax.nn.softmax(jnp.einsum("tgw,sw->gts", q, k) / 4) @ v

    def gradient(fn):
        return jax.value_and_grad(lambda *xs: (fn(*xs) ** 2).mean(), (0, 1, 2))

    args, fast = (normal(1024, 2, 8), normal(4096, 8), normal(4096, 4)), jg.optimize(attend)
    programs = [jax.jit(fn).lower(*args).compile() for fn in (fast, gradient(fast))]
    assert max(map(temporary_bytes, programs)) < 2 * 1024 * 4096 * 4 / 2
    jg.verify(jax.jit(gradient(attend)), programs[1], *args)


@pytest.mark.parametrize("platform", ["cuda", "GPU", 0, ["gpu"]])
def test_a_bad_platform(platform):
    with pytest.raises(jg.GraphError, match=r"test_optimize.py:\d+ cannot use platform="):
        jg.optimize(jnp.sin, platform=platform)


def nnx_step(model, x, *, optimizer):
    from flax import nnx

    def loss(model):
        h = model["drop"](model["norm"](model["first"](x)))
        return (model["tied"](h) ** 2).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def nnx_objects():
    from flax import nnx

    rngs = nnx.Rngs(0)
    first, drop = nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
    model = nnx.Dict(first=first, norm=nnx.BatchNorm(4, rngs=rngs), drop=drop, tied=first)
    return model, nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)


@pytest.mark.parametrize("jit", ["inside", "outside"])
def test_an_nnx_step_updates_its_objects_in_place(jit):
    from flax import nnx

    def trained(step):
        model, optimizer = nnx_objects()
        first = model["first"].kernel[...]
        losses = [step(model, normal(8, 4), optimizer=optimizer) for _ in range(3)]
        assert first.is_deleted() and optimizer.step[...] == 3
        return losses, nnx.state((model, optimizer), nnx.Not(nnx.RngKey))

    plain, memory = nnx.jit(nnx_step, donate_argnums=0), 2**20
    fast = jg.optimize(plain if jit == "inside" else nnx_step, memory=memory)
    expected, found = map(
        trained, (plain, fast if jit == "inside" else nnx.jit(fast, donate_argnums=0))
    )
    jg.verify(lambda: expected, lambda: found, atol=1e-6)
    model, optimizer = nnx_objects()
    assert "the compiler counts" in notes(fast.graph(model, normal(8, 4), optimizer=optimizer))
    assert optimizer.step[...] == 0


def test_an_nnx_step_may_not_change_an_attribute():
    def evaluate(model):
        model.eval()

    with pytest.raises(jg.GraphError, match=r"test_optimize.py:\d+ .* eval\(\) outside"):
        jg.optimize(evaluate)(nnx_objects()[0])
