"""Comparing the engine with JAX, and making sure that it was the engine that ran."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

import jaxgraph as jg
from jaxgraph.partition.backends._openvino.engine import Engine


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32))


@contextlib.contextmanager
def spy(method):
    original = getattr(Engine, method)
    with mock.patch.object(Engine, method, autospec=True, side_effect=original) as calls:
        yield calls


@contextlib.contextmanager
def cache_in(folder):
    """With JAX's persistent cache on, which is otherwise off in the tests."""
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_enable_compilation_cache", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", False)
        jax.config.update("jax_compilation_cache_dir", None)
        compilation_cache.reset_cache()


def on_engine(fn, *args, fallback=False, rtol=1e-5, atol=1e-7, precision="f32", check=False):
    """`fn` is one region and agrees with JAX. `fallback=None` lets XLA recompute or not."""
    fast = jg.optimize_for(fn, "openvino", precision=precision, check=check)
    graph = fast.graph(*args)
    assert len(graph.nodes) == len(graph.regions) == 1, graph.report()
    with spy("_run_on_xla") as recomputed:
        jg.verify(jax.jit(fn), fast, *args, rtol=rtol, atol=atol)
    assert fallback is None or recomputed.called == fallback
    return fast


def left_to_xla(fn, *args, op, reason):
    fast = jg.optimize_for(fn, "openvino")
    notes = [note for note in fast.graph(*args).notes if note.node and note.node.op == op]
    assert notes and reason in notes[0].message, fast.graph(*args).report()
    jg.verify(jax.jit(fn), fast, *args)
