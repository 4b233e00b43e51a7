"""A function that is already jitted."""

import dataclasses
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph as jg
from jaxgraph import passes

X = np.array([0.5, -1.0, 2.0, 3.0], np.float32)
TO_COS = jg.rewrite(jg.Rule("cos", jnp.sin, jnp.cos))
MESH = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
SPLIT, WHOLE = jax.NamedSharding(MESH, jax.P("i")), jax.NamedSharding(MESH, jax.P())


def counted(fn):
    """`fn` with cos for sin, and the graphs that the passes were given."""
    plans = []
    return jg.transform(fn, lambda graph: plans.append(graph) or graph, TO_COS), plans


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def ops(graph):
    return [node.op for node in graph.walk()]


@pytest.mark.parametrize(
    "options", [{}, {"inline": True}, {"donate_argnums": 0}, {"out_shardings": SPLIT}], ids=str
)
def test_the_passes_see_no_jit_and_one_program_runs(options, caplog):
    def model(x):
        return jnp.sin(x * 7) + x

    fast, plans = counted(jax.jit(model, **options))
    with jax.log_compiles():
        for _ in range(2):
            close(fast(X), np.cos(X * 7) + X)
    assert [[node.op for node in graph.nodes] for graph in plans] == [["mul", "sin", "add"]]
    assert caplog.text.count("Compiling") == caplog.text.count("Compiling jit(model)") == 1


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float


def test_static_arguments_are_fixed_and_other_numbers_are_inputs():
    @partial(jax.jit, static_argnums=(1, 3), static_argnames=("mode", "settings"))
    def model(x, size, step, limit, *, rate, mode, settings, flag=False):
        y = jnp.sin(x[:size]) * step * rate * settings.scale + flag
        return -y if mode == "flip" and limit > 0.5 else y

    fast, plans = counted(model)
    fixed = {"mode": "flip", "settings": Settings(2.0)}
    for step, rate, flag in ((1, 0.5, True), (2, 0.25, False), (3, 2.0, True)):
        found = fast(X, 2, step, 1.0, rate=rate, flag=flag, mode="flip", settings=Settings(2.0))
        close(found, -(np.cos(X[:2]) * step * rate * 2 + flag))
    assert len(plans) == 1
    for size, limit, change in (
        (3, 1.0, {}),
        (2, 0.0, {}),
        (2, 1.0, {"mode": "keep"}),
        (2, 1.0, {"settings": Settings(3.0)}),
    ):
        call = (X, size, 1, limit), {"rate": 1.0, "flag": False, **fixed, **change}
        expected = model(X + np.float32(np.pi / 2), *call[0][1:], **call[1])
        close(fast(*call[0], **call[1]), expected)
    assert len(plans) == 5
    graph = fast.graph(*call[0], **call[1])
    close(graph(X, 2, 5, 1.0, **call[1]), expected * 5)


def test_bad_arguments_get_the_errors_of_jit():
    fast = jg.transform(jax.jit(lambda x, sizes: x, static_argnums=1))
    with pytest.raises(ValueError, match="Non-hashable static"):
        fast(X, [1])
    with pytest.raises(TypeError, match="static_argnums"):
        fast("text", 1)


@pytest.mark.parametrize("inline", [False, True])
def test_donated_buffers_are_reused(inline):
    @partial(jax.jit, static_argnums=0, donate_argnames="state", inline=inline)
    def step(n, state, x):
        return {"w": jnp.sin(state["w"]) + n * x}

    fast, _ = counted(step)
    for call in (lambda s, x: fast(2, s, x), lambda s, x: fast(2, x=x, state=s)):
        w, x = jnp.array(X) + 0, jnp.array(X)
        address = w.unsafe_buffer_pointer()
        new = call({"w": w}, x)["w"]
        assert w.is_deleted() and not x.is_deleted() and new.unsafe_buffer_pointer() == address
        close(new, np.cos(X) + 2 * X)


def test_shardings_are_kept():
    model = jax.jit(
        lambda p, x: {"y": jnp.sin(x) * p["w"], "z": x + 1},
        in_shardings=({"w": None}, SPLIT),
        out_shardings={"y": WHOLE, "z": None},
    )
    fast, args = counted(model)[0], ({"w": X}, X)
    found = fast(*args)
    close(found["y"], np.cos(X) * X)
    assert (found["y"].sharding, found["z"].sharding) == (WHOLE, SPLIT)
    ours, theirs = (f.lower(*args).compile() for f in (fast, model))
    assert ours.input_shardings == theirs.input_shardings
    assert ours.output_shardings == theirs.output_shardings
    with pytest.raises(ValueError, match="does not match"):
        fast({"w": X}, jax.device_put(X, WHOLE))


def test_a_partition_spec_follows_the_current_mesh():
    fast, _ = counted(jax.jit(lambda x: jnp.sin(x), out_shardings=jax.P("i")))
    for devices in (jax.devices()[:2], jax.devices()[2:]):
        with jax.set_mesh(jax.sharding.Mesh(devices, ("i",))):
            assert fast(X).devices() == set(devices)


