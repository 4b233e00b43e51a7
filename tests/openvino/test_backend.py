import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph.partition.backends._openvino import engine
from tests import conformance

from .checks import normal, on_engine, spy

PARAMS = {"w": normal(8, 8), "b": normal(8)}
X = normal(4, 8)


def model(params, x):
    return jax.nn.relu(x @ params["w"] + params["b"]) @ params["w"]


frozen = functools.partial(model, PARAMS)


def offloaded(fn, *args, **options):
    fast = jg.optimize_for(fn, "openvino", **options)
    assert fast.graph(*args).regions
    return fast


def notes(fast, *args):
    return "\n".join(map(str, fast.graph(*args).notes))


@pytest.mark.parametrize("name", conformance.NAMES)
def test_awkward_programs(name):
    conformance.check_backend(name, "openvino")


def test_closed_over_weights_are_frozen_out_of_the_program():
    fast = on_engine(frozen, X)
    with spy("_run") as runs:
        jax.jit(fast)(X).block_until_ready()
    assert [x.shape for x in runs.call_args.args[1]] == [X.shape]
    assert "dot" not in jax.jit(fast).lower(X).as_text()
    assert notes(fast, X) == ""


def test_weights_as_arguments_work_and_get_a_note():
    fast = on_engine(model, PARAMS, X)
    assert "functools.partial" in notes(fast, PARAMS, X)
    jg.verify(model, fast, jax.tree.map(jnp.negative, PARAMS), X)


def test_weights_are_frozen_inside_a_loop():
    def fn(x):
        return lax.scan(lambda h, _: (jnp.tanh(frozen(h) / 8), None), x, length=3)[0]

    fast = jg.optimize_for(fn, "openvino")
    with spy("_run") as runs:
        jg.verify(fn, fast, X)
    assert [len(call.args[1]) for call in runs.call_args_list] == [1, 1, 1]


def test_a_loop_counter_stays_in_xla():
    def fn(x):
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, frozen(c[1])), (0, x))

    fast = jg.optimize_for(fn, "openvino")
    assert len(fast.graph(X).regions) == 1
    assert "only counts" in notes(fast, X)
    jg.verify(fn, fast, X)


def test_a_region_that_is_a_whole_loop_body_runs_every_time():
    def fn(x):
        return lax.scan(lambda c, _: ((c[0] + 1, c[1] * 2), None), (x, x), length=3)[0]

    fast = jg.optimize_for(fn, "openvino")
    with spy("_run") as runs:
        jg.verify(fn, fast, X)
    assert runs.call_count == 3


def test_work_on_weights_is_frozen_in_the_region_that_uses_it():
    def fn(x):
        return lax.sort(frozen(x)) @ (PARAMS["w"].T * 2)

    fast = jg.optimize_for(fn, "openvino")
    assert [len(region.outputs) for region in fast.graph(X).regions] == [1, 1]
    assert "2 regions" in notes(fast, X)
    jg.verify(fn, fast, X)
    assert len(jg.optimize_for(fn, "openvino", min_size=4).graph(X).regions) == 1


def test_engine_reads_xla_buffers_in_place_and_leaves_them_unchanged():
    x = normal(64, 64)
    before = np.array(x)
    with spy("_run") as runs:
        jax.jit(jg.optimize_for(lambda x: jax.nn.relu(x.ravel() * 2 + 1), "openvino"))(x).max()
        jax.effects_barrier()
    assert runs.call_args.args[1][0].ctypes.data == x.unsafe_buffer_pointer()
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("dedup", [True, False])
def test_repeated_constant_and_untouched_outputs(dedup):
    def fn(x):
        y = x + x
        return (
            y,
            y,
            lax.stop_gradient(y),
            jnp.copy(x),
            jnp.ones(3) * 2,
            jnp.broadcast_to(y[0], (3, 8)),
        )

    jg.verify(fn, offloaded(fn, X, dedup_subgraph=dedup), X)
    on_engine(lambda x: jnp.arange(3.0) + 1, X)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * 1,
        lambda x: (x + 0, x.T.T, x.reshape(-1).reshape(4, 8), x.reshape(-1), x * 2),
        lambda x: (jnp.sin(x), jnp.sin(x), jnp.sin(x).ravel(), jnp.sin(x) * 1),
        lambda x: (*jnp.split(x, 2), jnp.concatenate([x, -x]), -x),
        lambda x: (x**0, x[:1] + 1),
    ],
)
def test_results_that_the_engine_simplifies_away(fn):
    fast = on_engine(fn, X)
    for seed in (1, 2):
        jg.verify(fn, fast, normal(4, 8, seed=seed))


