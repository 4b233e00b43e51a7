"""The auto backend, on a clock that the tests set."""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jaxgraph as jg
from jaxgraph import partition
from jaxgraph._analysis.samples import TAME, samples
from jaxgraph.partition import backends
from jaxgraph.passes import _channels_last
from jaxgraph.passes._auto import race, trial

from .checks import agree, conv, normal, notes, with_gradient

X, W = normal(1, 2, 4, 3), normal(2, 2, 3, 3) / 4
XLA = "XLA alone"


def net(x):
    return jnp.tanh(conv(x, W))


@pytest.fixture
def clock(monkeypatch):
    """Each contender really runs, and takes a second unless `clock.seconds` says otherwise."""

    class Clock:
        def __init__(self):
            self.seconds, self.races = {"channels_last": 0.5}, []

    def median_seconds(contenders, **_):
        jax.block_until_ready([run() for run in contenders.values()])
        return {name: clock.seconds.get(name, 1.0) for name in contenders}

    def recorded(contenders):
        clock.races.append(list(contenders))
        return race.race(contenders)

    clock = Clock()
    monkeypatch.setattr(race, "median_seconds", median_seconds)
    monkeypatch.setattr(trial, "race", recorded)
    return clock


@pytest.fixture
def no_openvino(monkeypatch):
    monkeypatch.setitem(sys.modules, f"{backends.__name__}._openvino", None)


def is_moved(fn, *args):
    """Whether the program that XLA gets has a channels-last convolution."""
    return "[b, 0, 1, f]" in jax.jit(fn).lower(*args).as_text()


def test_it_keeps_the_winner_says_why_and_decides_once(clock, no_openvino):
    fast = jg.optimize_for(net, "auto")
    agree(net, fast, X)  # The first call is under jit.
    jg.verify(net, fast, X)
    jax.jit(lambda x: fast(x) + 1)(X)
    assert clock.races == [[XLA, "channels_last"]] and is_moved(fast, X)
    report = fast.graph(X).report()
    assert "takes channels_last, 2.00x as fast as XLA alone" in report
    assert "openvino is not installed" in report


def test_the_gradient_and_each_batch_size_are_decided_apart(clock, caplog):
    caplog.set_level("INFO", "jaxgraph")
    clock.seconds["openvino"] = 0.2
    fast = jg.optimize_for(net, "auto")
    assert "takes openvino" in notes(fast.graph(X))
    agree(net, fast, X, use=with_gradient)
    assert is_moved(with_gradient(fast), X) and "For the gradient of" in caplog.text
    agree(net, fast, X, use=lambda f: lambda x: jax.jvp(f, (x,), (x,)))
    assert clock.races == [[XLA, "channels_last", "openvino"], [XLA, "channels_last"]]

    clock.seconds = {}
    batch = np.stack([X, -X])
    agree(net, fast, batch, use=jax.vmap)
    assert "callback" not in jax.jit(jax.vmap(fast)).lower(batch).as_text()
    assert len(clock.races) == 3


def test_a_forward_winner_that_loses_the_gradient_is_not_used_for_it(clock, no_openvino):
    fast = jg.optimize_for(net, "auto")
    assert is_moved(fast, X)
    clock.seconds["channels_last"] = 2.0
    assert not is_moved(with_gradient(fast), X)


def test_bf16_is_tried_only_when_admitted(clock, no_openvino):
    clock.seconds["channels_last + bfloat16"] = 0.1
    fast = jg.optimize_for(net, "auto", precision="bf16")
    assert agree(net, fast, X, rtol=2e-2) > 1e-4
    assert clock.races == [[XLA, "channels_last", "bfloat16", "channels_last + bfloat16"]]
    with pytest.raises(jg.GraphError, match="Choose from 'f32', 'bf16'"):
        jg.optimize_for(net, "auto", precision="fp16")


@pytest.mark.parametrize(
    ("rival", "wins"),
    [([0.9], True), ([0.99], False), ([1.5], False), ([0.6, 0.6, 1.4], False), ([0.3, 0.8], True)],
)
def test_only_a_win_beyond_noise_counts(monkeypatch, rival, wins):
    times = {XLA: itertools.cycle([1.0]), "rival": itertools.cycle(rival)}
    monkeypatch.setattr(race, "median_seconds", lambda runs, **_: {n: next(times[n]) for n in runs})
    assert race.race(dict.fromkeys(times))[0] == ("rival" if wins else XLA)


@jax.custom_jvp
def wrong_slope(y):
    return y


wrong_slope.defjvp(lambda y, t: (y[0], 1.1 * t[0]))


