"""What Flax nnx does not count as a parameter is held fixed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxgraph import GraphError, optim, sparse

from .runs import assert_same, cases

IDS = jnp.array([1, 5, 5])
# The clip comes after the decay, so a buffer's decay would change the parameters' steps too.
DECAYING = optax.chain(
    optax.add_decayed_weights(0.5), optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.5)
)


def new_model():
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self):
            self.table = nnx.Param(jnp.linspace(-1, 1, 16).reshape(8, 2))
            self.adapter = nnx.LoRAParam(jnp.ones(2))
            self.mean = nnx.BatchStat(jnp.full(2, 0.5))
            self.prior = nnx.Variable(jnp.arange(8.0))
            self.raw = jnp.full(2, 2.0)
            self.rngs = nnx.Rngs(0)

    return Model()


def loss(model, ids):
    rows = (model.table[...][ids] - model.mean[...]) * model.adapter[...] * model.raw
    return jnp.mean((rows.sum(-1) - model.prior[...][ids]) ** 2)


def buffers_of(model):
    return model.mean[...], model.prior[...], model.raw


def trained_by_nnx(tx, steps):
    from flax import nnx

    model = new_model()
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(loss)(model, IDS)))
    for _ in range(steps):
        step(model, optimizer)
    return model


def train(trainer, params, steps, opt_state=None):
    state = trainer.init(params, IDS, opt_state=opt_state)
    for _ in range(steps):
        state, _ = trainer.step(state, IDS)
    return state


@pytest.mark.parametrize("form", ["module", "nested state"])
def test_the_trainer_does_what_nnx_does(form):
    from flax import nnx

    definition, variables = nnx.split(new_model())
    params, as_model = {
        "module": (new_model(), lambda model: model),
        "nested state": ({"net": [variables]}, lambda p: nnx.merge(definition, p["net"][0])),
    }[form]
    trainer = sparse.Trainer(lambda p, ids: loss(as_model(p), ids), DECAYING)
    state = train(trainer, params, 3)
    model = as_model(trainer.params(state))
    assert_same(nnx.state(model), nnx.state(trained_by_nnx(DECAYING, 3)), 1e-5)
    assert_same(buffers_of(model), buffers_of(new_model()), 0)
    assert str(trainer.report(state)).count("is held fixed") == 3


def labels_of(model):
    return jax.tree.map(lambda x: "table" if x.ndim == 2 else "rest", model)


def all_floats(model):
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.floating) else None, model)


def pull_to(anchor):
    return optax.stateless(lambda g, p: jax.tree.map(lambda g, p, a: g + p - a, g, p, anchor))


OPTIMIZERS = {
    "labels and patterns": lambda floats: optax.chain(
        optax.partition(
            {"table": optax.adamw(0.1), "rest": optax.sgd(0.1, 0.5)}, labels_of(floats)
        ),
        optim.scale_by_lr_mult({"prior": 0}),
    ),
    "flattened": lambda _: optax.flatten(optax.adamw(0.1)),
    "a tree of its own": lambda floats: optax.chain(pull_to(floats), optax.adam(0.1)),
}


@pytest.mark.parametrize("name", cases(OPTIMIZERS, "labels and patterns"))
def test_a_checkpoint_with_state_for_the_buffers_resumes(name):
    model = new_model()
    floats = all_floats(model)
    tx = OPTIMIZERS[name](floats)
    _, saved = jax.jit(tx.update)(floats, tx.init(floats), floats)
    trainer = sparse.Trainer(loss, tx)
    assert_same(trainer.opt_state(trainer.init(model, IDS)), tx.init(floats), 0)
    assert_same(trainer.opt_state(trainer.init(model, IDS, opt_state=saved)), saved, 0)

    state = train(trainer, model, 1, saved)
    grads = jax.grad(loss)(floats, IDS)
    expected = optax.apply_updates(floats, jax.jit(tx.update)(grads, saved, floats)[0])
    found = trainer.params(state)
    assert_same((found.table, found.adapter), (expected.table, expected.adapter), 1e-5)
    assert_same(buffers_of(found), buffers_of(model), 0)
    assert jax.tree.structure(trainer.opt_state(state)) == jax.tree.structure(saved)
    assert bool(trainer.report(state).sparse) == (name == "labels and patterns")


def test_gradients_are_zero_and_lazy_does_not_decay_them():
    model, tx = all_floats(new_model()), optim.lazy(optax.adamw(0.1, weight_decay=0.5))

    @jax.jit
    def step(model):
        _, grads = sparse.value_and_grad(loss)(model, IDS)
        return grads, optax.apply_updates(model, tx.update(grads, tx.init(model), model)[0])

    grads, new = step(model)
    assert not np.any([*grads.mean[...], *grads.raw, *grads.prior.get_value().todense()])
    assert_same(grads.adapter, jax.grad(loss)(model, IDS).adapter, 1e-6)
    assert_same(buffers_of(new), buffers_of(model), 0)
    assert np.all(new.adapter[...] != model.adapter[...])


def test_variables_are_trained_if_they_were_split_off_alone():
    from flax import nnx

    definition, chosen, rest = nnx.split(new_model(), nnx.BatchStat, ...)
    gradient = sparse.value_and_grad(lambda s: loss(nnx.merge(definition, s, rest), IDS))
    assert np.all(jax.jit(gradient)(chosen)[1]["mean"][...] != 0)
    norm = nnx.BatchNorm(2, use_bias=False, use_scale=False, rngs=nnx.Rngs(0))
    with pytest.raises(GraphError, match=r"test_buffers.py:\d+ has nothing to train"):
        sparse.Trainer(lambda norm: norm.mean[...].sum(), DECAYING).init(norm)


def test_linen_statistics_are_trained_as_by_jax_grad_and_reported():
    variables = {"params": jnp.ones(2), "batch_stats": {"mean": jnp.ones(2)}}
    gradient = sparse.value_and_grad(lambda v: v["params"] @ v["batch_stats"]["mean"])
    assert gradient(variables)[1]["batch_stats"]["mean"].tolist() == [1, 1]
    assert "params['batch_stats'] is trained" in str(gradient.report(variables))
