"""Train a model in two groups on two CPU devices, with multipliers, beside the one-device run."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgraph as jg
from jaxgraph import optim, passes


def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    with jg.annotate(ctx_group="encoder", lr_mult=0.1):
        hidden = jnp.tanh(x @ params["encoder"])
    with jg.annotate(ctx_group="decoder"):
        prediction = hidden @ params["decoder"]
        with jg.annotate(wd_mult=0):
            prediction += params["bias"]
    return ((prediction - y) ** 2).mean()


def optimizer(graph: jg.Graph) -> optax.GradientTransformation:
    return optax.chain(
        optax.scale_by_adam(),
        optim.add_decayed_weights(0.01, graph.multipliers("wd_mult")),
        optax.scale_by_learning_rate(0.02),
        optim.scale_by_lr_mult(graph.multipliers("lr_mult")),
    )


def train(step: Callable[..., Any], steps: int, params: Any, state: Any, *batch: Any) -> Any:
    for index in range(steps):
        params, state, value = step(params, state, *batch)
        if index % 50 == 0 or index == steps - 1:
            print(f"  step {index:3}  loss {value:.5f}")
    return params


def compare(steps: int) -> float:
    """The largest difference between the parameters of the two runs."""
    random = np.random.default_rng(0)
    shapes = {"encoder": (8, 32), "decoder": (32, 1), "bias": (1,)}
    params = {name: jnp.asarray(random.normal(size=shape) / 4) for name, shape in shapes.items()}
    x = jnp.asarray(random.normal(size=(256, 8)))
    y = jnp.sin(x[:, :1]) + x[:, 1:2]
    tx = optimizer(jg.trace(loss, params, x, y))

    def step(params: Any, state: Any, x: jax.Array, y: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(params, x, y)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    print("One device")
    expected = train(jax.jit(step), steps, params, tx.init(params), x, y)

    # The marks survive grad, and the optimizer's nodes follow the gradients.
    first, second = jax.devices("cpu")[:2]
    placed = jg.transform(step, passes.place({"encoder": first, "decoder": second}))
    arguments = passes.place_arguments(placed, params, tx.init(params), x, y)
    print("Two devices")
    actual = train(placed, steps, *arguments)
    print(", ".join(f"{name} is on {array.device}" for name, array in actual.items()))
    return max(np.abs(np.subtract(actual[name], expected[name])).max() for name in shapes)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    print(f"The parameters differ by at most {compare(steps=200):.1e}")
