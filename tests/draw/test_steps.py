"""Pictures of a train step and of its profile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg
from benchmarks import decoder
from tests.diagnosis import models

from .test_draw import picture, styled, words

PHASES = ["forward", "loss", "backward", "update"]


def groups(box):
    return {child.title: child for child in box.children if child.is_group}


def root_of(graph):
    return jg.draw(graph, depth=0)._picture.root


@pytest.mark.parametrize(
    ("build", "blocks"),
    [
        (models.linen_checkpointed, ["block0", "block1"]),
        (models.equinox, ["blocks[0]", "blocks[1]"]),
    ],
)
def test_a_step_opens_with_its_phases_and_then_its_modules(build, blocks):
    root = root_of(jg.trace(*models.train_step(build)))
    assert [box.title for box in root.children if box.is_group] == PHASES
    for phase in ("forward", "backward", "update"):
        inside = groups(root)[phase]
        named = [box.title for box in inside.walk() if box.title in (*blocks, "head")]
        assert sorted(named) == [*blocks, "head"], phase
    assert "loss" in groups(groups(root)["backward"])


def test_an_optimized_step_has_the_same_phases():
    model = decoder.Model(1, 64, 1, 64, 32000, 1, 2048)
    graph = jg.optimize(decoder.plain(model)).graph(*decoder.shapes(model))
    root = root_of(graph)
    assert [box.title for box in root.children if box.is_group] == PHASES
    assert any(box.kind == "region" for box in groups(root)["loss"].walk())


def test_a_loop_over_steps_has_the_phases_inside():
    step, state, x = models.train_step(models.linen)
    root = root_of(jg.trace(lambda s, x: lax.scan(lambda s, _: step(s, x), s, length=3), state, x))
    assert list(groups(groups(root)["scan"])) == PHASES


def test_a_profile_is_coloured_by_its_costs():
    def model(x):
        with jax.named_scope("small"):
            x = jnp.tanh(x @ x)
        with jax.named_scope("large"):
            return lax.scan(lambda h, _: (jnp.tanh(h @ x), None), x, length=3)[0].sum()

    profile = jg.profile(model, jax.ShapeDtypeStruct((100, 100), np.float32))
    svg = picture(profile, by="flops", depth=0)
    assert words(svg, "cost") == ["2.01 M, 25.0%", "6.04 M, 75.0%"]
    small, large = (float(x.get("fill-opacity")) for x in styled(svg, "heat")[-2:])
    assert 0 < small < large
    assert "share of memory at the peak" in jg.draw(profile)._repr_svg_()
    with pytest.raises(jg.GraphError, match=r"by='time' .* profile it on arrays"):
        jg.draw(profile, by="time")
    with pytest.raises(jg.GraphError, match="Only a profile has costs"):
        jg.draw(jg.trace(jnp.sin, 1.0), by="time")


@pytest.mark.thorough
def test_a_step_that_recomputes_keeps_its_phases_whole():
    model = decoder.Model(4, 256, 4, 1024, 8000, 4, 512)
    fast = jg.optimize(jax.jit(decoder.plain(model)), memory=100 << 20)
    root = root_of(fast.graph(*decoder.shapes(model)))
    assert [box.title for box in root.children if box.is_group] == PHASES
