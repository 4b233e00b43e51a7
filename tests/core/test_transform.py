import dataclasses
import inspect
import math
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph as jg
from jaxgraph import partition
from tests import conformance

X = jnp.array([0.5, -1.0, 2.0, 3.0])
OUTLINE = partition.split(partition.Backend("all", lambda node: True))


def counted(fn):
    plans = []
    return jg.transform(fn, lambda graph: plans.append(graph) or graph, OUTLINE), plans


@pytest.mark.parametrize("name", conformance.NAMES)
def test_awkward_programs_survive_tracing(name):
    fn, args, _ = conformance.BUILDERS[name]()
    jg.verify(fn, jg.transform(fn), *args)
    jg.verify(fn, jg.trace(fn, *args), *args)


def test_one_plan_for_each_signature():
    fast, plans = counted(lambda x, scale: (jnp.sin(x) * scale).sum())
    fast(X, 0.5)
    fast(np.asarray(X), 0.25)
    jax.jit(fast)(X, 2.0)
    jax.grad(fast)(X, 2.0)
    jax.vmap(fast, (0, None))(jnp.stack([X, X]), 2.0)
    assert fast.graph(X, 1.0) is fast.graph(X, 2.0)
    assert len(plans) == 1
    fast(X[:2], 0.5)
    fast(X, jnp.float32(0.5))
    assert len(plans) == 3


def test_eager_calls_do_not_compile_again(caplog):
    fast, _ = counted(lambda x: jnp.sin(x) * 2)
    with jax.log_compiles():
        fast(X)
        assert "Compiling" in caplog.text
        caplog.clear()
        fast(X)
    assert "Compiling" not in caplog.text


def test_threads_plan_once():
    fast, plans = counted(jnp.sin)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fast, [X] * 8))
    assert len(plans) == 1


def test_settings_of_jax_are_part_of_the_signature():
    def fn(x):
        return x.sum() + jnp.ones(2, float)

    fast = jg.transform(fn)
    jg.verify(fn, fast, X)
    with jax.enable_x64():
        jg.verify(fn, fast, X)


def test_equal_values_of_different_kinds_get_their_own_plans():
    def fn(x, value):
        return x.astype(int) * value, jnp.asarray(math.copysign(1, value))

    fast = jg.transform(fn)
    for value in (1, True, 1.0, 0.0, -0.0, 2):
        jg.verify(fn, fast, X, value)


@dataclasses.dataclass
class Settings:
    scale: float


class PlainSettings:
    def __init__(self, scale):
        self.scale = scale

    def apply(self, x):
        return x * self.scale


def test_a_bound_method_follows_its_object():
    fast, owner = jg.transform(lambda f, x: f(x)), PlainSettings(2.0)
    for owner.scale in (2.0, 3.0):
        np.testing.assert_array_equal(fast(owner.apply, X), X * owner.scale)


@pytest.mark.parametrize("kind", [Settings, PlainSettings, types.SimpleNamespace])
def test_an_edited_settings_object_gets_a_new_plan(kind):
    fast, plans = counted(lambda x, settings: x * settings.scale)
    settings = kind(scale=2.0)
    fast(X, settings), fast(X, settings)
    settings.scale = 3.0
    np.testing.assert_array_equal(fast(X, settings), X * 3)
    assert len(plans) == 2


def test_too_many_plans_warn():
    fast = jg.transform(lambda n: n)
    with pytest.warns(UserWarning, match="pass a changing number as an array"):
        assert [fast(n) for n in range(70)] == list(range(70))


def test_a_closed_over_tracer_is_never_cached():
    box = {}
    fast = jg.transform(lambda x: (x * box["w"]).sum(), OUTLINE)

    def loss(w):
        box["w"] = w
        return fast(X) ** 2

    for w in (1.0, 2.0):
        np.testing.assert_allclose(jax.jit(jax.grad(loss))(w), 2 * w * X.sum() ** 2)


def test_refs_as_arguments_and_closed_over():
    counter = jax.new_ref(0.0)

    def fn(x, ref):
        ref[...] += x * x
        counter[...] += 1
        return ref[...] * ref[...]

    for dedup in (True, False):
        fast = jg.optimize_for(fn, partition.Backend("all", lambda node: True), dedup)
        assert fast.graph(X, jax.new_ref(X)).regions
        jg.verify(fn, fast, X, jax.new_ref(X))
    assert counter[...] == 4


def test_inside_shard_map():
    def fn(x):
        return jax.nn.relu(x) * jax.lax.psum(x.sum(), "i") + jax.lax.axis_index("i")

    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    lowered = partition.Backend("all", lambda node: True, lower=lambda region: region)
    uses = (lambda f: f, jax.jit, lambda f: jax.jit(jax.grad(lambda x: f(x).sum())))
    expected = [use(sharded(fn))(X) for use in (jax.jit, *uses[1:])]
    graphs = []
    for fast in (counted(fn)[0], jg.optimize_for(fn, lowered)):
        jax.eval_shape(sharded(lambda x, fast=fast: graphs.append(fast.graph(x)) or x), X)
        assert graphs.pop().regions
        jg.verify(lambda: expected, lambda fast=fast: [use(sharded(fast))(X) for use in uses])


def test_explicit_sharding_is_kept():
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Explicit,))
    fast, plans = counted(lambda x: jnp.sin(x) * 2)
    fast(X)
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("i")))
    assert jax.typeof(fast(x)) == jax.typeof(jax.jit(fast)(x)) == jax.typeof(x)
    assert len(plans) > 1


def test_symbolic_shapes():
    fast, _ = counted(lambda x: jnp.sin(x).sum())
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32)
    np.testing.assert_allclose(jax.export.export(jax.jit(fast))(spec).call(X), jnp.sin(X).sum())
    assert "float32[n]" in fast.graph(spec).report()


def test_signature_and_name_are_kept():
    def model(x, *, train=False):
        return -x if train else x

    fast = jg.transform(model)
    assert (fast.__name__, inspect.signature(fast)) == ("model", inspect.signature(model))
    np.testing.assert_array_equal(jax.jit(fast, static_argnames="train")(X, train=True), -X)


def test_a_pass_may_rebuild_the_graph_from_a_jaxpr():
    def fn(x):
        return {"y": x * 2}

    jg.verify(fn, jg.transform(fn, lambda graph: jg.Graph.from_jaxpr(graph.jaxpr)), X)


def test_bad_passes():
    with pytest.raises(jg.GraphError, match="returned a NoneType"):
        jg.transform(jnp.sin, lambda graph: None)(X)
    with pytest.raises(jg.GraphError, match="changed the graph's outputs"):
        jg.transform(jnp.sin, lambda graph: jg.trace(jnp.sum, X))(X)
    with pytest.raises(jg.GraphError, match="optimize_for"):
        jg.transform(jnp.sin, "openvino")
    with pytest.raises(jg.GraphError, match="not the result of calling it"):
        jg.transform(jnp.sin(X))
