"""Train a DLRM from an ordinary Flax loop, plainly and sparsely: `python -m examples.dlrm`.

The model has 13 numbers and 26 categories for input, as on Criteo's click logs. The data is made
up. The sparse loop differs from the plain one in the lines marked with +.
"""

import argparse
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

from jaxgraph import sparse

NUMBERS, CATEGORIES = 13, 26


class DLRM(nn.Module):
    sizes: tuple[int, ...]
    width: int = 32

    @nn.compact
    def __call__(self, numbers, categories):
        bottom = nn.relu(nn.Dense(self.width)(nn.relu(nn.Dense(64)(numbers))))
        rows = [nn.Embed(size, self.width)(categories[:, n]) for n, size in enumerate(self.sizes)]
        features = jnp.stack([bottom, *rows], 1)
        pairs = (features @ features.mT)[:, *np.triu_indices(features.shape[1], 1)]
        top = nn.relu(nn.Dense(64)(jnp.concatenate([bottom, pairs], 1)))
        return nn.Dense(1)(top)[:, 0]


def loss_fn(params, model, batch):
    logits = model({"params": params}, batch["numbers"], batch["categories"])
    return optax.sigmoid_binary_cross_entropy(logits, batch["clicks"]).mean(), logits


@jax.jit(donate_argnums=0)
def train_step(state, batch):
    gradient = jax.value_and_grad(loss_fn, has_aux=True)
    (loss, logits), grads = gradient(state.params, state.apply_fn, batch)
    accuracy = jnp.mean((logits > 0) == batch["clicks"])
    return state.apply_gradients(grads=grads), {"loss": loss, "accuracy": accuracy}


def plain_loop(state, batches):
    history = []
    for batch in batches:
        state, metrics = train_step(state, batch)
        history.append(metrics)
    return state, history


def sparse_loop(state, batches):
    trainer = sparse.Trainer.from_step(train_step)  # +
    state = trainer.init(state, batches[0])  # +
    history = []
    for batch in batches:
        state, metrics = trainer.step(state, batch)  # In place of train_step.
        history.append(metrics)
    state = trainer.train_state(state)  # +
    return state, history


def table_sizes(largest, count=CATEGORIES):
    return tuple(np.geomspace(3, largest, count).round().astype(int).tolist())


def click_log(sizes, steps, batch_size):
    """Ids with a probability of about 1 / rank, and clicks that depend on them."""
    rng = np.random.default_rng(0)
    ranks = np.power(np.add(sizes, 1.0), rng.random((steps, batch_size, len(sizes))))
    categories = (ranks.astype(np.int64) - 1) * 2_654_435_761 % sizes
    numbers = rng.normal(size=(steps, batch_size, NUMBERS)).astype(np.float32)
    logits = numbers[..., 0] + np.sin(categories).sum(-1) / 2
    clicks = (rng.logistic(size=logits.shape) < logits).astype(np.float32)
    return [
        {"numbers": x, "categories": ids.astype(np.int32), "clicks": y}
        for x, ids, y in zip(numbers, categories, clicks, strict=True)
    ]


def new_state(sizes, batch):
    model, rng = DLRM(sizes), np.random.default_rng(1)
    shapes = jax.eval_shape(model.init, jax.random.key(0), batch["numbers"], batch["categories"])
    params = jax.tree.map(lambda x: 0.1 * rng.standard_normal(x.shape, x.dtype), shapes["params"])
    tx = optax.adamw(1e-3, weight_decay=0.01)
    return TrainState.create(apply_fn=model.apply, params=jax.device_put(params), tx=tx)


def largest_difference(found, expected):
    """Over all leaves, as a share of each leaf's largest entry."""
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    return max(np.abs(np.subtract(x, y)).max() / (np.abs(y).max() or 1) for x, y in pairs)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the largest table")
    parser.add_argument("--tables", type=int, default=CATEGORIES)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=1024)
    options = parser.parse_args(arguments)
    if min(options.tables, options.steps, options.batch_size) < 1 or options.rows < 3:
        parser.error("each count must be at least 1, and --rows at least 3")

    sizes = table_sizes(options.rows, options.tables)
    batches = click_log(sizes, options.steps, options.batch_size)
    state, results = new_state(sizes, batches[0]), []
    for loop in (sparse_loop, plain_loop):  # The plain one uses its state up, so it goes last.
        start = time.perf_counter()
        results.append(jax.block_until_ready(loop(state, batches)))
        first, *_, last = (float(metrics["loss"]) for metrics in results[-1][1] * 2)
        seconds = time.perf_counter() - start
        print(f"{loop.__name__}: loss {first:.4f} to {last:.4f}, {seconds:.1f} s with compiling")
    (found, metrics), (expected, plain_metrics) = results
    gaps = {
        "parameters": largest_difference(found.params, expected.params),
        "optimizer state": largest_difference(found.opt_state, expected.opt_state),
        "metrics": largest_difference(metrics, plain_metrics),
    }
    print("Largest differences:", ", ".join(f"{name} {gap:.0e}" for name, gap in gaps.items()))
    return gaps


if __name__ == "__main__":
    main()
