"""Whole train steps beside those that are tuned by hand, compiled for cards that are absent."""

import dataclasses
from functools import partial

import jax
import pytest
from jax.sharding import AxisType, Mesh

import jaxgraph as jg
from benchmarks import decoder
from benchmarks.absent_gpu import all_gathers, compiled, kernels, mesh, on, temporary_bytes

pytestmark = pytest.mark.gpu_compiler

MODEL = dataclasses.replace(decoder.GPT2, layers=2)


def program(step, cards, shapes, split=lambda x: ()):
    state, tokens = shapes
    state = jax.tree.map(lambda x: on(cards, x, *split(x)), state)
    return compiled(step, state, on(cards, tokens, "data"), donate_argnums=0)


@pytest.mark.parametrize("model", [MODEL, dataclasses.replace(decoder.BILLION, layers=2)])
def test_a_step_takes_the_memory_of_the_tuned_one(model):
    ours, tuned = (
        program(step, mesh(), decoder.shapes(model))
        for step in (jg.optimize(decoder.plain(model), platform="gpu"), decoder.tuned(model, "gpu"))
    )
    assert kernels(ours) == kernels(tuned) == (2, 2)
    assert temporary_bytes(ours) <= 1.05 * temporary_bytes(tuned)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (None, (4, 2)),
        (jax.checkpoint_policies.dots_with_no_batch_dims_saveable, (4, 2)),
        (jax.checkpoint_policies.dots_saveable, (2, 2)),
    ],
)
def test_under_a_checkpoint(policy, expected):
    step = decoder.plain(MODEL, wrap=partial(jax.checkpoint, policy=policy))
    assert kernels(program(jg.optimize(step), mesh(), decoder.shapes(MODEL))) == expected


def test_flax_layers_under_scan():
    step, start = decoder.scanned_flax(MODEL)
    shapes = jax.eval_shape(start, jax.random.key(0))
    ours, plain = (program(fn, mesh(), shapes) for fn in (jg.optimize(step), step))
    assert kernels(ours) == (1, 1) and "Bias" not in ours.as_text()
    assert temporary_bytes(ours) < temporary_bytes(plain) / 4


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_data_parallel(kind):
    model = dataclasses.replace(MODEL, batch=8 * MODEL.batch)
    cards, step = Mesh(mesh(8).devices, ("data",), axis_types=(kind,)), decoder.plain(model)
    if kind == AxisType.Explicit:  # JAX cannot type the lookup of the words by itself.
        step = decoder.step_of(partial(looked_up_before, model))
    shapes = decoder.shapes(model)
    with jax.set_mesh(cards):
        ours = program(jg.optimize(step), cards, shapes)
    alone = program(decoder.tuned(MODEL, "gpu"), mesh(), decoder.shapes(MODEL))
    assert kernels(ours)[0] == kernels(ours)[1] > 0 == all_gathers(ours)
    assert temporary_bytes(ours) <= 1.3 * temporary_bytes(alone)


def looked_up_before(model, params, tokens):
    h = params["words"].at[tokens[:, :-1]].get(out_sharding=jax.P("data")).astype(model.dtype)
    heads = h.reshape(*h.shape[:2], model.heads, -1)
    h += decoder.attention(heads, 2 * heads, -heads).reshape(h.shape)
    return decoder.cross_entropy(h, params["words"], tokens[:, 1:])


def test_sharded_parameters_are_gathered_no_more_often():
    model = dataclasses.replace(MODEL, batch=8 * MODEL.batch, vocabulary=50304)

    def by_rows(x):
        return ("data",) if x.ndim == 2 and x.shape[0] % 8 == 0 else ()

    step = decoder.plain(model)
    ours, plain = (
        program(x, mesh(8), decoder.shapes(model), by_rows) for x in (jg.optimize(step), step)
    )
    assert kernels(ours) == (2, 2) and all_gathers(ours) <= all_gathers(plain)
    assert temporary_bytes(ours) < temporary_bytes(plain) / 3


@pytest.mark.parametrize("mebibytes", [1300, 900])
def test_a_budget_holds_by_the_estimate_alone(mebibytes):
    model, budget = dataclasses.replace(MODEL, layers=4), mebibytes * 2**20
    step = jg.optimize(decoder.plain(model), memory=budget)
    assert 0.6 * budget <= temporary_bytes(program(step, mesh(), decoder.shapes(model))) <= budget


def test_a_budget_is_checked_for_each_of_the_cards_that_the_arguments_name():
    state, tokens = decoder.shapes(model := dataclasses.replace(MODEL, batch=8 * MODEL.batch))
    args, budget = (on(mesh(8), state), on(mesh(8), tokens, "data")), 900 * 2**20
    graph = jg.optimize(jax.jit(decoder.plain(model), donate_argnums=0), memory=budget).graph(*args)
    ours = compiled(graph, *args, donate_argnums=0)
    assert "the compiler counts" in graph.report() and all_gathers(ours) == 0
    assert 0.6 * budget <= temporary_bytes(ours) <= budget


def test_float32_in_mixed_precision_takes_the_memory_of_the_tuned_step():
    model = dataclasses.replace(MODEL, dtype="float32")
    ours, tuned = (
        program(step, mesh(), decoder.shapes(model))
        for step in (
            jg.optimize(decoder.plain(model), precision="bf16"),
            decoder.tuned(MODEL, "gpu"),
        )
    )
    assert kernels(ours) == (2, 2) and temporary_bytes(ours) <= 1.05 * temporary_bytes(tuned)
