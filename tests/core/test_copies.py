"""What a transformed function can do as a Python object."""

import copy
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph as jg
from jaxgraph import partition, passes

X = np.linspace(-1, 1, 64 * 8, dtype=np.float32).reshape(64, 8)
IMAGES, FILTERS = np.ones((1, 4, 8, 8), np.float32), np.ones((4, 4, 3, 3), np.float32)


def model(x):
    with jg.annotate(ctx_group="all"):
        with jg.annotate(force_mirroring=True):
            h = jnp.tanh(jnp.sin(x))
        maps = jax.lax.conv(IMAGES * x[0, 0], FILTERS, (1, 1), "SAME")
        maps = jax.lax.conv(jnp.tanh(maps), FILTERS, (1, 1), "SAME")
        return jax.nn.softmax(h @ x.T) @ x + maps.mean()


def rule():
    return jg.Rule(
        "sin",
        lambda x: jnp.sin(x),
        lambda x: jnp.cos(x - np.pi / 2),
        example_args=(jnp.ones(2),),
        condition=lambda x: x.dtype == "float32",
    )


PASSES = {
    **{
        name: functools.partial(partition.split, name)
        for name in ("attention", "auto", "bfloat16", "channels_last", "openvino")
    },
    "rematerialize": passes.rematerialize,
    "place": lambda: passes.place({"all": jax.devices()[1]}),
    "rewrite": lambda: jg.rewrite(rule()),
    "by_pattern": lambda: partition.split(partition.Backend("sin", partition.by_pattern(rule()))),
    "by_op": lambda: partition.split(partition.Backend("sin", partition.by_op("sin"))),
}


def pickled(fn):
    cloudpickle = pytest.importorskip("cloudpickle")
    return cloudpickle.loads(cloudpickle.dumps(fn))


def outline(graph):
    return [node.op for node in graph.walk()], graph.regions and graph.regions[0].name


@pytest.mark.parametrize("name", PASSES)
def test_cloudpickle_keeps_the_passes_and_drops_the_plans(name):
    fast = jg.transform(model, PASSES[name]())
    unused, graph = pickled(fast), fast.graph(X)
    assert graph.notes or outline(graph) != outline(jg.trace(model, X))
    used = pickled(fast)
    assert not used._plans._known
    if name != "auto":  # It times its candidates, so two plans may differ.
        assert outline(unused.graph(X)) == outline(used.graph(X)) == outline(graph)


@pytest.mark.parametrize("duplicate", [pickled, copy.deepcopy])
@pytest.mark.parametrize("jit", [lambda f: f, functools.partial(jax.jit, static_argnums=1)])
def test_a_copy_runs_before_and_after_use(duplicate, jit):
    to_cos = jg.rewrite(jg.Rule("cos", jnp.sin, jnp.cos))
    fast = jg.transform(jit(lambda x, n: jnp.sin(x)[:n]), to_cos, passes.rematerialize())
    for _ in range(2):
        np.testing.assert_allclose(duplicate({"f": fast})["f"](X, 2), np.cos(X[:2]), 1e-5)
        fast(X, 2)


def test_a_rule_can_be_deep_copied():
    graph = jg.rewrite(copy.deepcopy(rule()))(jg.trace(jnp.sin, X))
    assert "fired 1 time" in graph.report()


def test_it_is_a_method_and_goes_with_its_last_reference():
    class Layer:
        scale = 2.0

        @jg.transform
        def apply(self, x):
            """Scales."""
            return x * self.scale

    assert (Layer().apply(1.0), Layer.apply.__doc__) == (2.0, "Scales.")
    fast = jg.transform(jax.jit(lambda x: x + 1))
    references = weakref.ref(fast), weakref.ref(fast.graph(X))
    del fast
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_nested_transforms_are_one():
    first, second = passes.rematerialize(), jg.rewrite(rule())
    nested = jg.optimize_for(jg.transform(jg.transform(model, first), second), "attention")
    flat = jg.transform(model, first, second, partition.split("attention"))
    assert nested.__wrapped__ is model
    assert nested.graph(X).report() == flat.graph(X).report()
    assert "fired 1 time" in nested.graph(X).report() and nested.graph(X).regions


def test_a_decorator_between_transforms_stays():
    inner = jg.transform(lambda x: x + 1)
    doubled = functools.wraps(inner)(lambda x: inner(x) * 2)
    assert jg.transform(doubled)(1.0) == 4
    assert jg.transform(jax.jit(inner, donate_argnums=0)).lower(1.0)
