"""One small residual network in each library, as `(apply, params)`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

BATCH, WIDTH, HIDDEN, CLASSES = 8, 16, 32, 4
X = np.ones((BATCH, WIDTH), np.float32)
TX = optax.adam(1e-3)


def linen(wrap=lambda block: block):
    from flax import linen as nn

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x + nn.Dense(WIDTH, name="down")(nn.relu(nn.Dense(HIDDEN, name="up")(x)))

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for number in range(2):
                x = wrap(Block)(name=f"block{number}")(x)
            return nn.Dense(CLASSES, name="head")(x)

    return Net().apply, jax.eval_shape(Net().init, jax.random.key(0), X)


def linen_checkpointed():
    from flax import linen as nn

    return linen(nn.remat)


def nnx_model():
    from flax import nnx

    class Block(nnx.Module):
        def __init__(self):
            self.up, self.down = linear(WIDTH, HIDDEN), linear(HIDDEN, WIDTH)

        def __call__(self, x):
            return x + self.down(nnx.relu(self.up(x)))

    class Net(nnx.Module):
        def __init__(self):
            self.blocks, self.head = nnx.List([Block(), Block()]), linear(WIDTH, CLASSES)

        def __call__(self, x):
            for block in self.blocks:
                x = block(x)
            return self.head(x)

    def linear(*sizes):
        return nnx.Linear(*sizes, kernel_init=nnx.initializers.ones, rngs=rngs)

    rngs = nnx.Rngs(0)
    return Net()


def nnx_split():
    from flax import nnx

    graph, state = nnx.split(nnx_model())
    return lambda state, x: nnx.merge(graph, state)(x), state


def equinox(wrap=lambda block: block):
    import equinox as eqx

    class Block(eqx.Module):
        up: eqx.Module
        down: eqx.Module

        def __call__(self, x):
            return x + self.down(jax.nn.relu(self.up(x)))

    class Net(eqx.Module):
        blocks: list
        head: eqx.Module

        def __call__(self, x):
            for block in self.blocks:
                x = wrap(block)(x)
            return self.head(x)

    def make(key):
        def linear(*sizes):
            return eqx.nn.Linear(*sizes, key=key)

        blocks = [Block(linear(WIDTH, HIDDEN), linear(HIDDEN, WIDTH)) for _ in range(2)]
        return Net(blocks, linear(WIDTH, CLASSES))

    return lambda model, x: jax.vmap(model)(x), jax.eval_shape(make, jax.random.key(0))


def equinox_checkpointed():
    import equinox as eqx

    return equinox(eqx.filter_checkpoint)


def haiku():
    import haiku as hk

    class Block(hk.Module):
        def __call__(self, x):
            return x + hk.Linear(WIDTH, name="down")(jax.nn.relu(hk.Linear(HIDDEN, name="up")(x)))

    def net(x):
        return hk.Linear(CLASSES, name="head")(Block("block1")(Block("block0")(x)))

    model = hk.without_apply_rng(hk.transform(net))
    return model.apply, jax.eval_shape(model.init, jax.random.key(0), X)


def keras():
    import keras

    def dense(width, name, **more):
        return keras.layers.Dense(width, name=name, kernel_initializer="ones", **more)

    class Block(keras.Layer):
        def __init__(self, name):
            super().__init__(name=name)
            self.up, self.down = dense(HIDDEN, "up", activation="relu"), dense(WIDTH, "down")

        def build(self, shape):
            self.up.build(shape)
            self.down.build((None, HIDDEN))

        def call(self, x):
            return x + self.down(self.up(x))

    layers = [keras.Input((WIDTH,)), Block("block0"), Block("block1"), dense(CLASSES, "head")]
    model = keras.Sequential(layers)
    return lambda p, x: model.stateless_call(p, [], x)[0], [x.value for x in model.weights]


def train_step(build):
    """The step, and the shapes of its arguments."""
    apply, params = build()

    def loss(params, x):
        return jnp.square(apply(params, x)).mean()

    def step(state, x):
        value, grads = jax.value_and_grad(loss)(state[0], x)
        updates, moments = TX.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    return step, *jax.eval_shape(lambda p: ((p, TX.init(p)), X), params)
