import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph as jg
from examples import two_devices
from jaxgraph import passes
from tests import conformance

A, B = jax.devices()[1:3]
PLACE = passes.place({"a": A, "b": B})
X = jnp.linspace(-1, 1, 12).reshape(3, 4)
PARAMS = {"w": jnp.eye(4) + 0.5, "v": jnp.ones(4), "shared": jnp.full(4, 0.3)}


def loss(params, x):
    scale = params["v"] * 2
    with jg.annotate(ctx_group="a"):
        h = jnp.tanh(x @ params["w"] + params["shared"])
    h = h + 1
    with jg.annotate(ctx_group="b"):
        y = (h * h + h) @ (scale * params["shared"]) + X[:, 0]
    return (y**2).mean() + (params["w"] ** 2).sum()


def test_groups_run_on_their_devices_and_each_value_moves_once():
    placed = jg.transform(loss, PLACE)
    graph = placed.graph(PARAMS, X)
    # B starts on what does not wait for A.
    assert [region.backend for region in graph.regions] == [str(A), str(B), str(B)]
    assert all(node.region or node.op == "device_put" for node in graph.nodes)
    moves = [(n.inputs[0], n.params["devices"][0]) for n in graph.nodes if n.op == "device_put"]
    assert len(moves) == len(set(moves)) == 7
    assert placed(PARAMS, X).devices() == {B}
    jg.verify(loss, placed, PARAMS, X)


def test_gradients_land_where_the_parameters_are():
    placed = jg.transform(loss, PLACE)
    params, x = passes.place_arguments(placed, PARAMS, X)
    homes = {"w": {A}, "v": {B}, "shared": {A}}
    assert {name: p.devices() for name, p in params.items()} == homes
    grads = jax.grad(placed)(params, x)
    assert {name: g.devices() for name, g in grads.items()} == homes
    jg.verify(lambda: jax.grad(loss)(PARAMS, X), lambda: grads)
    jg.verify(jax.vmap(loss, (None, 0)), jax.vmap(placed, (None, 0)), PARAMS, jnp.stack([X, -X]))


def test_there_and_back_again():
    def fn(x):
        for group in "abab":
            with jg.annotate(ctx_group=group):
                x = jnp.sin(x) * x
        with jg.annotate(ctx_group="a"):
            return x.sum(), jnp.arange(3.0)

    placed = jg.transform(fn, PLACE)
    assert [y.devices() for y in placed(X)] == [{A}, {A}]
    jg.verify(*(jax.grad(lambda x, f=f: f(x)[0]) for f in (fn, placed)), X)


def test_recomputation_after_placement():
    def fn(x):
        for group in "ab":
            with jg.annotate(ctx_group=group):
                for _ in range(8):
                    x = jnp.tanh(x)
        return x.sum()

    both = jg.transform(fn, PLACE, passes.rematerialize())
    jg.verify(jax.grad(fn), jax.grad(both), X)
    assert any(region.backend == "rematerialize" for region in both.graph(X).regions)


@pytest.mark.parametrize("name", [name for name in conformance.NAMES if "shard" not in name])
def test_awkward_programs(name):
    fn, args, _ = conformance.BUILDERS[name]()
    placed = jg.transform(jg.annotate(ctx_group="a")(fn), PLACE)
    jg.verify(fn, placed, *args)
    assert placed.graph(*args).regions or name == "no_equations"


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: jax.jit(jax.grad(f))])
def test_an_outer_jit_is_refused(wrap):
    placed = jg.transform(loss, PLACE)
    with pytest.raises(jg.GraphError, match="outside jit"):
        wrap(placed)(*passes.place_arguments(placed, PARAMS, X))


def test_bad_input():
    with pytest.raises(jg.GraphError, match=r"test_place.py:\d+ is in ctx_group 'b', which has no"):
        jg.transform(loss, passes.place({"a": A}))(PARAMS, X)
    with pytest.raises(jg.GraphError, match="one device"):
        passes.place({"a": "cpu"})
    with pytest.raises(jg.GraphError, match=r"holds the groups \['a', 'b'\]"):
        jg.transform(lambda x: jax.lax.map(lambda x: loss(PARAMS, x), x[None]), PLACE)(X)
    unmarked = jg.transform(jnp.sin, PLACE)
    assert "No node is in ctx_group 'a'" in unmarked.graph(X).report()
    with pytest.raises(jg.GraphError, match="places nothing"):
        passes.place_arguments(unmarked, X)


def test_the_example_matches_one_device():
    gap = two_devices.compare(steps=5)
    np.testing.assert_allclose(gap, 0, atol=1e-6)


def test_a_group_stays_on_its_device_after_a_transfer_of_its_own():
    fn = jg.annotate(ctx_group="a")(lambda x: jax.device_put(x + 1, B) * 2)
    assert jg.transform(fn, PLACE)(X).devices() == {A}


def test_arguments_are_placed_beside_keywords():
    placed = jg.transform(lambda params, *, x: loss(params, x), PLACE)
    assert passes.place_arguments(placed, PARAMS, x=X)[0]["v"].devices() == {B}


def test_a_branch_that_gathers_parameters_gets_a_note():
    def step(params):
        return jax.lax.cond(loss(params, X) > 0, lambda: params, lambda: PARAMS)

    assert "on every call" in jg.transform(step, PLACE).graph(PARAMS).report()


def test_a_checkpoint_around_two_groups_names_their_lines():
    with pytest.raises(jg.GraphError, match=r"test_place.py:\d+ and test_place.py.*each group"):
        jg.transform(jax.checkpoint(loss), PLACE).graph(PARAMS, X)
