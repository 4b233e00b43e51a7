import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg

X = jnp.array([0.5, -1.0, 2.0])


def regions_of(graph, op, **settings):
    return [graph.region([node], **settings) for node in graph.walk() if node.op == op]


@pytest.mark.parametrize("name", [None, "mine"])
@pytest.mark.parametrize(
    "context",
    [
        lambda f, x: f(x),
        lambda f, x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
        lambda f, x: lax.cond(x[0] > 0, f, jnp.abs, x),
        lambda f, x: jax.checkpoint(lambda y: lax.fori_loop(0, 2, lambda _, c: f(c), y))(x),
        lambda f, x: lax.while_loop(lambda c: f(c)[0] < 0.9, lambda c: c + 0.25, x),
    ],
)
def test_a_replacement_with_constants_works_at_any_depth(context, name):
    def scaled(x):
        return x * np.float32([3, 2, 1])

    graph = jg.trace(lambda x: context(jnp.sin, x), X)
    new = graph.replace(dict.fromkeys(regions_of(graph, "sin", name=name), scaled))
    jax.extend.core.check_jaxpr(new.jaxpr.jaxpr)
    assert len(new.regions) == (name is not None)
    for use in (lambda f: f, jax.jit, jax.jacfwd):
        jg.verify(use(lambda x: context(scaled, x)), use(new), X)
    jg.verify(lambda x: context(jnp.sin, x), graph, X)


def test_a_replacement_may_return_its_input_or_a_number():
    graph = jg.trace(lambda x: (jnp.sin(x) * x.sum(), x.sum()), X)
    swaps = dict.fromkeys(regions_of(graph, "reduce_sum"), lambda x: 2.0)
    new = graph.replace(swaps | {regions_of(graph, "sin")[0]: lambda x: x})
    jg.verify(lambda x: (x * 2, jnp.float32(2)), new, X)


def test_an_outlined_region_stays_readable_and_can_be_replaced_again():
    graph = jg.trace(lambda x: jnp.cos(jnp.sin(x)) + 1, X)
    region = graph.region(graph.nodes[:2], name="trig")
    outlined = graph.replace({region: region})
    assert outlined.regions == (region,)
    assert [node.op for node in region.nodes] == ["sin", "cos"]
    assert (outlined.nodes[0].inputs, outlined.nodes[0].outputs) == (region.inputs, region.outputs)
    assert outlined.jaxpr.eqns[0].params["name"] == "trig"
    np.testing.assert_array_equal(outlined.replace({region: jnp.negative})(X), 1 - X)


def test_weak_types_are_those_of_the_region():
    graph = jg.trace(lambda s: jnp.sin(s), 0.5)
    assert graph.replace({graph.region(graph.nodes): lambda s: jnp.float32(1)})(0.5).weak_type


def test_a_replacement_may_add_an_effect_in_a_loop():
    seen = []

    def logged(x):
        jax.debug.callback(seen.append, x, ordered=True)
        return x + 1

    graph = jg.trace(lambda x: lax.fori_loop(0, 3, lambda _, c: jnp.sin(c), x), 0.0)
    jax.jit(graph.replace({regions_of(graph, "sin", name="log")[0]: logged}))(0.0)
    jax.effects_barrier()
    assert seen == [0, 1, 2]


@pytest.mark.parametrize(
    "wrong", [lambda x: x[:2], lambda x: x.astype(int), lambda x: (x, x), lambda x: None, "sin"]
)
def test_wrong_types_are_refused(wrong):
    graph = jg.trace(jnp.sin, X)
    with pytest.raises(jg.GraphError, match=r"region 'mine'.*float32\[3\]"):
        graph.replace({graph.region(graph.nodes, name="mine"): wrong})


def test_cycles_are_refused_with_the_path():
    graph = jg.trace(lambda x: jnp.cos(lax.sort(jnp.sin(x))), X)
    region = graph.region(graph.nodes[::2])
    with pytest.raises(jg.GraphError, match=r"sin at test_replace.py:\d+ -> sort at .* -> cos at"):
        graph.replace({region: region})

    graph = jg.trace(lambda x: ((a := jnp.sin(x)), (b := jnp.cos(x)), a + b, a * b), X)
    first, second = graph.region(graph.nodes[::2]), graph.region(graph.nodes[1::2])
    graph.replace({first: first})
    with pytest.raises(jg.GraphError, match="own results"):
        graph.replace({first: first, second: second})


def test_a_cycle_through_effects_is_refused():
    def fn(x):
        for _ in range(3):
            jax.debug.print("{}", x, ordered=True)

    graph = jg.trace(fn, X)
    region = graph.region(graph.nodes[::2])
    with pytest.raises(jg.GraphError, match="own results"):
        graph.replace({region: region})


def test_a_reader_stays_before_the_donation():
    donating = jax.jit(lambda v: v + 1, donate_argnums=0)

    def fn(x):
        y = x * 2
        return jnp.sin(y), jnp.cos(donating(y))

    graph = jg.trace(fn, X)
    region = graph.region(node for node in graph.nodes if node.op in ("sin", "cos"))
    with pytest.raises(jg.GraphError, match="own results"):
        graph.replace({region: region})


def test_bad_regions():
    graph = jg.trace(lambda x: jax.checkpoint(jnp.sin)(-x), X)
    neg, checkpoint, sin = graph.walk()
    with pytest.raises(jg.GraphError, match="same body"):
        graph.region([neg, sin])
    with pytest.raises(jg.GraphError, match="at least one"):
        graph.region([])
    with pytest.raises(jg.GraphError, match="not a node of this graph"):
        graph.region(jg.trace(jnp.sin, X).nodes)
    with pytest.raises(jg.GraphError, match="is in both"):
        graph.replace({graph.region([checkpoint]): jnp.cos, graph.region([sin]): jnp.cos})
    with pytest.raises(jg.GraphError, match=r"graph\.region"):
        graph.replace({neg: jnp.cos})
    with_ref = jg.trace(lambda x: jax.new_ref(x)[...], X)
    with pytest.raises(jg.GraphError, match="neither return a Ref"):
        with_ref.region(with_ref.nodes[:1])


def test_attributes_reach_bodies_and_survive_tracing_again():
    graph = jg.trace(lambda x: jax.checkpoint(jnp.sin)(-x), X)
    _, checkpoint, sin = graph.walk()
    marked = graph.with_attrs({checkpoint: {"__a__": "x/@é", "__b__": 1}, sin: {"__b__": 2.5}})
    for seen in (marked, jg.trace(marked, X)):
        assert [dict(node.attrs) for node in seen.walk()] == [
            {},
            {"a": "x/@é", "b": 1},
            {"a": "x/@é", "b": 2.5},
        ]
    with pytest.raises(jg.GraphError, match="string, number"):
        graph.with_attrs({sin: {"__a__": [1]}})


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: jax.jit(lambda x: f(x))], ids=["plain", "jit"]
)
def test_nodes_that_run_again_keep_their_own_scopes(wrap):
    def marked(x):
        with jg.annotate(force_mirroring=True), jax.named_scope("first"):
            x = jnp.sin(x)
        return jnp.cos(x)

    graph = jg.trace(marked, jnp.ones(3))
    region = graph.region(graph.nodes)
    again = wrap(region)
    sine, cosine, new = graph.replace({region: lambda x: -again(x)[0]}).nodes
    assert [str(node.eqn.source_info.name_stack) for node in (sine, cosine)] == [
        str(node.eqn.source_info.name_stack) for node in graph.nodes
    ]
    assert not cosine.attrs and new.attrs == sine.attrs == {"force_mirroring": True}
