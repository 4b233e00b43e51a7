"""A rule fires on every match, or a note says where it could not look."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph as jg
from jaxgraph import partition, passes

from .checks import firings, normal

X = normal(4, 4)
TANH = jg.Rule("tanh", jnp.tanh, lambda x: 2 * jax.nn.sigmoid(2 * x) - 1)
MESH = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
SHARDED = jax.shard_map(jnp.tanh, mesh=MESH, in_specs=jax.P("i"), out_specs=jax.P("i"))


def left_out(graph):
    return [str(note) for note in graph.notes if "out of reach" in note.message]


def test_a_rule_after_recomputation_fires_on_every_match():
    def loss(weights, h):
        for w in weights:
            h = jnp.tanh(h @ w)
        return (h**2).mean()

    args = [jnp.eye(64)] * 16, jnp.ones((512, 64))
    fast = jg.transform(loss, passes.rematerialize(), jg.rewrite(TANH))
    graph = fast.graph(*args)
    assert firings(graph, "tanh") == 16 and graph.regions and not left_out(graph)
    assert "stablehlo.tanh" not in jax.jit(fast).lower(*args).as_text()


def own(**settings):
    return partition.Backend("own", lambda node: "own" in node.attrs, quiet=True, **settings)


MARKED = jg.annotate(__own__=True)(jnp.tanh)
HIDDEN = {
    "shard_map": (SHARDED, [], "the function inside it"),
    "custom_jvp_call": (jax.custom_jvp(SHARDED), [], "the function inside it"),
    "own_0": (MARKED, [partition.split(own())], "List 'rewrite' before 'own'"),
    "jaxgraph_call": (
        jg.optimize_for(MARKED, own(lower=lambda region: region)),
        [],
        "List 'rewrite' before 'own'",
    ),
}
HIDDEN["custom_jvp_call"][0].defjvp(lambda xs, ts: (SHARDED(*xs), *ts))


@pytest.mark.parametrize("name", HIDDEN)
def test_a_note_names_what_is_sealed_even_if_the_rule_fired_elsewhere(name):
    hidden, earlier, cure = HIDDEN[name]
    graph = jg.transform(lambda x: jnp.tanh(hidden(x)), *earlier, jg.rewrite(TANH)).graph(X)
    (note,) = left_out(graph)
    assert firings(graph, "tanh") == 1 and note.startswith(name) and cure in note


def test_no_note_names_what_was_searched_or_holds_no_part_of_a_pattern():
    def fn(x):
        return SHARDED(jax.nn.relu(x.at[np.array([0, 0])].max(1) + x))

    rules = [jg.Rule(f.__name__, f, f) for f in (jnp.maximum, jnp.add)]
    graph = jg.rewrite(*rules)(jg.trace(fn, X))
    assert firings(graph, "maximum") == 1 and firings(graph, "add") and not left_out(graph)


def test_by_pattern_names_what_is_sealed():
    backend = partition.Backend("mine", partition.by_pattern(jnp.tanh), quiet=True)
    graph = jg.optimize_for(lambda x: jnp.tanh(SHARDED(x)), backend).graph(X)
    assert len(graph.regions) == 1 and "left out by backend 'mine'" in left_out(graph)[0]


def test_a_rule_reaches_into_an_engine_after_a_second_trace():
    w, x = normal(256, 256) / 16, normal(256, 256, seed=1)
    engine = jg.optimize_for(lambda x: jnp.tanh(x @ w), "openvino")
    assert engine.graph(x).regions
    fast = jg.transform(lambda x: engine(x), jg.rewrite(jg.Rule("sin", jnp.tanh, jnp.sin)))
    graph = fast.graph(x)
    assert firings(graph, "sin") == 1 and not left_out(graph)
    assert "jaxgraph_call" in [node.op for node in graph.walk()]
    np.testing.assert_allclose(jax.jit(fast)(x), np.sin(x @ w), atol=1e-4)
