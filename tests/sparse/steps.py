"""Train steps as users write them, each with its first state, and the loop to compare with."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

from jaxgraph import sparse

from .runs import assert_same

ROWS, WIDTH, KEY = 50, 4, jax.random.key(0)


def batches(steps=12, size=5, rows=ROWS):
    rng = np.random.default_rng(0)
    return [(rng.integers(0, rows, size), rng.normal(size=size)) for _ in range(steps)]


def random_like(shapes):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: jnp.asarray(0.5 * rng.normal(size=x.shape)), shapes)


def normal(**shapes):
    return random_like({name: np.empty(shape) for name, shape in shapes.items()})


def optax_step(loss, tx, params):
    def step(state, *batch):
        value, grads = jax.value_and_grad(loss)(state["params"], *batch)
        updates, opt_state = tx.update(grads, state["opt_state"], state["params"])
        new = {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}
        return new, value

    return step, {"params": params, "opt_state": tx.init(params)}


def check_step(step, state, data=None, tolerance=1e-10, jit=jax.jit):
    """State and metrics against the plain loop, leaf by leaf. Gives the trainer and its state."""
    data, trainer, plain = data or batches(), sparse.Trainer.from_step(step), jit(step)
    fast = trainer.init(state, *data[0])
    for batch in data:
        fast, *found = trainer.step(fast, *batch)
        state, *expected = plain(state, *batch)
        assert_same(found, expected, tolerance)
    found = trainer.train_state(fast)
    assert_same(*(eqx.filter(x, eqx.is_array) for x in (found, state)), tolerance)
    return trainer, fast


def linen():
    class State(TrainState):
        statistics: dict
        key: jax.Array

    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            rows = nn.Embed(ROWS, WIDTH, param_dtype=float)(ids)
            rows = nn.BatchNorm(False, param_dtype=float, force_float32_reductions=False)(rows)
            return nn.Dense(1, param_dtype=float)(nn.Dropout(0.2, deterministic=False)(rows))[:, 0]

    @jax.jit
    def step(state, ids, targets):
        def loss(params):
            variables = {"params": params, "batch_stats": state.statistics}
            rngs = {"dropout": jax.random.fold_in(state.key, state.step)}
            scores, new = state.apply_fn(variables, ids, rngs=rngs, mutable="batch_stats")
            return jnp.mean((scores - targets) ** 2), new["batch_stats"]

        (value, statistics), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
        metrics = {"loss": value, "norm": optax.tree.norm(grads), "step": state.step}
        return state.apply_gradients(grads=grads, statistics=statistics), metrics

    shapes = jax.eval_shape(Model().init, {"params": KEY, "dropout": KEY}, np.zeros(2, int))
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.05, 0.5, weight_decay=0.1))
    params, statistics = map(random_like(shapes).get, ("params", "batch_stats"))
    return step, State.create(
        apply_fn=Model().apply, params=params, tx=tx, statistics=statistics, key=KEY
    )


def _nnx_parts():
    from flax import nnx

    rngs, wide = nnx.Rngs(0), {"param_dtype": jnp.float64}
    layers = nnx.Embed(ROWS, WIDTH, rngs=rngs, **wide), nnx.Dropout(0.2, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.Linear(WIDTH, 1, rngs=rngs, **wide))

    def train(model, optimizer, ids, targets):
        value, grads = nnx.value_and_grad(lambda m: jnp.mean((m(ids)[:, 0] - targets) ** 2))(model)
        optimizer.update(model, grads)
        return value

    return nnx, train, (model, nnx.Optimizer(model, optax.adam(0.05, 0.5), wrt=nnx.Param))


def nnx_split():
    nnx, train, objects = _nnx_parts()
    definition, state = nnx.split(objects)

    def step(state, *batch):
        objects = nnx.merge(definition, state)
        value = train(*objects, *batch)
        return nnx.state(objects), value

    return step, state


def nnx_objects():
    nnx, train, objects = _nnx_parts()
    return lambda objects, *batch: (objects, nnx.jit(train)(*objects, *batch)), objects


def equinox():
    def loss(model, ids, targets):
        return jnp.mean((jax.vmap(model)(ids)[:, 0] - targets) ** 2)

    @eqx.filter_jit
    def step(state, ids, targets):
        model, opt_state = state
        value, grads = eqx.filter_value_and_grad(loss)(model, ids, targets)
        updates, opt_state = tx.update(grads, opt_state)
        return (eqx.apply_updates(model, updates), opt_state), value

    layers = eqx.nn.Embedding(ROWS, WIDTH, key=KEY), eqx.nn.Dropout(0.5, inference=True)
    head = eqx.nn.Lambda(jnp.tanh), eqx.nn.Linear(WIDTH, 1, key=KEY)
    model, tx = eqx.nn.Sequential([*layers, *head]), optax.sgd(0.1, momentum=0.9)
    return step, (model, tx.init(eqx.filter(model, eqx.is_array)))


def haiku():
    model = hk.without_apply_rng(hk.transform(lambda ids: hk.Linear(1)(hk.Embed(ROWS, WIDTH)(ids))))

    def loss(params, ids, targets):
        return jnp.mean((model.apply(params, ids)[:, 0] - targets) ** 2)

    params = random_like(jax.eval_shape(model.init, KEY, np.zeros(2, int)))
    step, state = optax_step(loss, optax.rmsprop(0.01), params)
    return step, state


def keras_model(optimizer):
    import keras

    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((), dtype="int32"), layers.Embedding(ROWS, WIDTH), layers.Dense(1)]
    )
    model.set_weights([np.asarray(x) for x in random_like(model.get_weights())])
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


def keras_step(name, **settings):
    import keras

    model = keras_model(getattr(keras.optimizers, name)(0.01, **settings))
    model.optimizer.build(model.trainable_variables)
    model.compute_metrics(None, np.zeros((1, 1)), np.zeros((1, 1)))
    kinds = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    state = tuple([x.value for x in part] for part in (*kinds, model.metrics_variables))
    return lambda state, *batch: model.train_step(state, batch)[::-1], state


def score(params, ids, targets):
    return jnp.mean((params["table"][ids] @ params["head"] - targets) ** 2)


def by_hand():
    """Momentum, a running mean that the loss reads too, and a metric of the new weights."""

    def loss(params, mean, ids, targets):
        return score(params, ids, targets) + jnp.sum((params["table"][ids] - mean[ids]) ** 2)

    def step(state, ids, targets):
        params, speed, mean, count = state
        grads = jax.grad(loss)(params, mean["table"], ids, targets)
        norm = jnp.linalg.norm(grads["table"].ravel()) + jnp.vdot(grads["table"], grads["table"])
        speed = jax.tree.map(lambda v, g: 0.9 * v + g / (1 + norm), speed, grads)
        params = jax.tree.map(lambda p, v: p - 0.1 / (count + 1) * v, params, speed)
        mean = jax.tree.map(lambda m, p: m + (p - m) / (count + 2), mean, params)
        return (params, speed, mean, count + 1), score(params, ids[::-1] // 2, targets), count

    params = normal(table=(ROWS, WIDTH), head=(WIDTH,))
    return step, (params, jax.tree.map(jnp.zeros_like, params), params, 0)


def micro_batches():
    def step(state, ids, targets):
        def add(total, batch):
            return jax.tree.map(jnp.add, total, jax.grad(score)(params, *batch)), None

        params, opt_state = state
        zeros = jax.tree.map(jnp.zeros_like, params)
        total, _ = jax.lax.scan(add, zeros, (ids[:4].reshape(2, 2), targets[:4].reshape(2, 2)))
        each = jax.vmap(jax.grad(score), (None, 0, 0))(params, ids[:, None], targets[:, None])
        grads = jax.tree.map(lambda x, y: x / 2 + y.mean(0), total, each)
        updates, opt_state = tx.update(grads, opt_state)
        return ((optax.apply_updates(params, updates), opt_state),)

    params, tx = normal(table=(ROWS, WIDTH), head=(WIDTH,)), optax.adagrad(0.1)
    return jax.jit(step), (params, tx.init(params))
