import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import jaxgraph as jg
from jaxgraph import optim, passes, sparse
from tests.sparse.runs import assert_same, dense_run

PARAMS = {"encoder": {"kernel": jnp.ones(2), "bias": jnp.ones(2)}, "head": [jnp.ones(2)]}
X = jnp.ones(2)


def factors(params, *args, **kwargs):
    tx = optim.scale_by_lr_mult(*args, **kwargs)
    ones = jax.tree.map(jnp.ones_like, params)
    return [
        float(x.ravel()[0]) for x in jax.tree.leaves(jax.jit(tx.update)(ones, tx.init(params))[0])
    ]


@pytest.mark.parametrize(
    ("multipliers", "expected"),
    [
        (0.5, [0.5, 0.5, 0.5]),
        ({"encoder": 2}, [2, 2, 1]),
        ({"encoder": {"bias": 0, "kernel": None}, "head": 3}, [0, 1, 3]),
        ({"*": 2, "*/bias": 0, "head/0": np.float32(4)}, [0, 2, 4]),
    ],
)
def test_prefixes_and_patterns(multipliers, expected):
    assert factors(PARAMS, multipliers) == expected


@pytest.mark.parametrize(
    ("multipliers", "message"),
    [
        ({"encodr": 2}, "'encodr' matches no parameter. Did you mean 'encoder'"),
        ({"encoder": {"bias": 1}, "head": 1}, "not a prefix"),
        ({"head": -1}, "'head/0' is -1"),
    ],
)
def test_bad_multipliers(multipliers, message):
    with pytest.raises(jg.GraphError, match=message):
        optim.scale_by_lr_mult(multipliers).init(PARAMS)


def test_adam_steps_differ_tenfold_and_zero_freezes_even_a_nan():
    tx = optax.chain(optax.adamw(0.1), optim.scale_by_lr_mult({"*/kernel": 0.1, "head": 0}))
    grads = {**PARAMS, "head": [X * jnp.nan]}
    steps, _ = tx.update(grads, tx.init(PARAMS), PARAMS)
    np.testing.assert_allclose(steps["encoder"]["bias"], 10 * steps["encoder"]["kernel"], rtol=1e-6)
    np.testing.assert_array_equal(optax.apply_updates(PARAMS, steps)["head"][0], X)


@pytest.mark.parametrize("rate", [0.1, optax.linear_schedule(0.1, 0.0, 4)])
def test_decay_is_optaxs_times_the_multiplier(rate):
    ours = optim.add_decayed_weights(rate, {"*/bias": 0, "head": 2})
    state = ours.init(PARAMS)
    for step in range(2):
        updates, state = ours.update(PARAMS, state, PARAMS)
        now = rate(step) if callable(rate) else rate
        np.testing.assert_allclose(
            [x[0] for x in jax.tree.leaves(updates)], [1, 1 + now, 1 + 2 * now]
        )
    with pytest.raises(jg.GraphError, match="needs the parameters"):
        ours.update(PARAMS, state)


def test_a_pattern_may_name_what_optax_masks_out():
    tx = optax.masked(
        optim.scale_by_lr_mult({"head": 2, "encoder": 3}), {"encoder": False, "head": True}
    )
    assert [x[0] for x in jax.tree.leaves(tx.update(PARAMS, tx.init(PARAMS))[0])] == [1, 1, 2]


def marked_loss(params, x):
    cast = jax.tree.map(lambda p: p.astype(jnp.bfloat16), params)

    def step(h, _):
        with jg.annotate(lr_mult=0.5):
            return h * cast["encoder"]["kernel"] + cast["head"][0] * 0, None

    with jg.annotate(lr_mult=0.25, wd_mult=0):
        x = jax.lax.scan(step, x + params["encoder"]["bias"], length=2)[0]
    return x.sum() + sum((p**2).sum() for p in jax.tree.leaves(params))


def test_marks_reach_parameters_through_casts_and_loops_and_settings_beat_them():
    graph = jg.trace(marked_loss, PARAMS, X)
    marks = graph.multipliers("lr_mult")
    assert marks == {"encoder": {"bias": 0.25, "kernel": 0.5}, "head": [0.5]}
    assert jax.tree.leaves(graph.multipliers("__wd_mult__")) == [0, 0, 0]
    assert factors(PARAMS, marks) == [0.25, 0.5, 0.5]
    assert factors(PARAMS, {"head": 1}, defaults=marks) == [0.25, 0.5, 1]


def test_two_marks_on_one_parameter():
    def loss(params):
        return sum(jg.annotate(lr_mult=n)(jnp.sin)(params["w"]) for n in (1, 2))

    graph = jg.trace(loss, {"w": X})
    with pytest.raises(
        jg.GraphError, match=r"args\[0\]\['w'\] is used under lr_mult=1 at .* and lr_mult=2"
    ):
        graph.multipliers("lr_mult")
    with pytest.raises(jg.GraphError, match="Choose lr_mult"):
        graph.multipliers("lr")
    with pytest.raises(jg.GraphError, match="argnum=1"):
        graph.multipliers("lr_mult", 1)


def test_flax_and_equinox():
    slow, key = jg.annotate(lr_mult=0.5), jax.random.key(0)

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(2)(slow(linen.Dense(2).__call__)(x))

    params = Net().init(key, X)
    marks = jg.trace(Net().apply, params, X).multipliers("lr_mult")
    assert factors(params, {"*/bias": 0}, defaults=marks) == [0, 1, 0, 0.5]

    model = eqx.nn.MLP(2, 2, 2, 1, key=key)
    graph = jg.trace(
        lambda m, x: m.layers[1](m.activation(slow(m.layers[0].__call__)(x))), model, X
    )
    params = eqx.filter(model, eqx.is_array)
    assert factors(params, {"layers/1/bias": 2}, defaults=graph.multipliers("lr_mult")) == [
        0.5,
        0.5,
        1,
        2,
    ]


