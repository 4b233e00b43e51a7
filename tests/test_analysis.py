"""The table of primitives and the index of a graph."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph._analysis import index
from jaxgraph._analysis.memory import temporary_bytes
from jaxgraph._jax.interpreter import rebind
from jaxgraph._primitives import Fate, axis_map, flops

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
IDS = np.int32([[2], [0]])
ROWS = lax.GatherDimensionNumbers((0, 2), (1,), (1,))
INTO_ROWS = lax.ScatterDimensionNumbers((0, 2), (1,), (1,))
# Each is one equation, with how many of its operands' axes are kept.
EQUATIONS = {
    "add": (lambda x: lax.add(x, X[:1]), 5),
    "transpose": (lambda x: lax.transpose(x, (2, 0, 1)), 3),
    "broadcast": (lambda x: lax.broadcast_in_dim(x, (2, 5, 3, 4), (0, 2, 3)), 3),
    "reshape": (lambda x: lax.reshape(x, (6, 1, 4)), 1),
    "rev": (lambda x: lax.rev(x, [1]), 2),
    "slice": (lambda x: lax.slice(x, (0, 1, 0), (2, 3, 4)), 2),
    "pad": (lambda x: lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 0), (0, 0, 0)]), 2),
    "concatenate": (lambda x: lax.concatenate([x, X], 2), 4),
    "sum": (lambda x: lax.reduce_sum(x, [1]), 2),
    "cumsum": (lambda x: lax.cumsum(x, 0), 2),
    "window": (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2, 1), (1, 1, 1), "SAME"), 2),
    "matmul": (lambda x: lax.dot_general(x, X, (((2,), (2,)), ((1,), (1,)))), 4),
    "convolution": (lambda x: lax.conv(x, X[..., :2], (1,), "SAME"), 2),
    "gather": (lambda x: lax.gather(x, IDS, ROWS, (2, 1, 4)), 3),
    "scatter": (lambda x: lax.scatter_add(x, IDS, X[:, :2], INTO_ROWS), 4),
}


@pytest.mark.parametrize("name", EQUATIONS)
def test_reversing_a_kept_axis_reverses_that_axis_of_the_result(name):
    fn, kept_count = EQUATIONS[name]
    graph = jg.trace(fn, X)
    (node,) = graph.nodes
    given = {graph.inputs[0]: X, **graph._closed_over}
    operands = [np.asarray(v.val if hasattr(v, "val") else given[v]) for v in node.inputs]
    kept = [
        {use.result: axis for axis, use in enumerate(uses) if use.fate is Fate.KEPT}
        for uses in axis_map(node.eqn)
    ]
    assert sum(map(len, kept)) == kept_count
    (whole,) = rebind(node, operands)
    for result in set().union(*kept):
        pairs = zip(operands, kept, strict=True)
        flipped = [np.flip(x, axes[result]) if result in axes else x for x, axes in pairs]
        np.testing.assert_allclose(rebind(node, flipped)[0], np.flip(whole, result), atol=1e-6)


def test_an_unknown_primitive_is_opaque():
    (node,) = jg.trace(lambda x: lax.approx_max_k(x, 2), X).nodes
    assert axis_map(node.eqn) is None


@pytest.mark.parametrize(
    "fn",
    [EQUATIONS["add"][0], EQUATIONS["matmul"][0], lambda x: lax.conv(x, X[..., :2], (1,), "VALID")],
)
def test_flops_are_those_that_xla_counts(fn):
    (node,) = jg.trace(fn, X).nodes
    assert flops(node.eqn) == jax.jit(fn).lower(X).cost_analysis()["flops"]


def test_the_index_of_a_graph():
    def fn(x):
        scale = jnp.exp(X)
        jnp.sin(x)
        return jnp.tanh(x * scale) + x

    graph = jg.trace(fn, X)
    exp, sin, mul, tanh, add = graph.nodes
    facts = index(graph)
    assert facts is index(graph)
    assert list(facts.live) == [exp, mul, tanh, add]
    assert facts.users(graph.inputs[0]) == [sin, mul, add]
    assert facts.live_users(graph.inputs[0]) == [mul, add]
    assert list(filter(facts.is_constant, graph.nodes)) == [exp]
    assert facts.ancestors(tanh.outputs) == [exp, mul, tanh]
    assert facts.ancestors(tanh.outputs, lambda node: node is not mul) == [mul, tanh]
    assert temporary_bytes(graph, "cpu") == 0  # All of it fuses.
    assert temporary_bytes(jg.trace(lambda x: jnp.exp(x @ x.mT).sum(), X), "cpu") == 4 * 2 * 3 * 3


def test_an_index_does_not_keep_its_graph():
    graph = jg.trace(jnp.sin, X)
    assert index(graph).live
    alive = weakref.ref(graph)
    del graph
    gc.collect()
    assert alive() is None
