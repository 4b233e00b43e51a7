import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph._jax.equations import at_source_of

X = jnp.array([0.5, -1.0, 2.0])


def ops(nodes):
    return [node.op for node in nodes]


def test_pytrees_keywords_and_other_leaves():
    def fn(tree, *, scale, mode):
        return {"y": tree["a"][0] * scale, "mode": mode, "flag": True, "none": None}

    graph = jg.trace(fn, {"a": [X]}, scale=2.0, mode="fast")
    result = graph({"a": [X]}, scale=3.0, mode="fast")
    np.testing.assert_array_equal(result.pop("y"), X * 3)
    assert result == {"mode": "fast", "flag": True, "none": None}


def test_shapes_can_stand_for_arrays():
    np.testing.assert_array_equal(jg.trace(jnp.abs, jax.ShapeDtypeStruct((3,), "f4"))(X), abs(X))


@pytest.mark.parametrize(
    ("args", "fault"),
    [
        ((X[:2], 2), r"float32\[2\], not float32\[3\]"),
        ((X.astype(int), 2), "int32"),
        ((X, 3), r"args\[1\] was fixed at 2"),
        (([X], 2), "it takes"),
    ],
)
def test_a_graph_refuses_other_arguments(args, fault):
    with pytest.raises(jg.GraphError, match=rf"test_trace.py:\d+.*{fault}"):
        jg.trace(lambda x, n: x**n, X, 2)(*args)


def test_jit_is_inlined_in_bodies_too():
    inner = jax.jit(lambda v: jnp.sin(v) * np.arange(3.0))
    graph = jg.trace(lambda x: jax.checkpoint(inner)(lax.cond(x[0] > 0, inner, jnp.cos, x)), X)
    assert "jit" not in ops(graph.walk())
    assert ops(graph.walk()).count("sin") == 2
    assert len(graph.nodes) == len(graph.jaxpr.eqns)
    np.testing.assert_allclose(graph(X), inner(inner(X)))


def test_values_are_shared_between_nodes():
    graph = jg.trace(lambda x: jnp.cos(jnp.sin(x)), X)
    sin, cos = graph.nodes
    assert sin.inputs[0] is graph.inputs[0]
    assert sin.outputs[0] is cos.inputs[0]
    assert cos.outputs[0] is graph.outputs[0]


def test_graph_is_immutable():
    graph = jg.trace(jnp.sum, X)
    with pytest.raises(dataclasses.FrozenInstanceError):
        graph.nodes = ()
    with pytest.raises(TypeError):
        graph.nodes[0].params["axes"] = ()


def test_source_is_not_the_line_that_a_pass_was_at_when_jax_cached_a_function():
    def first(x):
        return jnp.sin(x)

    def later(x):
        return jnp.where(x > 0, x, x)

    x = jnp.ones((3, 1, 7, 1, 2))  # a shape that JAX has not yet seen
    with at_source_of(jg.trace(first, x).nodes[0].eqn):
        jax.make_jaxpr(lambda x: later(x))(x)
    line = inspect.getsourcelines(later)[1] + 1
    assert {node.source for node in jg.trace(later, x).nodes} == {f"{__file__}:{line}"}


def test_source_is_the_users_line_even_for_cached_library_code():
    def fn(x):
        a = jnp.sort(x)
        b = jnp.sort(a)
        return lax.scan(lambda c, _: (jnp.sort(c), None), b, length=2)[0]

    first = inspect.getsourcelines(fn)[1]
    sources = [node.source for node in jg.trace(fn, X).walk() if node.op == "sort"]
    assert sources == [f"{__file__}:{first + offset}" for offset in (1, 2, 3)]


def test_from_jaxpr():
    (result,) = jg.Graph.from_jaxpr(jax.make_jaxpr(lambda x: x * X)(X))(X)
    np.testing.assert_array_equal(result, X * X)
    with pytest.raises(jg.GraphError, match="make_jaxpr"):
        jg.Graph.from_jaxpr(jnp.sin)


def test_donation_under_an_inlined_jit_stays_ignored():
    donating = jax.jit(lambda v: v + 1, donate_argnums=0)
    x = X + 0
    jg.trace(jax.jit(lambda x: donating(x) + x), x)(x)
    assert not x.is_deleted()


def nested(depth, calls):
    fn = jnp.sin
    for _ in range(depth):
        fn = jax.jit(lambda x, inner=fn: inner(inner(x)) if calls == 2 else inner(x))
        jax.eval_shape(fn, X)  # from the inside out, so that tracing does not recurse
    return fn


def test_limits():
    with pytest.raises(jg.GraphError, match=r"2,000,000 nodes near test_trace\.py"):
        jg.trace(nested(40, calls=2), X)
    with pytest.raises(jg.GraphError, match="100 levels"):
        jg.trace(nested(110, calls=1), X)
    assert len(jg.trace(nested(10, calls=2), X).nodes) == 1024
    assert len(jg.trace(nested(90, calls=1), X).nodes) == 1


@pytest.mark.parametrize("wrap", ["plain", "nnx.jit"])
def test_a_module_that_changes_itself_is_refused(wrap):
    from flax import nnx

    def fn(x, norm):
        return norm(x)

    norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    with pytest.raises(jg.GraphError, match=r"args\[1\].*nnx\.split"):
        jg.transform(nnx.jit(fn) if wrap == "nnx.jit" else fn)(X[None], norm)
    norm.eval()
    jg.verify(fn, jg.transform(fn), X[None], norm)


def test_arrays_in_a_result_that_is_no_pytree_are_refused():
    @dataclasses.dataclass
    class Result:
        value: jax.Array

    with pytest.raises(jg.GraphError, match="register_dataclass"):
        jg.trace(lambda x: Result(x + 1), X)
