import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxgraph as jg
from jaxgraph import passes
from tests import conformance

X = jax.random.normal(jax.random.key(0), (512, 16))
W = jax.random.normal(jax.random.key(1), (16, 16)) / 4
LAYER = X.nbytes


def deep(layers, mark=lambda index: contextlib.nullcontext()):
    def loss(ws, h):
        for index, w in enumerate(ws):
            h = h @ w
            with mark(index):
                h = jnp.tanh(h)
        return (h**2).sum()

    return loss, [W] * layers, X


def remat(fn, budget=None):
    return jg.transform(fn, passes.rematerialize(budget))


def gradient(fn):
    return jax.jit(jax.grad(fn))


def memory(fn, *args):
    return gradient(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def products(fn, *args):
    return gradient(fn).lower(*args).as_text().count("dot_general")


def test_square_root_memory_with_the_same_gradient():
    loss, *args = deep(64)
    assert memory(remat(loss), *args) < 0.3 * memory(loss, *args)
    jg.verify(gradient(loss), gradient(remat(loss)), *args)


def test_budgets_are_kept_with_ever_more_recomputation():
    loss, *args = deep(48)
    with pytest.raises(jg.GraphError, match="least that it can reach") as refusal:
        remat(loss, LAYER)(*args)
    least = int(re.search(r"about ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    budgets = [100 * LAYER, 40 * LAYER, 16 * LAYER, least]
    work = [products(remat(loss, budget), *args) for budget in budgets]
    assert work[0] == products(loss, *args) and work == sorted(set(work))
    for budget in budgets[1:]:
        assert memory(remat(loss, budget), *args) <= budget
    nested = remat(loss, least)
    assert any(node.region for region in nested.graph(*args).regions for node in region.nodes)
    jg.verify(gradient(loss), gradient(nested), *args)


def test_cuts_fall_at_stage_marks():
    loss, *args = deep(35, lambda i: jg.annotate(mirror_stage=i % 5 == 4))
    regions = remat(loss).graph(*args).regions
    assert regions and all(region.nodes[-1].attrs["mirror_stage"] for region in regions)


def test_only_forced_nodes_are_recomputed_and_their_results_are_not_saved():
    def loss(ws, h):
        for w in ws:
            with jg.annotate(force_mirroring=True):
                wide = jnp.sin(jnp.tile(h, (1, 8)))
            h = jnp.cos(wide @ jnp.tile(w, (8, 1))) + 1
        return h.sum()

    args = [W] * 8, X
    assert "cos" not in {n.op for region in remat(loss).graph(*args).regions for n in region.nodes}
    assert memory(remat(loss), *args) < 0.6 * memory(loss, *args)
    jg.verify(gradient(loss), gradient(remat(loss)), *args)


def test_a_long_forced_run_is_cut():
    loss, *args = deep(36)
    forced = remat(jg.annotate(force_mirroring=True)(loss))
    assert memory(forced, *args) < 0.5 * memory(loss, *args)


def scanned(length, reverse=False):
    def loss(w, h):
        def step(h, row):
            h = jnp.tanh(h @ w + row)
            return h, h[0, 0]

        h, ys = lax.scan(step, h, jnp.linspace(0, 1, length), reverse=reverse)
        return h.sum() + ys @ jnp.arange(length)

    return loss


@pytest.mark.parametrize(("budget", "share"), [(None, 0.2), (28 * LAYER, 0.1)])
def test_a_long_scan(budget, share):
    loss = scanned(257)
    assert memory(remat(loss, budget), W, X) < min(
        share * memory(loss, W, X) * 1.2, budget or np.inf
    )


@settings(max_examples=8)
@given(st.integers(4, 60), st.booleans())
def test_scans_of_any_length_keep_their_gradient(length, reverse):
    loss = scanned(length, reverse)
    assert remat(loss).graph(W, X).regions
    jg.verify(*(jax.jit(jax.value_and_grad(f)) for f in (loss, remat(loss))), W, X)


def test_random_numbers_are_the_same_and_effects_happen_once():
    log = []

    def loss(w, h, key):
        for index in range(16):
            keep = jax.random.bernoulli(jax.random.fold_in(key, index), 0.9, h.shape)
            h = jnp.tanh(h @ w) * keep
            jax.debug.callback(lambda _, i=index: log.append(i), h[0, 0], ordered=True)
        return h.sum()

    args = W, X[:64], jax.random.key(0)
    assert len(remat(loss).graph(*args).regions) > 1
    jg.verify(gradient(loss), gradient(remat(loss)), *args)
    jax.effects_barrier()
    assert log == [*range(16)] * 2


def sharded(f):
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    specs = (jax.P(), jax.P("i"))
    return jax.shard_map(
        lambda *a: lax.psum(f(*a), "i"), mesh=mesh, in_specs=specs, out_specs=jax.P()
    )


@pytest.mark.parametrize(
    "use",
    [
        jax.jacfwd,
        jax.hessian,
        lambda f: jax.grad(lambda w, x: (jax.grad(f)(w, x) ** 2).sum()),
        lambda f: jax.vmap(jax.grad(f), (None, 0)),
        lambda f: jax.grad(lambda w, x: jax.vmap(f, (None, 0))(w, x).sum()),
        lambda f: jax.grad(sharded(f)),
    ],
)
def test_it_composes(use):
    def loss(w, h):
        for _ in range(9):
            h = jnp.sin(h @ w) + jax.nn.relu(h)
        return h.sum()

    args = W[:2, :2], X[:64, :2]
    assert remat(loss).graph(*args).regions
    jg.verify(jax.jit(use(loss)), jax.jit(use(remat(loss))), *args)


@pytest.mark.parametrize("name", conformance.NAMES)
def test_awkward_programs(name):
    graph = conformance.check(name, lambda fn: remat(jg.annotate(force_mirroring=True)(fn)))
    assert graph.regions or name == "no_equations"


def test_bad_budget():
    with pytest.raises(jg.GraphError, match="number of bytes"):
        passes.rematerialize("1GB")


def test_convolutions_stay_out_of_branches():
    """In a branch, XLA on the CPU runs their gradients many times more slowly."""

    def loss(w, h):
        for _ in range(16):
            h = jnp.tanh(lax.conv(h, w, (1, 1), "SAME"))
        return h.sum()

    args = jnp.full((2, 2, 3, 3), 0.05), jnp.ones((1, 2, 8, 8))
    jg.verify(gradient(loss), gradient(remat(loss)), *args)
    assert remat(loss).graph(*args).regions
    assert "stablehlo.case" not in gradient(remat(loss)).lower(*args).as_text()
