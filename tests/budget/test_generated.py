"""Generated steps: any schedule gives the plain gradient, and the chosen one is near the best."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import check_jaxpr

import jaxgraph as jg
from benchmarks.small_graphs import ratios
from jaxgraph._analysis.memory import DeviceModel
from jaxgraph.passes._remat.steps import Fitter
from jaxgraph.passes._remat.steps.emit import with_repeats
from jaxgraph.passes._remat.steps.schedules import Residuals
from tests.backends.checks import normal

STEPS = [
    lambda a, b, w: jnp.tanh(a @ w),
    lambda a, b, w: jax.nn.gelu(a) + b,
    lambda a, b, w: jax.nn.relu(a @ w.T) * b,
    lambda a, b, w: jax.nn.softmax(a) @ w,
    lambda a, b, w: jax.nn.standardize(a + b),
    lambda a, b, w: jnp.subtract(*jnp.split(jnp.concatenate([a, b], 1) ** 2, 2, 1)) / 4,
    lambda a, b, w: a * jax.random.bernoulli(jax.random.key(0), 0.8, a.shape),
    lambda a, b, w: jnp.sort(a, 1) + b.max(0),
    lambda a, b, w: jax.checkpoint(lambda a: jnp.sin(jnp.sin(a @ w) @ w))(a),
    lambda a, b, w: lax.cond(a[0, 0] > 0, lambda: jnp.sin(a @ w), lambda: b * a),
    lambda a, b, w: lax.scan(lambda h, x: (jnp.sin(jnp.tanh(h @ w) + x),) * 2, a, b[:7])[1].mean(0),
    lambda a, b, w: lax.scan(lambda h, x: (jnp.sin(h @ w * x + b), None), a, w, reverse=True)[0],
]


def check(seed):
    chance = random.Random(seed)
    picks = [(chance.choice(STEPS), chance.randrange(i + 1)) for i in range(5)]

    def loss(w, x):
        states = [x]
        for step, other in picks:
            states.append(step(states[-1], states[other], w))
        return (states[-1] ** 2).mean(), states[2]

    args = normal(6, 6, seed=seed) / 3, normal(40, 6)
    graph = jg.trace(step := jax.value_and_grad(loss, (0, 1), has_aux=True), *args)
    device = DeviceModel(chance.choice(["cpu", "gpu"]))
    leanest = Fitter(device).fitted(graph, chance.choice([0, 0.7]) * device.estimate(graph))
    residuals = Residuals(leanest, device)
    kept = [x for x in residuals.early if x not in residuals.unkept and chance.random() < 0.3]
    edited = with_repeats(residuals, residuals.schedule(kept), device.platform)
    check_jaxpr(edited.jaxpr.jaxpr)
    try:
        jg.verify(jax.jit(step), jax.jit(edited), *args, rtol=1e-3, atol=1e-5)
    except jg.MismatchError:  # XLA's fusions can make the plain step miss a maximum too.
        jg.verify(step, jax.jit(edited), *args, rtol=1e-3, atol=1e-5)
    return edited is not graph


def test_generated_steps():
    assert all(map(check, range(3)))


@pytest.mark.thorough
@pytest.mark.parametrize("first", range(3, 123, 20))
def test_more_generated_steps(first):
    assert sum(map(check, range(first, first + 20))) >= 15


@pytest.mark.parametrize("seed", range(4))
def test_small_graphs_get_near_the_least_recomputation(seed):
    assert np.max(list(ratios(seed, layers=4))) <= 1.05
