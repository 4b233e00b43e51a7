"""Train an unedited Flax model through the kernel in pallas_backend.py.

Run `python -m examples.train_with_pallas`.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxgraph as jg
from examples.pallas_backend import BACKEND

MODEL = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(32), nn.tanh, nn.Dense(1)])


def loss(params, x):
    return optax.squared_error(MODEL.apply(params, x), jnp.sin(x)).mean()


def train(loss_fn, params, x, steps):
    """The loss at each step."""
    optimizer = optax.adam(1e-2)

    def step(state, _):
        params, opt_state = state
        value, gradients = jax.value_and_grad(loss_fn)(params, x)
        updates, opt_state = optimizer.update(gradients, opt_state)
        return (optax.apply_updates(params, updates), opt_state), value

    return jax.lax.scan(step, (params, optimizer.init(params)), length=steps)[1]


def main(steps=300):
    x = jnp.linspace(-2, 4, 64)[:, None]
    params = jax.jit(MODEL.init)(jax.random.key(0), x)
    fast = jg.optimize_for(loss, BACKEND)
    print(fast.graph(params, x).report())
    losses = train(fast, params, x, steps)
    print(f"\nThe loss fell from {losses[0]:.3g} to {losses[-1]:.3g} in {steps} steps.")
    return fast, params, x, losses


if __name__ == "__main__":
    main()
