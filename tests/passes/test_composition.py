"""Every ordered pair of the bundled passes and backends, on a model with work for each."""

import functools
import itertools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph import partition, passes
from jaxgraph._compose import Reach
from jaxgraph._jax.subjaxprs import CALL, equations
from jaxgraph.passes._auto import trial
from tests.backends.checks import normal

KERNEL, W = normal(4, 4, 1, 1) / 2, jnp.asarray(normal(4, 4))
X, WORDS = normal(1, 4, 2, 4), normal(4, 40)


def model(kernel, images):
    with jg.annotate(ctx_group="body"):
        h = lax.conv(images, kernel, (1, 1), "SAME").reshape(4, 8).T
        h = jax.nn.softmax(h @ h.T) @ h
    with jg.annotate(ctx_group="head"):
        h = h - jax.nn.logsumexp(h @ WORDS, 1, keepdims=True) / 8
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
    "blockwise": lambda: passes.blockwise(block_size=4),
    "mixed_precision": passes.mixed_precision,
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
ROUNDING = {"bfloat16", "mixed_precision"}
RESULTS = {}


def fired(graph):
    """The passes whose work shows in the program that runs."""
    eqns = [inner for node in graph.nodes for inner in equations(node.eqn)]
    ops = {eqn.primitive.name for eqn in eqns}
    calls = {str(eqn.params["name"]).partition("_")[0] for eqn in eqns if "name" in eqn.params}
    layouts = {e.params["dimension_numbers"].lhs_spec for e in eqns if "padding" in e.params}
    matmuls = [eqn for eqn in eqns if eqn.primitive.name == "dot_general"]
    shows = {
        "mixed_precision": any(eqn.outvars[0].aval.dtype == "bfloat16" for eqn in matmuls),
        "rewrite": "tanh" not in ops,
        "rematerialize": "recompute" in calls,
        "place": "stage" in calls,
        "attention": "attention" in calls,
        "blockwise": "blockwise" in calls,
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


# A pass that is listed late must mostly run ahead, which is the harder order.
PAIRS = [
    pair
    for early, late in itertools.combinations(PASSES, 2)
    for pair in ((late, early), pytest.param(early, late, marks=pytest.mark.thorough))
]


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_both_fire_or_a_note_says_why_not(first, second):
    both = {first, second}
    fast = jg.transform(model, PASSES[first](), PASSES[second]())
    graph = fast.graph(KERNEL, X)
    if (first, second) in TAKEN:
        assert both - fired(graph) == {second}
        assert f"List {second!r} before {first!r}" in graph.report()
    elif both == ROUNDING:  # The first leaves no float32 matmul for the second.
        assert both & fired(graph) == {first}
        assert ("Run this pass first" if first == "bfloat16" else "not float32") in graph.report()
    else:
        assert both <= fired(graph), graph.report()
    # Most pairs give one program in either order.
    if (program := str(graph.jaxpr)) not in RESULTS:
        RESULTS[program] = value_and_gradient(fast, "place" in both)
    jg.verify(expected, lambda: RESULTS[program], rtol=3e-2 if both & ROUNDING else None)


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


def deep(h):
    with jg.annotate(ctx_group="body"):
        for _ in range(9):
            h = jnp.tanh(h @ W)
        return (h * h).sum()


H = normal(64, 4)


def own_backend():
    return partition.split(partition.Backend("mine", partition.by_op("dot_general")))


def test_a_rule_that_only_deletes_reaches_an_engine_that_was_traced_again():
    engine = jg.optimize_for(lambda h: jnp.tanh(h @ W) @ W, "openvino")
    drop = jg.rewrite(jg.Rule("drop", jnp.tanh, lambda x: x))
    jg.verify(lambda h: h @ W @ W, jg.transform(lambda h: engine(h), drop), H)


def test_recomputation_reaches_an_engine_that_was_traced_again():
    engine = jg.optimize_for(deep, "openvino")
    fast = jg.transform(lambda h: engine(h), passes.rematerialize())
    assert "Recomputation takes" in fast.graph(H).report() and "openvino" in fired(fast.graph(H))
    jg.verify(jax.jit(jax.grad(deep)), jax.jit(jax.grad(fast)), H)


@pytest.mark.parametrize("host", ["rematerialize", "place"])
def test_your_regions_stay_yours_inside_another(host):
    graph = jg.transform(deep, own_backend(), PASSES[host](), PASSES["bfloat16"]()).graph(H)
    assert host in fired(graph) and "bfloat16" not in fired(graph)
    assert "List 'bfloat16' before 'mine'" in graph.report()
    late = jg.transform(deep, PASSES[host](), own_backend()).graph(H)
    assert f"List 'mine' before {host!r}" in late.report()


def test_calling_a_region_keeps_what_a_later_pass_did_inside_it():
    def wrapped(graph):
        return graph.replace({r: r for r in graph.regions if r.backend != "bfloat16"})

    def marked(graph):  # An edit of yours, so the rule can only enter the regions.
        return graph.with_attrs({graph.nodes[0]: {"__seen__": True}})

    graph = jg.transform(deep, PASSES["place"](), marked, rule(), wrapped).graph(H)
    assert fired(graph) == {"place", "rewrite"}
    rounded = jg.transform(deep, passes.rematerialize(), PASSES["bfloat16"]())
    graphs = rounded.graph(H), jg.transform(rounded, wrapped).graph(H)
    before, after = (
        sum(
            eqn.primitive.name == CALL and eqn.params["callee"].maker == "bfloat16"
            for node in graph.nodes
            for eqn in equations(node.eqn)
        )
        for graph in graphs
    )
    assert before == after > 2


def test_no_pass_overtakes_one_that_may_change_the_meaning():
    @Reach("sines", "sines", enters=["rematerialize"])
    def to_sines(graph):
        return graph.replace({graph.region([n]): jnp.sin for n in graph.walk() if n.op == "tanh"})

    cosines = jg.rewrite(jg.Rule("cos", jnp.sin, jnp.cos))
    graph = jg.transform(deep, passes.rematerialize(), to_sines, cosines).graph(H)
    assert "fired 9 times" in graph.report()


def test_what_goes_round_a_jit_is_not_compiled_with_it():
    fast = jg.transform(lambda x, y: (jax.jit(jnp.tanh)(x), y), rule())
    x, y = (jax.device_put(H, device) for device in jax.devices()[:2])
    assert fired(fast.graph(x, y)) == {"rewrite"}
    assert [z.devices() for z in fast(x, y)] == [x.devices(), y.devices()]
