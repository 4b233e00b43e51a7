"""Inputs that broke other partitioners."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph.partition import Backend, by_op

X, Y = jnp.array([0.3, -0.2, 1.0]), jnp.array([-0.7, 0.1, 2.0])


def planned(fn, backend, *args):
    fast = jg.optimize_for(fn, backend)
    jg.verify(fn, fast, *args)
    return fast.graph(*args)


def ops(graph):
    return [[node.op for node in region.nodes] for region in graph.regions]


def test_a_value_used_inside_and_twice_outside():
    def fn(x):
        b = jnp.sin(a := jnp.exp(x))
        return jnp.cos(a), jnp.cos(b), jnp.tanh(a)

    (region,) = planned(fn, Backend("b", by_op("exp", "sin")), X).regions
    assert len(region.outputs) == 2


def test_two_passes_on_neighbouring_nodes():
    both = Backend("both", passes=[Backend("a", by_op("exp")), Backend("b", by_op("sin"))])
    graph = planned(lambda x: jnp.sin(jnp.exp(x)), both, X)
    assert ops(graph) == [["exp"], ["sin"]]
    assert not graph.notes


@pytest.mark.parametrize("connected", [False, True])
def test_regions_that_would_wait_for_each_other(connected):
    def fn(x, y):
        a, b = jnp.exp(x), jnp.sin(y)
        return a + jnp.cos(b), b + jnp.cos(a)

    graph = planned(fn, Backend("b", by_op("exp", "sin", "add"), connected=connected), X, Y)
    assert len(graph.regions) == (3 if connected else 2)


def test_dropping_the_middle_of_a_region():
    backend = Backend("b", lambda n: True, review=lambda r: [n for n in r.nodes if n.op != "sin"])
    assert ops(planned(lambda x: jnp.cos(jnp.sin(jnp.exp(x))), backend, X)) == [["exp"], ["cos"]]


@pytest.mark.parametrize("connected", [False, True])
def test_a_long_ladder(connected):
    def fn(x):
        for _ in range(2000):
            x = lax.add(lax.sin(x), lax.cos(x))
        return x

    backend = Backend("b", by_op("sin", "add"), connected=connected)
    assert len(jg.optimize_for(fn, backend).graph(X).regions) == 2000


def test_a_read_sees_the_write_before_it():
    def fn(x):
        early = jnp.exp(x)
        ref = jax.new_ref(x)
        ref[...] = early * 2
        return ref[...]

    assert ops(planned(fn, Backend("b", by_op("exp", "get")), X)) == [["exp"], ["get"]]


def test_inputs_are_in_order_of_first_use():
    graph = planned(lambda a, b: jnp.sin(b) - a, Backend("b", lambda n: True), X, Y)
    assert graph.regions[0].inputs == graph.inputs[::-1]


def test_the_report_names_the_node_between_two_regions():
    def fn(x):
        y = lax.sort(jnp.sin(x))
        return jnp.sin(y)

    report = planned(fn, Backend("b", by_op("sin")), X).report()
    line = f"test_reported_faults.py:{inspect.getsourcelines(fn)[1] + 1}"
    assert f"sort at {line}: left out by backend 'b': unsupported" in report
    assert f"cycle along sin at {line} -> sort at {line} -> sin at" in report
    assert report.count("1 slot, 12 bytes") == 4
