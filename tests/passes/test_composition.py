"""Every ordered pair of the bundled passes and backends, on a model with work for each."""

import functools
import itertools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph import partition, passes
from jaxgraph._jax.subjaxprs import CALL, equations
from jaxgraph.passes._auto import trial
from tests.backends.checks import normal

KERNEL, W = normal(4, 4, 1, 1) / 2, jnp.asarray(normal(4, 4))
X = normal(1, 4, 2, 4)


def model(kernel, images):
    with jg.annotate(ctx_group="body"):
        h = lax.conv(images, kernel, (1, 1), "SAME").reshape(4, 8).T
        h = jax.nn.softmax(h @ h.T) @ h
    with jg.annotate(ctx_group="head"):
        h = lax.broadcast(h @ W, [64])
        for _ in range(9):
            h = jnp.tanh(h)
        return (h * h).mean()


def rule():
    return jg.rewrite(jg.Rule("tanh", jnp.tanh, lambda x: 2 * lax.logistic(2 * x) - 1))


PASSES = {
    "rewrite": rule,
    "rematerialize": passes.rematerialize,
    "place": lambda: passes.place(dict(zip(["body", "head"], jax.devices(), strict=False))),
    "attention": lambda: partition.split("attention", block_size=4),
    **{
        name: functools.partial(partition.split, name)
        for name in ("channels_last", "bfloat16", "openvino", "auto")
    },
}
# The first has taken all that the second works on, and does that work its own way.
TAKEN = {
    *itertools.product(["openvino", "auto"], ["channels_last", "bfloat16"]),
    *itertools.permutations(["openvino", "auto"]),
}
RESULTS = {}


def fired(graph):
    """The passes whose work shows in the program that runs."""
    eqns = [inner for node in graph.nodes for inner in equations(node.eqn)]
    ops = {eqn.primitive.name for eqn in eqns}
    calls = {str(eqn.params["name"]).partition("_")[0] for eqn in eqns if "name" in eqn.params}
    layouts = {e.params["dimension_numbers"].lhs_spec for e in eqns if "padding" in e.params}
    shows = {
        "rewrite": "tanh" not in ops,
        "rematerialize": "recompute" in calls,
        "place": "stage" in calls,
        "attention": "scan" in ops,
        "channels_last": (0, 3, 1, 2) in layouts,
    }
    makers = {eqn.params["callee"].maker for eqn in eqns if eqn.primitive.name == CALL}
    return makers.union(name for name, is_shown in shows.items() if is_shown)


@pytest.fixture(autouse=True)
def _no_timing(monkeypatch):
    """The first rival that "auto" tries wins, and its gradient stays with XLA."""
    rivals = trial.candidates

    def first(graph, *, for_grad, **options):
        return itertools.islice(rivals(graph, for_grad=for_grad, **options), int(not for_grad))

    monkeypatch.setattr(trial, "candidates", first)
    monkeypatch.setattr(trial, "race", lambda runs: (list(runs)[-1], dict.fromkeys(runs, 1.0)))


def value_and_gradient(fn, is_placed=False):
    def run(kernel):
        return fn(kernel, X), jax.grad(fn)(kernel, X)

    return (run if is_placed else jax.jit(run))(KERNEL)


@functools.cache
def expected():
    return value_and_gradient(model)


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(PASSES, 2)))
def test_both_fire_or_a_note_says_why_not(first, second):
    both = {first, second}
    fast = jg.transform(model, PASSES[first](), PASSES[second]())
    graph = fast.graph(KERNEL, X)
    if (first, second) in TAKEN:
        assert both - fired(graph) == {second}
        assert f"List {second!r} before {first!r}" in graph.report()
    else:
        assert both <= fired(graph), graph.report()
    # Most pairs give one program in either order.
    if (program := str(graph.jaxpr)) not in RESULTS:
        RESULTS[program] = value_and_gradient(fast, "place" in both)
    jg.verify(expected, lambda: RESULTS[program], rtol=3e-2 if "bfloat16" in both else None)


def test_all_of_them_in_the_worst_order():
    order = ["bfloat16", "channels_last", "rematerialize", "attention", "place", "rewrite"]
    fast = jg.transform(model, *(PASSES[name]() for name in order))
    assert fired(fast.graph(KERNEL, X)) >= set(order)
    jg.verify(expected, lambda: value_and_gradient(fast, is_placed=True), rtol=3e-2)


def test_running_ahead_keeps_what_your_own_pass_did():
    def doubled(graph):
        (last,) = [node for node in graph.nodes if node.op == "div"][-1:]
        region = graph.region([last])
        return graph.replace({region: lambda x: 2 * region(x)[0]})

    def remark(graph):
        return graph.with_notes(jg.Note("mine"))

    for own, factor in ((doubled, 2), (remark, 1)):
        fast = jg.transform(model, passes.rematerialize(), own, rule())
        assert fired(fast.graph(KERNEL, X)) >= {"rematerialize", "rewrite"}
        jg.verify(lambda n=factor: n * expected()[0], lambda f=fast: jax.jit(f)(KERNEL, X))
    assert "mine" in fast.graph(KERNEL, X).report()


def test_a_pass_with_nothing_to_do_leaves_the_engine_as_it_is():
    before = partition.split("openvino")(jg.trace(jnp.tanh, X))
    after = partition.split("attention")(before)
    assert after.regions == before.regions and len(before.regions) == 1
    assert "no softmax attention" in after.report()


def test_attention_is_found_in_an_engine_that_was_traced_again():
    engine = jg.optimize_for(model, "openvino")
    fast = jg.transform(lambda *args: engine(*args) + 0, PASSES["attention"]())
    assert fired(fast.graph(KERNEL, X)) == {"attention", "openvino"}
    jg.verify(expected, lambda: value_and_gradient(fast))