def test_lower_is_that_of_the_original():
    @partial(jax.jit, static_argnums=1, donate_argnums=0)
    def step(state, n, *, rate):
        return {"w": jnp.sin(state["w"]) * n * rate}

    fast, spec = counted(step)[0], {"w": jax.ShapeDtypeStruct((4,), "float32")}
    lowered, original = (f.lower(spec, 2, rate=1.0) for f in (fast, step))
    assert lowered.as_text() == original.as_text().replace(".sine", ".cosine")
    close(lowered.compile()({"w": X}, rate=3.0)["w"], np.cos(X) * 6)
    assert fast.eval_shape(spec, 2, rate=1.0)["w"].shape == (4,)


def test_a_partial_keeps_its_arrays_as_operands_and_constants():
    model = jax.jit(lambda w, n, x, k: jnp.sin(x) * w * n + k, static_argnums=1, donate_argnums=2)
    w = jax.device_put(X, SPLIT)
    fast, plans = counted(partial(model, w, 2))
    for k in (1, 2):
        found = fast(x := jax.device_put(X, SPLIT), k)
        close(found, np.cos(X) * X * 2 + k)
        assert x.is_deleted() and found.sharding == SPLIT
    (graph,) = plans
    assert [c is w for c in graph.region(graph.nodes).constants.values()] == [True]
    assert fast(X, 1).sharding == SPLIT


class Model:
    scale, calls = 3.0, 0

    @partial(jax.jit, static_argnums=0, donate_argnums=1)
    def apply(self, x, k):
        return jnp.sin(x) * self.scale + k

    fast, plans = counted(apply)


def test_jitted_methods():
    model = Model()
    for fast, plans in (counted(model.apply), (model.fast, model.plans)):
        for model.calls in (1, 2):
            close(fast(x := jnp.array(X), model.calls), np.cos(X) * 3 + model.calls)
            assert x.is_deleted()
        assert len(plans) == 1


def test_a_function_that_only_calls_a_jit_is_seen_through():
    fast, plans = counted(eqx.filter_jit(lambda x, name: (jnp.sin(x), name), donate="all"))
    y, name = fast(x := jnp.array(X), "name")
    close(y, np.cos(X))
    assert name == "name" and x.is_deleted() and "jit" not in ops(plans[0])


def test_it_composes_with_jax():
    fast, _ = counted(jax.jit(lambda x, n: jnp.sin(x).sum() * n, static_argnums=1))
    close(jax.jit(jax.vmap(jax.grad(lambda x: fast(x, 2))))(X), -2 * np.sin(X))
    with jax.disable_jit():
        close(fast(X, 2), 2 * np.cos(X).sum())
    model = jax.jit(lambda w, x: (jnp.sin(x) * w).sum())
    close(jax.grad(lambda w: counted(partial(model, w))[0](X))(X), np.cos(X))


def test_a_nested_jit_keeps_its_options_around_an_edited_body():
    inner = jax.jit(lambda x: jnp.sin(x), in_shardings=SPLIT, out_shardings=WHOLE)
    fast, _ = counted(lambda x, y: (inner(x), y + 1))
    assert ops(fast.graph(X, X)) == ["jit", "cos", "add"]
    assert fast(X, X)[0].sharding == WHOLE
    inner = jax.jit(lambda x: jnp.sin(x), out_shardings=SPLIT, donate_argnums=0)
    found, _ = counted(lambda x, y: (inner(x), y + 1))[0](x := jax.device_put(X, SPLIT), X)
    close(found, np.cos(X))
    assert x.is_deleted() and found.sharding == SPLIT


def test_attention_is_found_in_a_jit_that_donates():
    def model(q, k, v):
        return jax.nn.softmax(q @ k.T) @ v

    fast = jg.optimize_for(jax.jit(model, donate_argnums=0), "attention")
    assert fast.graph(*[jnp.ones((64, 8))] * 3).regions


def test_a_step_that_donates_is_rounded_like_one_that_does_not():
    def step(w, x):
        return w - 0.1 * jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)

    args = jnp.ones((64, 64)), jnp.ones((32, 64))
    plain, jitted = (
        jg.optimize_for(f, "bfloat16") for f in (step, jax.jit(step, donate_argnums=0))
    )
    assert ops(plain.graph(*args)) == ops(jitted.graph(*args))
    assert "bf16" in jitted.lower(*args).as_text()
    assert "bf16" in jax.jit(jitted).lower(*args).as_text()


def test_a_budget_cuts_as_without_the_jit():
    def loss(x):
        for _ in range(16):
            x = jnp.tanh(x)
        return x.sum()

    lean, x = passes.rematerialize(budget=50_000), jnp.ones(1000)
    plain, jitted = (
        jg.transform(f, lean).graph(x) for f in (loss, jax.jit(loss, donate_argnums=0))
    )
    assert jitted.regions and jitted.report() == plain.report()


def test_place_runs_outside_the_jit():
    first, second = jax.devices()[1:3]
    place = passes.place({"a": first, "b": second})
    a, b = (jg.annotate(ctx_group=name)(jnp.sin) for name in "ab")
    placed = jg.transform(jax.jit(lambda x, n: b(a(x)) * n), place)
    assert placed(X, 2).devices() == {second}
    with pytest.raises(jg.GraphError, match="outside jit"):
        placed.lower(X, 2)
    assert jg.transform(jax.jit(a, donate_argnums=0), place)(X).devices() == {first}
    with pytest.raises(jg.GraphError, match="remove the shardings or the donation"):
        jg.transform(jax.jit(lambda x: b(a(x)), donate_argnums=0), place)(X)
