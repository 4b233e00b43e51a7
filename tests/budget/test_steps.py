"""Recomputation in functions that take their gradient themselves."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg
from benchmarks import decoder
from jaxgraph._analysis.work import graph_flops
from jaxgraph._jax.subjaxprs import equations
from tests.backends.checks import normal, notes

from .checks import check, compiled, least, memory, remat

X, W = normal(512, 16), normal(16, 16, seed=1) / 4
LAYER = X.nbytes


def layers(w, h, count=16):
    for _ in range(count):
        h = jnp.tanh(h @ w)
    return h


def gradient_of(model):
    return jax.jit(jax.value_and_grad(lambda w, h: (model(w, h) ** 2).mean()))


def ops(graph):
    return [inner.primitive.name for node in graph.nodes for inner in equations(node.eqn)]


def test_with_no_budget_it_saves_most_and_says_so():
    step = gradient_of(lambda w, h: layers(w, h, 36))
    plain = compiled(step, W, X)
    check(plain, remat(step), W, X, within=0.45 * memory(plain))
    assert "By estimate, the temporary memory goes from" in notes(remat(step).graph(W, X))
    small = remat(gradient_of(lambda w, h: h @ w)).graph(W, X)
    assert "No cut would save much" in notes(small) and "Nothing is recomputed" in notes(small)


def test_a_lower_budget_costs_more_and_the_least_is_met():
    step = gradient_of(layers)
    plain, (lowest, refusal) = compiled(step, W, X), least(lambda size: remat(step, size), W, X)
    assert "test_steps.py:" in refusal.partition("hold the most")[2]
    work = [check(plain, remat(step, size), W, X, within=size) for size in (14 * LAYER, lowest)]
    assert graph_flops(jg.trace(step, W, X), True) < work[0] < work[1]
    untouched = jg.optimize(step, memory=memory(plain)).graph(W, X)
    assert len(untouched.nodes) == len(jg.trace(step.__wrapped__, W, X).nodes)
    assert "the compiler counts" in notes(untouched)


def test_cheap_nodes_go_first():
    def model(w, h):
        for _ in range(6):
            h = jnp.exp(-jnp.tanh(jnp.exp(jnp.tanh(h @ w))))
        return h

    plain = compiled(step := gradient_of(model), W, X)
    lean = remat(step, 0.75 * memory(plain))
    work = check(plain, lean, W, X, within=0.75 * memory(plain))
    assert work == graph_flops(jg.trace(step, W, X), True)
    assert "cheap nodes alone" in notes(lean.graph(W, X))


def scanned(w, h):
    return lax.scan(lambda h, w: (layers(w, h, 4), None), h, jnp.stack([w, w.T] * 4))[0]


def recurrent(length, reverse):
    def model(w, h):
        def step(h, row):
            return jnp.tanh(h @ w + row), h[0, 0]

        h, ys = lax.scan(step, h, jnp.linspace(0, 1, length) * w[0, 0], reverse=reverse)
        return h + ys @ jnp.arange(length) / length

    return model


def accumulated(w, h):
    def add(total, rows):
        return total + gradient_of(layers)(w, rows)[1], None

    return lax.scan(add, jnp.zeros_like(w), jnp.stack([h, -h]))[0]


def in_shards(fn, out_specs):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=(jax.P(), jax.P("i")), out_specs=out_specs)


STEPS = {
    "layers under scan": gradient_of(scanned),
    "two scans in a row": gradient_of(lambda w, h: scanned(w, jnp.sin(scanned(w, h)))),
    "a long scan": gradient_of(recurrent(37, reverse=False)),
    "a long reversed scan": gradient_of(recurrent(36, reverse=True)),
    "accumulation": accumulated,
    "one checkpoint": gradient_of(jax.checkpoint(layers)),
    "checkpoints under scan": gradient_of(
        lambda w, h: lax.fori_loop(
            0, 30, lambda _, h: jax.checkpoint(layers, static_argnums=2)(w, h, 2), h
        )
    ),
    "two gradients": lambda w, h: gradient_of(layers)(w - gradient_of(layers)(w, h)[1], h),
    "around shard_map": gradient_of(lambda w, h: in_shards(layers, jax.P("i"))(w, h)),
    "inside shard_map": lambda w, h: in_shards(lambda *a: gradient_of(layers)(*a)[1], jax.P())(
        w, h
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_programs_with_bodies(name):
    plain = compiled(step := jax.jit(STEPS[name]), W, X)
    budget = 0.65 * memory(plain)
    check(plain, jg.optimize(step, memory=budget), W, X, within=budget)


def test_random_numbers_and_effects_happen_once():
    log = []

    def loss(w, h, key):
        for index in range(8):
            keep = jax.random.bernoulli(jax.random.fold_in(key, index), 0.9, h.shape)
            h = layers(w, h, 3) * keep
            jax.debug.callback(lambda _, i=index: log.append(i), h[0, 0], ordered=True)
        return h.sum()

    step, args = jax.jit(jax.grad(loss)), (W, X, jax.random.key(0))
    before, after = jg.trace(step, *args), remat(step).graph(*args)
    assert ops(after).count("dot_general") > ops(before).count("dot_general")
    assert ops(after).count("random_bits") == 8
    jg.verify(step, remat(step), *args)
    jax.effects_barrier()
    assert log == [*range(8)] * 2


@pytest.mark.parametrize("is_scanned", [False, True])
def test_marks(is_scanned):
    def layer(h, w):
        with jg.annotate(force_mirroring=True):
            wide = jnp.tanh(h @ jnp.tile(w, (1, 8)))
        with jg.annotate(force_mirroring=False):
            return jnp.sinh(wide @ jnp.tile(w, (8, 1)) / 8), None

    step = gradient_of(lambda w, h: lax.scan(layer, h, jnp.stack([w] * 6))[0])
    if not is_scanned:
        step = gradient_of(lambda w, h: [h := layer(h, w)[0] for _ in range(6)][-1])
    plain = compiled(step, W, X)
    check(plain, remat(step), W, X, within=0.75 * memory(plain))
    assert ops(remat(step).graph(W, X)).count("sinh") == (1 if is_scanned else 6)
    assert "force_mirroring=False" in least(lambda size: remat(step, size), W, X)[1]


def test_blocks_and_recomputation_are_chosen_together():
    model = decoder.Model(
        layers=2, width=16, heads=2, hidden=64, vocabulary=900, batch=2, length=128
    )
    (params, _), _ = decoder.shapes(model)
    args = jax.tree.map(lambda x: normal(*x.shape) / 3, params), np.arange(258).reshape(2, -1)
    plain = compiled(step := jax.jit(jax.grad(lambda *xs: decoder.loss(model, *xs))), *args)
    lean = jg.optimize(step, memory=memory(plain) / 4)
    check(plain, lean, *args, within=memory(plain) / 4, rtol=1e-3)
    assert {region.backend for region in lean.graph(*args).regions} == {"attention", "blockwise"}


def test_the_budget_is_for_each_device():
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    args = jax.device_put((W, X), tuple(jax.NamedSharding(mesh, x) for x in (jax.P(), jax.P("i"))))
    plain, budget = compiled(step := gradient_of(layers), *args), 14 * LAYER / 4
    lean = jg.optimize(step, memory=budget)
    check(plain, lean, *args, within=budget)
    assert "the compiler counts" in notes(lean.graph(*args))
    hidden = []
    jax.eval_shape(jax.jit(lambda *xs: hidden.append(lean.graph(*xs))), *args)
    assert "among 4 devices" in notes(hidden[0]) and "outside jax.jit" in notes(hidden[0])


def test_a_plan_for_an_absent_device_says_that_it_is_an_estimate():
    model = dataclasses.replace(decoder.GPT2, layers=3)
    fast = jg.optimize(decoder.plain(model), memory=1000 * 2**20, platform="tpu")
    said = notes(fast.graph(*decoder.shapes(model)))
    assert "met by an estimate" in said and "no TPU here" in said


def test_a_function_with_no_gradient_is_told_so():
    assert "takes no gradient" in notes(jg.optimize(layers, memory=8 * LAYER).graph(W, X))


def test_a_budget_counts_attention_in_blocks():
    def loss(q, k, v):
        return ((jax.nn.softmax(q @ k.mT / 8) @ v) ** 2).mean()

    args, scores = [jax.ShapeDtypeStruct((8, 4096, 64), "float32")] * 3, 4 * 8 * 4096**2
    lean = jg.optimize_for(loss, ["attention", jg.passes.rematerialize(scores / 2)])
    assert "it fits the budget" in notes(lean.graph(*args))


@pytest.mark.parametrize("size", ["1GB", -1, True, float("nan")])
def test_a_bad_budget(size):
    with pytest.raises(jg.GraphError, match=r"test_steps.py:\d+ has memory=.*number of bytes"):
        jg.optimize(jnp.sin, memory=size)
