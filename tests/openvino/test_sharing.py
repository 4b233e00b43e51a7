"""One compiled model for many shapes, and the bounds on how many are alive."""

import gc
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph as jg
from jaxgraph.partition.backends._openvino import engine, pool, weights
from jaxgraph.partition.backends._openvino.library import op
from jaxgraph.partition.backends._openvino.outline import SizePattern
from jaxgraph.partition.backends._openvino.rules import RULES, EngineRule

from .checks import normal, spy

POSITIONS = normal(64, 512)


def encoder(seed):
    """Its weights are large enough to be worth sharing, and no other test has them."""
    w = normal(512, 512, seed=seed) / 20

    def encode(x):
        batch, length, _ = x.shape
        heads = jnp.tanh((x + POSITIONS[:length]) @ w).reshape(batch, length, 4, -1)
        scores = jnp.where(jnp.tri(length), jnp.einsum("bqhd,bkhd->bhqk", heads, heads), -1e9)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores / 8), heads).mean(1)

    return encode


def models_of(calls):
    return {call.args[0]._family.compiled for call in calls.call_args_list} - {None}


def test_lengths_and_batch_sizes_share_one_copy_of_the_weights():
    fn = encoder(1)
    fast = jax.jit(jg.optimize_for(fn, "openvino"))
    shapes = [(2, 8), (3, 9), (2, 33), (5, 5), (2, 8)]
    with spy("_run") as runs, spy("_compile") as compiles:
        for shape in shapes:
            jg.verify(jax.jit(fn), fast, normal(*shape, 512))
    assert runs.call_count == len(shapes) and len(models_of(runs)) == 1
    assert compiles.call_count == 2


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
@pytest.mark.parametrize("width", [8, 512])
def test_threads_do_not_grow_with_shapes(width):
    w = normal(width, width, seed=2)
    fast, counts = jax.jit(jg.optimize_for(lambda x: abs(x @ w), "openvino", check=False)), []
    for rows in range(2, 14):
        fast(np.ones((rows, width), np.float32)).block_until_ready()
        counts.append(len(os.listdir("/proc/self/task")))
    assert counts[-1] - counts[1] < 5


def test_sizes_whose_buffers_are_copied_take_turns_with_those_read_in_place():
    w = normal(512, 512, seed=9) / 20

    def fn(x):
        y = jnp.tanh(x @ w)
        return y, y.sum(1), y * 1, x + 0

    fast = jax.jit(jg.optimize_for(fn, "openvino", check=False))
    with spy("_run") as runs:
        for seed, rows in enumerate((4, 4, 64, 64, 4, 4, 64, 8, 8)):
            jg.verify(fn, fast, normal(rows, 512, seed=seed))
    assert len(models_of(runs)) == 1


def test_equal_operations_with_other_weights_share_nothing():
    for seed in (3, 4):
        fn = encoder(seed)
        jg.verify(fn, jg.optimize_for(fn, "openvino", check=False), normal(2, 3, 512))


def test_models_that_cannot_be_shared_are_bounded_and_come_back(caplog):
    w = normal(512, 512, seed=5) / 20

    def fn(x):
        return x @ w * jnp.prod(jnp.stack([x[0, :1]] * len(x)))

    fast = jax.jit(jg.optimize_for(fn, "openvino", max_copies=2, check=False))
    with spy("_run") as runs:
        for rows in (2, 3, 4, 2):
            assert "dropped" not in caplog.text
            jg.verify(fn, fast, normal(rows, 512))
    assert len(models_of(runs)) == 2 and "raise the option max_copies" in caplog.text


def test_the_regions_of_one_plan_never_push_each_other_out(monkeypatch, caplog):
    monkeypatch.setattr(pool, "MAX_ENGINES", 1)

    def fn(x):
        return jnp.sin(jax.lax.sort(jnp.cos(jax.lax.sort(-x))))

    fast = jg.optimize_for(fn, "openvino", check=False)
    with spy("_run") as runs:
        jg.verify(fn, fast, normal(3))
        assert len(models_of(runs)) == 3 and not caplog.text
        fast.graph(normal(4))
        assert not models_of(runs)


def test_a_shared_model_that_is_wrong_is_not_used(monkeypatch):
    def wrong(model, pattern):
        result = generalised(model, pattern)
        port = result.get_results()[0].input(0)
        port.replace_source_output(op.negative(port.get_source_output()).output(0))
        return result

    generalised, fn = engine.generalised, encoder(6)
    monkeypatch.setattr(engine, "generalised", wrong)
    fast = jg.optimize_for(fn, "openvino")
    with spy("_run") as runs:
        for length in (3, 5, 3):
            jg.verify(fn, fast, normal(2, length, 512))
    assert runs.call_count == 3


def test_each_size_of_a_shared_model_is_checked(monkeypatch):
    def tanh(site, x):
        return op.tanh(op.add(x, np.float32(site.shape[0] == 5)))

    monkeypatch.setitem(RULES, "tanh", EngineRule(tanh, elementwise=True))
    w = normal(512, 512, seed=7) / 20
    fast = jg.optimize_for(lambda x: jnp.tanh(x @ w), "openvino")
    assert [len(fast.graph(normal(n, 512)).regions) for n in (3, 4, 5)] == [1, 1, 0]


def test_a_model_is_freed_with_its_function():
    before = set(pool._by_key)
    fast = jg.optimize_for(encoder(8), "openvino", check=False)
    fast.graph(normal(2, 3, 512))
    (key,) = set(pool._by_key) - before
    del fast
    jax.clear_caches()
    gc.collect()
    assert pool.find(key) is None


def test_a_pattern_keeps_what_its_members_have_in_common():
    both = SizePattern((2, 8, 8, 4), ("a", "b")).merged(SizePattern((2, 9, 9, 5), ("a", "c")))
    assert both == SizePattern((2, -1, -1, -2), ("a", ""))
    assert both.covers(SizePattern((2, 3, 3, 3), ("a", "d")))
    assert not both.covers(SizePattern((2, 3, 4, 3), ("a", "b")))


def test_frozen_arrays_are_held_once_and_never_change():
    mutable, fixed = np.array(normal(64, 64)), normal(64, 64, seed=1)
    first, second = (weights.snapshot(mutable, np.float32) for _ in range(2))
    assert np.shares_memory(first, second)
    mutable[0] += 1
    np.testing.assert_array_equal(first, normal(64, 64))
    assert weights.digest(weights.snapshot(mutable, np.float32)) != weights.digest(first)
    assert weights.snapshot(fixed, np.float32).ctypes.data == fixed.unsafe_buffer_pointer()
