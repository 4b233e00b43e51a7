"""Order, loops, derivatives, regions and errors."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph import partition
from tests import conformance

from .checks import check, firings, miss, normal, same

X = normal(3, 3)


def ops(graph):
    return [node.op for node in graph.walk()]


def rewritten(fn, *rules):
    return jg.rewrite(*rules)(jg.trace(fn, X))


def test_the_earlier_rule_wins_an_overlap():
    def fn(x):
        return jnp.exp(jnp.sin(-x))

    inner = jg.Rule("inner", lambda x: jnp.sin(-x), jnp.tan)
    outer = jg.Rule("outer", lambda x: jnp.exp(jnp.sin(x)), jnp.tanh)
    assert ops(rewritten(fn, inner, outer)) == ["tan", "exp"]
    graph = rewritten(fn, outer, inner)
    assert ops(graph) == ["neg", "tanh"]
    assert "Rule 'outer' has already taken it" in graph.report()


def test_the_match_that_ends_first_wins_within_a_rule():
    rule = jg.Rule("pair", lambda x: jnp.sin(jnp.sin(x)), jnp.cos)
    assert ops(rewritten(lambda x: jnp.sin(jnp.sin(jnp.sin(x))), rule)) == ["cos", "sin"]


def test_rules_apply_to_what_others_made():
    hoist = jg.Rule("hoist", lambda x: jnp.sin(-x), lambda x: -jnp.sin(x))
    cancel = jg.Rule("cancel", lambda x: lax.neg(-x), lambda x: x)
    graph = rewritten(lambda x: -jnp.sin(jnp.sin(jnp.sin(-x))), cancel, hoist)
    assert ops(graph) == ["sin"] * 3
    assert (firings(graph, "hoist"), firings(graph, "cancel")) == (3, 1)


def straight_through(function):
    wrapped = jax.custom_jvp(lambda x: function(x))
    wrapped.defjvp(lambda xs, ts: (function(*xs), ts[0]))
    return wrapped


LOOPS = {
    "itself": [jg.Rule("spin", lambda x, y: x + y, lambda x, y: y + x)],
    "growing": [
        jg.Rule("spin", jnp.sin, lambda x: 2 * jnp.sin(x / 2) * jnp.sin(x / 2 + np.pi / 2))
    ],
    "in a pair": [
        jg.Rule("spin", jnp.sin, lambda x: jnp.cos(x - np.pi / 2)),
        jg.Rule("back", jnp.cos, lambda x: jnp.sin(x + np.pi / 2)),
    ],
    "in a body": [jg.Rule("spin", jnp.sin, lambda x: lax.map(jnp.sin, x[None])[0])],
    "in a wrapper": [jg.Rule("spin", jnp.sin, straight_through(jnp.sin))],
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_rule_that_loops_is_stopped_by_name(name):
    graph = rewritten(lambda x: jnp.sin(x) + x, *LOOPS[name])
    assert firings(graph, "spin") == 1
    assert "Rule 'spin' matches here but is not applied: it was stopped" in graph.report()
    np.testing.assert_allclose(jax.jit(graph)(X), np.sin(X) + X, atol=1e-5)


def test_bodies_are_rewritten():
    def fn(x):
        x = lax.scan(lambda h, _: (jax.checkpoint(jax.nn.silu)(h), None), x, length=2)[0]
        return lax.cond(x.sum() > 0, jax.nn.silu, jnp.cos, x)

    rule = jg.Rule("silu", jax.nn.silu, lambda x: x / (1 + jnp.exp(-x)))
    assert "logistic" not in ops(check(fn, rule, X, fires=2))


def scale_gradient(factor):
    wrapped = jax.custom_vjp(lambda x: x)
    wrapped.defvjp(lambda x: (x, None), lambda _, g: (g * factor,))
    return wrapped


def ramp(x):
    return jnp.maximum(x, 0)


WRAPPED = {
    "straight through": (jnp.round, straight_through(jnp.round)),
    "in the pattern only": (straight_through(jnp.round), jnp.round),
    "relu at zero": (ramp, lambda x: jax.nn.relu(x - X)),
    "in the middle": (lambda x: jnp.sin(-x), lambda x: jnp.sin(scale_gradient(-1.0)(-x))),
    "another factor": (
        lambda x: jnp.sin(scale_gradient(2.0)(x)),
        lambda x: jnp.sin(scale_gradient(3.0)(x)),
    ),
    "a part of the function": (jnp.floor, straight_through(lambda x: jnp.floor(x * 4) / 4)),
    "a stopped maximum": (lambda x: x - x.max(), lambda x: x - lax.stop_gradient(x.max())),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_match_through_a_wrapper_keeps_the_original_derivative(name):
    pattern, fn = WRAPPED[name]
    assert "keeps the original's derivatives" in check(fn, same(pattern), X).report()


def test_kept_derivatives_serve_jvp_hessian_and_vmap():
    def fn(x):
        return (straight_through(jnp.round)(x**2) ** 2).sum()

    new_fn = jg.transform(fn, jg.rewrite(jg.Rule("round", jnp.round, lambda x: (x + 0.5) // 1)))
    assert firings(new_fn.graph(X[0]), "round") == 1
    jg.verify(*(jax.jit(jax.vmap(jax.hessian(f))) for f in (fn, new_fn)), X)


def test_a_batch_runs_the_replacement_and_differentiates_the_original():
    def fn(x, y):
        return straight_through(jnp.round)(x) * y, -y

    rule = jg.Rule("swap", lambda x, y: (jnp.round(x) * y, -y), lambda x, y: (x + y, y * x))
    new_fn = jax.vmap(jg.transform(fn, jg.rewrite(rule)), (1, None))
    jg.verify(lambda x, y: (x.T + y, x.T * y), jax.jit(new_fn), X, X[0])

    def gradient(f):
        return jax.jit(jax.grad(lambda *args: sum(y.sum() for y in f(*args)), (0, 1)))

    jg.verify(gradient(jax.vmap(fn, (1, None))), gradient(new_fn), X, X[0])


def test_a_later_rule_matches_inside_a_replacement_with_kept_derivatives():
    steps = [jg.Rule("first", jnp.round, jnp.sin), jg.Rule("second", jnp.sin, jnp.cos)]
    new_fn = jg.transform(straight_through(jnp.round), *map(jg.rewrite, steps))
    np.testing.assert_allclose(new_fn(X), np.cos(X), 1e-5)
    assert jax.jit(jax.grad(jax.checkpoint(new_fn)))(0.3) == 1


def test_a_wrapper_around_an_argument_stays():
    graph = check(lambda x: jnp.sin(scale_gradient(-1.0)(x)), same(jnp.sin), X)
    assert ops(graph) == ["custom_vjp_call", "sin"]


@pytest.mark.parametrize("function", [jax.nn.relu, jax.nn.softmax, scale_gradient(2.0)])
def test_the_replacement_gives_the_derivative_if_the_pattern_names_the_wrapper(function):
    new_fn = jg.transform(function, jg.rewrite(jg.Rule("swap", function, jnp.sin)))
    np.testing.assert_allclose(jax.jit(jax.grad(lambda x: new_fn(x).sum()))(X), np.cos(X), 1e-5)


def test_a_match_cannot_take_part_of_a_wrapper():
    wrapped = straight_through(lambda x: jnp.floor(x * 4))
    report = miss(lambda x: -wrapped(x), same(lambda x: -jnp.floor(x)), X)
    assert "only a part of a function with a custom derivative" in report


def test_a_wrapper_with_an_effect_is_left_alone():
    noisy = straight_through(lambda x: (jax.debug.print("{}", x), jnp.floor(x))[1])
    miss(noisy, same(jnp.floor), X)


@pytest.mark.parametrize("name", ["ref_through_jit", "straight_through_vjp"])
def test_awkward_programs(name):
    rules = [jg.Rule(f.__name__, f, f) for f in (jnp.multiply, jnp.add, jnp.sin, jnp.maximum)]
    conformance.check(name, lambda fn: jg.transform(fn, jg.rewrite(*rules)))
    fn, args, _ = conformance.BUILDERS[name]()
    assert any(firings(jg.rewrite(*rules)(jg.trace(fn, *args)), rule.name) for rule in rules)


def block(x, w):
    return jnp.tanh(x @ w)


def model(x):
    return block(block(x, x.T) + 1, x)


def test_by_pattern_makes_a_region_of_each_match():
    fast = jg.optimize_for(model, partition.Backend("block", partition.by_pattern(block)))
    graph = fast.graph(X)
    assert [[n.op for n in r.nodes] for r in graph.regions] == [["dot_general", "tanh"]] * 2
    assert "Pattern 'block' matched 2 times" in graph.report()
    jg.verify(jax.jit(model), jax.jit(fast), X)


@pytest.mark.parametrize("dedup", [True, False])
def test_by_pattern_lowers_to_the_replacement_of_a_rule(dedup):
    rule = jg.Rule("block", block, lambda x, w: jnp.sin(x @ w))
    fast = jg.optimize_for(model, partition.Backend("block", partition.by_pattern(rule)), dedup)
    np.testing.assert_allclose(jax.jit(fast)(X), np.sin((np.sin(X @ X.T) + 1) @ X), atol=1e-5)


def test_by_pattern_reports_the_nearest_miss():
    select = partition.by_pattern(block, condition=lambda x, w: partition.Decline("too small"))
    graph = partition.split(partition.Backend("block", select))(jg.trace(model, X))
    assert not graph.regions
    assert "never matched" in graph.report() and "declined: too small" in graph.report()


def apply(rule):
    return rewritten(lambda x: jnp.sin(x), rule)


ERRORS = {
    "Write Rule": lambda: jg.Rule(jnp.sin, jnp.sin, jnp.cos),
    "its replacement is 3": lambda: jg.Rule("r", jnp.sin, 3),
    "same parameters": lambda: jg.Rule("r", jnp.sin, lambda x, y: x),
    "argument 1": lambda: same(lambda x, y: -x),
    "no argument as it came": lambda: same(lambda x: x),
    "side effect": lambda: same(lambda x: (jax.debug.print("{}", x), -x)[1]),
    "Give example_args": lambda: same(lambda x: x.reshape(7, 7)),
    "fails on example_args": lambda: same(jnp.matmul, example_args=(X, np.ones(2))),
    "must be a tuple": lambda: same(jnp.sin, example_args=X),
    "separate arguments": lambda: jg.rewrite([same(jnp.sin)]),
    r"'r' matched at .* returns \(float32\[\]\)": lambda: apply(jg.Rule("r", jnp.sin, jnp.sum)),
    "to the Rule": lambda: partition.by_pattern(same(jnp.sin), example_args=(X,)),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_give_the_line_and_the_cure(message):
    with pytest.raises(jg.GraphError, match=message) as raised:
        ERRORS[message]()
    assert re.search(r"(test_rewrite|checks).py:\d", str(raised.value))


def polar(x):
    return {"sin": jnp.sin(x), "cos": jnp.cos(x)}


def tangent(x):
    return jnp.sin(x) / jnp.cos(x)


@pytest.mark.parametrize(
    "replacement",
    [lambda x: (jnp.sin(x), jnp.cos(x)), lambda x: {"a": jnp.sin(x), "b": jnp.cos(x)}],
)
def test_results_are_not_paired_across_other_keys(replacement):
    with pytest.raises(jg.GraphError, match="Use the same keys"):
        rewritten(tangent, jg.Rule("polar", polar, replacement))


def test_results_pair_by_key_or_by_position():
    check(tangent, same(polar), X)
    check(tangent, jg.Rule("pair", lambda x: (jnp.cos(x), jnp.sin(x)), cos_and_sin), X)


def cos_and_sin(x):
    return [jnp.cos(x), jnp.sin(x)]
