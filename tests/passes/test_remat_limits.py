"""Recomputation inside bodies, and around what it may not touch."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxgraph as jg

from .test_rematerialize import LAYER, W, X, deep, gradient, memory, remat


def loop(w, h):
    return lax.fori_loop(0, 100, lambda _, h: jnp.tanh(h @ w), h)


def layers(w, h):
    for _ in range(25):
        h = jnp.tanh(h @ w)
    return h


@pytest.mark.parametrize(
    ("model", "budget"),
    [
        (lambda w, h: lax.fori_loop(0, 2, lambda _, h: loop(w, h), h), 48),
        (lambda w, h: lax.cond(h[0, 0] < 99, loop, lambda w, h: h, w, h), 48),
        (jax.checkpoint(loop), 48),
        (lambda w, h: lax.map(lambda h: layers(w, h), h[None]), 20),
    ],
)
def test_bodies_are_cut(model, budget):
    def loss(w, h):
        return model(w, h).sum()

    assert remat(loss).graph(W, X).regions
    lean = gradient(remat(loss, budget * LAYER)).lower(W, X).compile()
    assert lean.memory_analysis().temp_size_in_bytes <= budget * LAYER
    jg.verify(gradient(loss), lean, W, X)


def test_what_a_custom_rule_saves_counts():
    @jax.custom_vjp
    def wasteful(h):
        return h

    wasteful.defvjp(
        lambda h: (h, jnp.sin(h * jnp.arange(8.0)[:, None, None])), lambda r, g: (g * r.mean(0),)
    )

    def loss(w, h):
        for _ in range(9):
            h = wasteful(h @ w)
        return h.sum()

    assert remat(loss, 40 * LAYER).graph(W, X).regions
    assert memory(remat(loss, 40 * LAYER), W, X) <= 40 * LAYER


def test_closed_over_tracers_count_as_differentiated():
    def loss(w):
        lean = remat(lambda ids: layers(w, X[ids]).sum())
        assert lean.graph(jnp.arange(512)).regions
        return lean(jnp.arange(512))

    assert jax.eval_shape(jax.grad(loss), W).shape == W.shape


def test_a_budget_that_cannot_be_kept_is_refused_with_the_reason():
    def total(w, h):
        return layers(w, h).sum()

    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    for loss, reason in [
        (jg.annotate(force_mirroring=False)(total), "force_mirroring=False"),
        (jax.shard_map(total, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()), "that it wraps"),
    ]:
        with pytest.raises(jg.GraphError, match=reason):
            remat(loss, 15 * LAYER).graph(W, X)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 16"), X.dtype)
    with pytest.raises(jg.GraphError, match="symbolic sizes"):
        jax.eval_shape(remat(total, LAYER), W, batch)


def test_a_loop_with_a_node_that_must_run_once_is_left_whole():
    once = jg.annotate(force_mirroring=False)(jnp.tanh)
    graph = remat(lambda h: lax.fori_loop(0, 100, lambda _, h: once(h), h)).graph(X)
    assert not graph.regions and "force_mirroring=False" in graph.report()


def test_a_line_gets_one_note():
    loss, *args = deep(9, lambda _: jg.annotate(force_mirroring=False))
    assert sum("not recomputed" in n.message for n in remat(loss).graph(*args).notes) == 1


def test_marks_that_cannot_act_get_a_note():
    loss, *args = deep(16)
    graph = remat(lambda *a: jg.annotate(mirror_stage=True)(loss)(*a) + 0).graph(*args)
    assert graph.regions and "one stage" in graph.report()
    inside = jax.custom_jvp(jg.annotate(force_mirroring=True)(jnp.sin))
    inside.defjvps(lambda t, _, x: t * jnp.cos(x))
    assert "Mark the call" in remat(inside).graph(X).report()
