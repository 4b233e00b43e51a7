"""Transformations, bodies, other passes, and what the backend must leave alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec

import jaxgraph as jg
from jaxgraph import partition, passes
from jaxgraph.passes._auto.candidates import candidates
from tests.backends.checks import agree, named, normal, notes, with_gradient

from .checks import BLOCK, B, D, S, T, attend, blocked, check, largest, qkv

ONE_HEAD = [x[0, 0] for x in qkv()]


def causal(q, k, v):
    return attend(q, k, v, lambda s: jnp.where(jnp.tri(*s.shape[-2:], dtype=bool), s, -jnp.inf))


def abstract(fn, *shape):
    return jax.make_jaxpr(fn)(*[jax.ShapeDtypeStruct(shape, jnp.float32)] * 3)


def test_forward_mode_second_order_and_vmap():
    def all_modes(fn):
        slope = jax.grad(lambda *xs: (fn(*xs) ** 2).sum(), (0, 1))

        def run(q, k, v):
            batched = jax.vmap(fn, (None, 1, None))(q, jnp.stack([k, -k], 1), v)
            twice = jax.grad(lambda k: (slope(q, k, v)[0] ** 2).sum())(k)
            return (
                jax.jvp(fn, (q, k, v), (q, v, k)),
                jax.jvp(slope, (q, k, v), (q, v, k)),
                twice,
                batched,
            )

        return run

    fast = blocked(causal)
    assert len(fast.graph(*ONE_HEAD).regions) == 1
    agree(causal, fast, *ONE_HEAD, use=all_modes)


def test_the_gradient_holds_neither_weights_nor_mask():
    args = [normal(3, 64, 2)] * 3
    assert largest(with_gradient(blocked(causal)), *args, having=(64,)) <= 3 * 64 * BLOCK


@pytest.mark.optimized
def test_inside_scan_and_checkpoint():
    def model(q, k, v):
        layer = jax.checkpoint(lambda q, _: (causal(q, k, v), None))
        return lax.scan(layer, q, length=2)[0]

    check(model, *ONE_HEAD)


def test_a_loop_that_nothing_needs_is_left_alone():
    def model(q, k, v):
        def layer(q, _):
            jnp.sort(weights := jax.nn.softmax(q @ k.T))
            return weights @ v, None

        lax.scan(layer, q, length=2)
        return q

    graph = blocked(model).graph(*ONE_HEAD)
    assert not graph.regions and "found no softmax attention" in notes(graph)


def test_float64():
    with jax.enable_x64():
        args = [x.astype(np.float64) for x in ONE_HEAD]
        assert largest(blocked(causal), *args) == 0
        agree(causal, blocked(causal), *args)


def test_inside_shard_map():
    def sharded(fn):
        mesh, spec = jax.make_mesh((B,), ("x",), (jax.sharding.AxisType.Auto,)), PartitionSpec("x")
        return with_gradient(jax.shard_map(fn, mesh=mesh, in_specs=spec, out_specs=spec))

    args = [x[:, 0] for x in qkv()]
    assert largest(sharded(blocked(causal)), *args) == 0
    agree(causal, blocked(causal), *args, use=sharded)


def test_a_mask_that_is_also_returned_with_a_slot_for_each_edge():
    def model(q, k, v):
        mask = q[:, :1] < k[:, 0]
        return attend(q, k, v, lambda s: jnp.where(mask, s, -1e9)), mask

    fast = blocked(model, dedup_subgraph=False)
    (region,) = fast.graph(*ONE_HEAD).regions
    assert (T, S) not in [value.aval.shape for value in region.inputs]
    jg.verify(model, fast, *ONE_HEAD)


def test_a_sum_over_the_queries_of_square_scores():
    def model(q, k, v):
        return jax.nn.softmax(scores := q @ k.mT) @ v, scores.sum(0)

    check(model, *(x[0, 0] for x in qkv(keys=T)), having=(T, T))


def twice(q, k, v):
    return causal(jnp.tanh(causal(q, k, v)), k, v)


@pytest.mark.parametrize(
    ("other", "rtol"), [(passes.rematerialize(), None), ("bfloat16", 3e-2)], ids=["remat", "bf16"]
)
def test_beside_another_pass_in_either_order(other, rtol):
    first, last = (
        jg.optimize_for(twice, steps, block_size=BLOCK)
        for steps in (["attention", other], [other, "attention"])
    )
    assert "Backend 'attention' runs ahead of" in notes(last.graph(*ONE_HEAD))
    programs = [str(jax.make_jaxpr(fn)(*ONE_HEAD)) for fn in (first, last, blocked(twice))]
    assert programs[0] == programs[1] != programs[2]
    assert largest(with_gradient(last), *ONE_HEAD) == 0
    agree(twice, last, *ONE_HEAD, use=with_gradient, rtol=rtol)


@pytest.mark.parametrize(
    ("select", "reason"),
    [
        (lambda node: True, "out of reach. List 'attention' before 'mine'"),
        (partition.by_op("dot_general"), "list 'attention' before them"),
    ],
)
def test_after_a_backend_of_the_user(select, reason):
    late = jg.optimize_for(causal, [partition.Backend("mine", select), "attention"])
    assert reason in notes(late.graph(*ONE_HEAD))


def test_only_long_sequences_get_loops():
    fast = jg.optimize_for(causal, "attention")
    assert "too few for blocks" in notes(fast.graph(*qkv()))
    assert not named("jaxgraph_call", fast, *qkv())
    long = [np.zeros((2, 4096, D), np.float32)] * 3
    assert largest(fast, *long, having=(4096,)) <= 2 * 4096**2 / 16


@pytest.mark.parametrize(("tokens", "is_tried"), [(16, False), (4096, True)])
def test_auto_tries_it_on_long_sequences(tokens, is_tried):
    graph = jg.Graph.from_jaxpr(abstract(causal, tokens, D))
    rivals = candidates(graph, allow_bf16=False, for_grad=True, remarks=[])
    assert [rival.name for rival in rivals] == ["attention"] * is_tried


@jax.custom_jvp
def sharpened(s):
    return jax.nn.softmax(s)


sharpened.defjvp(lambda xs, ts: (sharpened(*xs), 2 * ts[0]))


def dropout(s):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.9, s.shape), jax.nn.softmax(s), 0)


def returns_weights(q, k, v):
    return (weights := jax.nn.softmax(q @ k.mT)) @ v, weights


def penalises_scores(q, k, v):
    return jax.nn.softmax(scores := q @ k.mT) @ v + scores.sum()


def with_softmax(softmax):
    return lambda q, k, v: attend(q, k, v, softmax=softmax)


def in_shard_map(*args):
    mesh, spec = jax.make_mesh((B,), ("x",), (jax.sharding.AxisType.Auto,)), PartitionSpec()
    return jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec)(*args)


def in_custom_derivative(*args):
    wrapped = jax.custom_jvp(lambda *xs: attend(*xs))
    wrapped.defjvp(lambda xs, ts: jax.jvp(attend, xs, ts))
    return wrapped(*args)


SQUARE = [x[0, 0] for x in qkv(keys=T)]  # so that axes can be confused
UNUSUAL = {
    "in shard_map": in_shard_map,
    "dropout": with_softmax(dropout),
    "scores used": penalises_scores,
    "over queries": with_softmax(lambda s: jax.nn.softmax(s, 0)),
    "over all": with_softmax(lambda s: jax.nn.softmax(s, (0, 1))),
    "rolled": with_softmax(lambda s: jax.nn.softmax(s)[::-1]),
    "own derivative": with_softmax(sharpened),
    "stopped": with_softmax(lambda s: (e := jnp.exp(s)) / lax.stop_gradient(e.sum(1))[:, None]),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_attention_runs_in_blocks_as_it_is_written(name):
    fast = blocked(UNUSUAL[name])
    assert "at a time" in notes(fast.graph(*SQUARE))
    agree(UNUSUAL[name], fast, *SQUARE, use=with_gradient)


NEAR_MISSES = {
    "in a custom derivative": (in_custom_derivative, "Apply it to the function inside it"),
    "weights returned": (returns_weights, "also needed as an output"),
    "sorted": (with_softmax(lambda s: jax.nn.softmax(s).sort(0).sort(1)), "sort at test_backend"),
    "no softmax": (with_softmax(lambda s: s / (1 + jnp.exp(-s))), "found no softmax attention"),
    "a loss head": (jax.grad(lambda q, k, _: jax.nn.logsumexp(q @ k.T, 1).sum()), "found no"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss(name):
    model, reason = NEAR_MISSES[name]
    graph = jg.trace(model, *SQUARE)
    result = partition.split("attention", block_size=BLOCK)(graph)
    assert result.nodes == graph.nodes
    assert reason in notes(result)


@pytest.mark.parametrize("size", [0, 2.5, True])
def test_a_bad_block_size(size):
    with pytest.raises(jg.GraphError, match="cannot use block_size"):
        blocked(attend, size)(*ONE_HEAD)