def test_threads_share_one_function():
    fast = jax.jit(offloaded(frozen, X))
    inputs = [X * i if i % 8 else X * jnp.nan for i in range(64)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: np.asarray(fast(x)), inputs))
    np.testing.assert_allclose(results, [frozen(x) for x in inputs], rtol=1e-4, atol=1e-3)


def test_independent_calls_in_one_jit():
    fast = offloaded(frozen, X)
    many = lambda f: jax.jit(lambda xs: [f(x) for x in xs])  # noqa: E731
    jg.verify(many(frozen), many(fast), [X * i for i in (1, 2, jnp.nan, jnp.inf, 5, 6)])


def test_vmap_compiles_one_engine_for_the_whole_batch():
    fast = jax.vmap(jg.optimize_for(frozen, "openvino"))
    with spy("_run") as runs:
        jg.verify(jax.vmap(frozen), fast, X)
    assert [call.args[1][0].shape for call in runs.call_args_list] == [X.shape]


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f])
@pytest.mark.parametrize("scale", [1.0, np.nan])
def test_each_shard_runs_the_engine(jit, scale):
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    with spy("_run") as runs:
        jg.verify(frozen, jit(sharded(jg.optimize_for(frozen, "openvino"))), X * scale)
    assert runs.call_count == 4


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_arguments(kind):
    mesh = jax.make_mesh((4,), ("i",), (getattr(jax.sharding.AxisType, kind),))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("i")))
    with jax.set_mesh(mesh):
        fast = jg.optimize_for(frozen, "openvino")
        jg.verify(frozen, jax.jit(fast), x)
        assert fast.graph(x).regions


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_input_or_weight_is_not_hidden(bad, precision, caplog):
    on_engine(frozen, X.at[0, 0].set(bad), fallback=True, precision=precision)
    assert "XLA recomputes" in caplog.text
    broken = {**PARAMS, "b": PARAMS["b"].at[0].set(bad)}
    on_engine(functools.partial(model, broken), X, fallback=True, precision=precision)


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize(
    "singular", [jnp.log, jnp.sqrt, lambda y: y / (y - y).sum(), lambda y: y**0.5]
)
def test_a_nan_made_inside_is_not_hidden(singular, precision):
    def fn(x):
        return jax.nn.relu(singular(x @ PARAMS["w"]) @ PARAMS["w"]).max(1)

    on_engine(fn, X, fallback=True, precision=precision)


def test_a_nan_that_is_selected_away_needs_no_recomputing():
    on_engine(lambda x: frozen(jnp.where(x > 0, jnp.log(x), 0)), X)


def test_float32_is_the_default_precision():
    assert jg.verify(frozen, offloaded(frozen, X), X) < 1e-6


def test_accelerators_keep_the_graph(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    fast = jg.optimize_for(frozen, "openvino")
    assert not fast.graph(X).regions
    assert "GPU" in notes(fast, X)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_plan_made_on_cpu_lowers_to_the_original_elsewhere(platform):
    fast = jax.jit(offloaded(frozen, X))
    assert "dot_general" in jax.export.export(fast, platforms=[platform])(X).mlir_module()


def test_a_region_that_does_not_compile_stays_in_xla(monkeypatch):
    def refuse():
        raise RuntimeError("no such\nkernel")

    monkeypatch.setattr(engine, "_core", refuse)
    fast = jg.optimize_for(frozen, "openvino")
    assert "no such kernel" in notes(fast, X)
    jg.verify(frozen, fast, X)


def test_bad_options():
    with pytest.raises(jg.GraphError, match="Did you mean 'precision'"):
        jg.optimize_for(frozen, "openvino", precison="f32")
    with pytest.raises(jg.GraphError, match="Choose from 'f32', 'bf16'"):
        jg.optimize_for(frozen, "openvino", precision="fp16")


def test_telemetry_is_off_before_the_import_and_a_missing_extra_names_the_cure():
    script = """
import os, sys

class Missing:
    def find_spec(self, name, *_):
        if name == "openvino":
            print("opt-out:", os.environ["OPENVINO_TELEMETRY_OPTOUT"])
            raise ModuleNotFoundError(name)

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "0"
sys.meta_path.insert(0, Missing())
import jaxgraph
print("imported")
jaxgraph.optimize_for(abs, "openvino")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["imported", "opt-out: 1"]
    assert 'pip install "openvino>=2026.5"' in done.stderr