def broken(_):
    raise RuntimeError("no kernel")


@pytest.mark.parametrize(
    ("spoil", "use", "remark"),
    [
        (lambda y: y * 1.001, lambda f: f, "channels_last failed the check"),
        (wrong_slope, with_gradient, "channels_last failed the check"),
        (broken, lambda f: f, "channels_last failed (RuntimeError: no kernel"),
    ],
)
def test_a_faulty_backend_cannot_win(clock, no_openvino, monkeypatch, caplog, spoil, use, remark):
    caplog.set_level("INFO", "jaxgraph")
    faulty = partition.Backend(
        "channels_last",
        partition.by_op("conv_general_dilated"),
        lower=lambda region: lambda *xs: spoil(*region(*xs)),
        differentiable=True,
    )
    monkeypatch.setattr(_channels_last, "BACKEND", faulty)
    agree(net, jg.optimize_for(net, "auto"), X, use=use)
    assert remark in caplog.text


def test_effects_never_run_while_measuring(clock, no_openvino):
    log, total = [], jax.new_ref(jnp.zeros(()))

    def pure(y):
        log.append("pure")
        return y

    def fn(x, count):
        def body(h, _):
            h = net(h)
            io_callback(lambda: log.append("io"), None, ordered=True)
            count[...] += 1
            return h, None

        h = lax.scan(body, x, length=2)[0]
        total[...] += 1
        jax.debug.callback(lambda _: log.append("debug"), h)
        return jax.pure_callback(pure, h, h)

    count = jax.new_ref(jnp.zeros((), int))
    fast = jg.optimize_for(fn, "auto")
    graph = fast.graph(X, count)
    jax.effects_barrier()
    assert "takes channels_last" in notes(graph) and "it has an effect" in notes(graph)
    assert (log, total[...], count[...]) == ([], 0, 0)
    np.testing.assert_allclose(
        jax.jit(fast)(X, count), jax.jit(lambda x: net(net(x)))(X), atol=1e-6
    )
    jax.effects_barrier()
    assert (sorted(log), total[...], count[...]) == (["debug", "io", "io", "pure"], 1, 2)


def test_an_effect_in_a_backward_rule_never_runs_while_measuring(clock, no_openvino):
    log = []
    logged = jax.custom_vjp(lambda x: x)
    logged.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.callback(log.append, g) or g,))
    jax.jit(with_gradient(jg.optimize_for(lambda x: net(logged(x)), "auto")))(X)
    jax.effects_barrier()
    assert len(log) == 1 and len(clock.races) == 1


def test_loops_and_branches_that_depend_on_data_are_timed_by_their_bodies(clock, no_openvino):
    def fn(x, steps):  # It would never end if `steps` were 0 or 1.
        h, _ = lax.while_loop(lambda s: s[1] != 7, lambda s: (net(s[0]), s[1] - 1), (x, steps))
        return lax.cond(steps > 5, net, jnp.sin, h)

    fast = jg.optimize_for(fn, "auto")
    agree(fn, fast, X, np.int32(9))
    assert notes(fast.graph(X, np.int32(9))).count("takes channels_last") == 2


def test_nan_results_check_nothing_so_xla_stays(clock, no_openvino):
    graph = jg.optimize_for(lambda x: net(jnp.log(x - 5)), "auto").graph(X)
    assert not graph.regions and not clock.races
    assert "unmeasured, as made-up inputs give NaN" in notes(graph)


def test_with_nothing_to_try_the_graph_is_untouched(clock, no_openvino):
    graph = jg.optimize_for(jnp.sin, "auto").graph(X)
    assert [node.op for node in graph.nodes] == ["sin"] and "keeps XLA alone" in notes(graph)


def test_made_up_inputs_suit_a_deep_model_with_ids_masks_variances_and_keys():
    def fn(table, ids, mask, ws, variances, key):
        def layer(h, parameters):
            return h @ parameters[0].T * lax.rsqrt(parameters[1]), None

        h = lax.scan(layer, jnp.take(table, ids, 0), (ws, variances))[0]
        scores = jnp.where(mask[:, None], jax.random.normal(key, h.shape), -jnp.inf)
        return jax.nn.softmax(scores) * h

    args = normal(5, 64), np.zeros(9, int), np.ones(9, bool), normal(40, 64, 64), normal(40, 64)
    graph = jg.trace(fn, *args, jax.random.key(0))
    run = jax.jit(graph)
    attempts = samples(graph, graph.inputs, TAME)
    result = next(y for y in (run(*a) for a in attempts) if np.isfinite(y).all())
    assert 1e-3 < result.std() < 1e6