def test_nnx_parameters():
    from flax import nnx

    slow = jg.annotate(lr_mult=0.5)
    graphdef, state = nnx.split(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    graph = jg.trace(slow(lambda s, x: nnx.merge(graphdef, s)(x)), state, X)
    assert factors(state, {"bias": 0}, defaults=graph.multipliers("lr_mult")) == [0, 0.5]


def test_marks_and_recomputation_keep_the_trainer_sparse():
    def loss(params, ids):
        with jg.annotate(lr_mult=0.3, wd_mult=0.5):
            h = params["slow"][ids]
        with jg.annotate(lr_mult=0):
            h += params["frozen"][ids]
        for _ in range(9):
            h = jnp.tanh(h @ params["w"])
        return ((h - 1) ** 2).sum()

    rng = np.random.default_rng(0)
    params = {name: rng.normal(size=(50, 2)).astype(np.float32) for name in ("frozen", "slow")}
    params["w"], batches = np.eye(2, dtype=np.float32), rng.integers(0, 50, (20, 32))
    graph = jg.trace(loss, params, batches[0])
    tx = optax.chain(
        optax.trace(0.9),
        optim.add_decayed_weights(0.1, graph.multipliers("wd_mult")),
        optax.scale_by_learning_rate(1e-4),
        optim.scale_by_lr_mult(graph.multipliers("lr_mult")),
    )
    lean = jg.transform(loss, passes.rematerialize())
    trainer = sparse.Trainer(lean, tx)
    state = trainer.init(params, batches[0])
    assert graph.multipliers("lr_mult")["slow"] == 0.3
    step = str(jax.make_jaxpr(trainer.step)(state, batches[0]))
    assert step.count(" tanh ") > 9  # Some are computed again.
    for ids in batches:
        state, _ = trainer.step(state, ids)
    report, trained = trainer.report(state), trainer.params(state)
    assert (report.sparse, report.whole_passes) == (("params['frozen']", "params['slow']"), 0)
    assert_same(trained, dense_run(loss, tx, params, (batches,))[0], 1e-6)
    assert np.array_equal(trained["frozen"], params["frozen"])
    assert not np.allclose(trained["slow"], params["slow"])


def marks_of(fn, *args):
    return jg.trace(fn, *args).multipliers("lr_mult")


def test_layers_are_followed_through_stacks_and_counters_but_lookups_are_not():
    layer = jg.annotate(lr_mult=0.5)(jnp.multiply)

    def loss(params, token, x):
        stacked = jnp.stack(params["layers"])
        h = layer(jnp.concatenate([params["prompt"], x]), 2)[:2] + layer(params["table"][token], 2)
        return jax.lax.fori_loop(0, 2, lambda i, h: layer(stacked[i], h), h)

    params = {"layers": [X, X], "prompt": X, "table": jnp.ones((3, 2))}
    expected = {"layers": [0.5, 0.5], "prompt": 1, "table": 1}
    assert marks_of(loss, params, jnp.array(1), X) == expected


def test_an_inner_scope_beats_the_one_that_casts_but_a_later_one_does_not():
    def loss(params):
        with jg.annotate(lr_mult=2):
            a, b, c = (p.astype(jnp.bfloat16) for p in params)
            a = jg.annotate(lr_mult=3)(jnp.sin)(a)
        return a, jg.annotate(lr_mult=4)(jnp.sin)(b), c

    assert marks_of(loss, [X, X, X]) == [3, 2, 2]


def test_a_prefix_may_use_other_containers():
    prefix = {"encoder": {"bias": 0, "kernel": None}, "head": (3,)}
    assert factors(linen.FrozenDict(PARAMS), prefix) == [0, 1, 3]
    with pytest.raises(jg.GraphError, match="no parameter 'tail'"):
        factors(PARAMS, prefix | {"tail": 2})
    with pytest.raises(jg.GraphError, match="nothing for 'head/0'"):
        factors(PARAMS, {"encoder": prefix["encoder"]})


def test_nnx_optimizer_takes_the_multipliers_of_the_graph():
    from flax import nnx

    model = nnx.Linear(2, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    definition, params = nnx.split(model)
    marks = marks_of(jg.annotate(lr_mult=2)(lambda p: nnx.merge(definition, p)(X)), params)
    optimizer = nnx.Optimizer(model, optim.scale_by_lr_mult(marks), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, params))
    assert model.bias[...].tolist() == [2, 2]


@pytest.mark.parametrize("shape", [(3,), (3, 1, 1)])
def test_each_layer_of_a_stack_has_its_own_multiplier(shape):
    params, rates = {"layers": jnp.ones((3, 3, 3))}, np.array([0, 0.5, 2]).reshape(shape)
    tx = optax.chain(
        optim.add_decayed_weights(1.0, {"layers": rates}), optim.scale_by_lr_mult({"lay*": rates})
    )
    grads = {"layers": params["layers"].at[0].set(jnp.nan)}
    updates, _ = jax.jit(tx.update)(grads, tx.init(params), params)
    assert updates["layers"][:, 1, 2].tolist() == [0, 0.75, 6]
    for bad, message in [
        (np.ones(4), "has shape"),
        (np.ones((3, 3)), "shape"),
        (-rates, "must be"),
    ]:
        with pytest.raises(jg.GraphError, match=message):
            optim.scale_by_lr_mult({"layers": bad}).init(params)
