"""An attention GRU translator, trained densely and sparsely side by side.

python -m benchmarks.sparse_translation
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgraph import optim, sparse
from jaxgraph._timing import median_seconds

WORDS = 30_000
TX = optax.chain(
    optax.clip_by_global_norm(1.0),
    optim.remove_not_finite(0.9),
    optax.adadelta(1.0, rho=0.95, eps=1e-6),
)


def new_params(width, hidden):
    rng = np.random.default_rng(0)

    def matrix(rows, columns, scale=None):
        return jnp.asarray(rng.normal(0, scale or rows**-0.5, (rows, columns)), jnp.float32)

    def cell(inputs):
        return {"input": matrix(inputs, 3 * hidden), "state": matrix(hidden, 3 * hidden)}

    return {
        "source": matrix(WORDS, width, 0.1),
        "target": matrix(WORDS, width, 0.1),
        "forward": cell(width),
        "backward": cell(width),
        "decoder": cell(width + 2 * hidden),
        "start": matrix(2 * hidden, hidden),
        "keys": matrix(2 * hidden, hidden),
        "query": matrix(hidden, hidden),
        "energy": matrix(hidden, 1),
        "readout": matrix(3 * hidden + width, hidden),
        "softmax": matrix(hidden // 2, WORDS),
    }


def gru(cell, state, inputs):
    reset, update, new = jnp.split(inputs @ cell["input"], 3, -1)
    old_reset, old_update, old = jnp.split(state @ cell["state"], 3, -1)
    candidate = jnp.tanh(new + jax.nn.sigmoid(reset + old_reset) * old)
    return candidate + jax.nn.sigmoid(update + old_update) * (state - candidate)


def loss_fn(params, source, target):
    """Sentences are (length, batch). The output layer is a maxout and a full, dense softmax."""
    embedded, previous = params["source"][source], params["target"][target[:-1]]

    def encode(cell, reverse):
        start = jnp.zeros((source.shape[1], len(cell["state"])))
        return jax.lax.scan(lambda s, x: (gru(cell, s, x),) * 2, start, embedded, reverse=reverse)[
            1
        ]

    notes = jnp.concatenate(
        [encode(params["forward"], False), encode(params["backward"], True)], -1
    )
    keys = notes @ params["keys"]

    def decode(state, word):
        weights = jax.nn.softmax(jnp.tanh(keys + state @ params["query"]) @ params["energy"], 0)
        inputs = jnp.concatenate([word, (weights * notes).sum(0)], -1)
        state = gru(params["decoder"], state, inputs)
        return state, jnp.concatenate([state, inputs], -1)

    _, features = jax.lax.scan(decode, jnp.tanh(notes[0] @ params["start"]), previous)
    logits = jnp.maximum(*jnp.split(features @ params["readout"], 2, -1)) @ params["softmax"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, target[1:]).mean()


@partial(jax.jit, donate_argnums=0)
def dense_step(state, source, target):
    params, opt_state = state
    loss, grads = jax.value_and_grad(loss_fn)(params, source, target)
    updates, opt_state = TX.update(grads, opt_state, params)
    return (optax.apply_updates(params, updates), opt_state), loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {
        "width": 256,
        "hidden": 256,
        "batch": 16,
        "length": 20,
        "steps": 20,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    print(f"JAX {jax.__version__}, two tables of {WORDS:,} words, {vars(options)}")

    weights = 1 / np.arange(1, WORDS + 1)
    shape = (options.steps + 2, 2, options.length, options.batch)
    corpus = np.random.default_rng(1).choice(WORDS, shape, p=weights / weights.sum())
    params, trainer = new_params(options.width, options.hidden), sparse.Trainer(loss_fn, TX)
    states = {"dense": (jax.tree.map(jnp.copy, params), TX.init(params))}
    states["sparse"] = trainer.init(params, *corpus[0])

    def advance(name, step, batches):
        states[name], _ = step(states[name], *next(batches))
        return states[name]

    steps = {"dense": dense_step, "sparse": trainer.step}
    contenders = {name: partial(advance, name, step, iter(corpus)) for name, step in steps.items()}
    dense, fast = median_seconds(contenders, rounds=options.steps, warmup=2).values()
    print(trainer.report(states["sparse"]))
    print(f"dense {1000 * dense:.0f} ms, Trainer {1000 * fast:.0f} ms, {dense / fast:.2f}x")

    def distance(one, other):
        return max(jax.tree.leaves(jax.tree.map(lambda a, b: jnp.abs(a - b).max(), one, other)))

    expected = states["dense"][0]
    print(
        f"largest difference {distance(trainer.params(states['sparse']), expected):.1e}, "
        f"largest distance moved {distance(params, expected):.1e}"
    )


if __name__ == "__main__":
    main()
