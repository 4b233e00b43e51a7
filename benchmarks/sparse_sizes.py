"""The trainer beside dense optax at every size of table: `python -m benchmarks.sparse_sizes`."""

import argparse
import itertools
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgraph import sparse
from jaxgraph._timing import median_seconds
from jaxgraph.sparse import _cost

OPTIMIZERS = {
    "sgd": optax.sgd(0.1),
    "adagrad": optax.adagrad(0.1),
    "momentum": optax.sgd(0.1, 0.9),
    "adam": optax.adam(1e-3),
    "accumulated": optax.MultiSteps(optax.adam(1e-3), 4),
}


def flat_loss(table, ids):
    return jnp.mean((table[ids] - 1) ** 2)


def grid_loss(table, slots):
    return jnp.mean((table[jnp.arange(len(table))[:, None], slots].sum((0, 2)) - 1) ** 2)


def looping(step, state, batches, run):
    batches = itertools.cycle(batches)

    def loop():
        nonlocal state
        for _ in range(run):
            state, loss = step(state, next(batches))
        return state, loss

    return loop


def compare(name, loss, tx, shape, ids_shape, is_forced):
    rng = np.random.default_rng(0)
    batches = jax.device_put(list(rng.integers(0, shape[-2], (32, *ids_shape), np.int32)))
    table, trainer = jnp.asarray(rng.standard_normal(shape, np.float32)), sparse.Trainer(loss, tx)

    @partial(jax.jit, donate_argnums=0)
    def dense_step(state, ids):
        value, grad = jax.value_and_grad(loss)(state[0], ids)
        updates, opt_state = tx.update(grad, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), value

    with mock.patch.object(
        _cost, "dense_time", (lambda _: 1e18) if is_forced else _cost.dense_time
    ):
        state = trainer.init(table, batches[0])
    path = "sparse" if trainer.report(state).sparse else "dense"
    run = 4 * int(np.clip(2**20 // (table.size + 8 * batches[0].size * shape[-1]), 1, 25))
    loops = {
        "dense": looping(dense_step, (table, tx.init(table)), batches, run),
        "trainer": looping(trainer.step, state, batches, run),
    }
    dense, fast = (x / run for x in median_seconds(loops, rounds=21, warmup=2).values())
    sizes = f"{' x '.join(map('{:,}'.format, shape))}, {batches[0].size:,} ids"
    print(
        f"{name}, {sizes}: plain {1e3 * dense:.3f} ms, "
        f"trainer ({path}) {1e3 * fast:.3f} ms, {dense / fast:.2f}x"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=["sgd", "adam"])
    parser.add_argument(
        "--rows", nargs="*", type=int, default=[10, 1000, 3000, 10**4, 3 * 10**4, 10**5]
    )
    parser.add_argument("--ids", nargs="+", type=int, default=[1024])
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument(
        "--points", nargs="*", type=int, default=[1024, 32768], help="in the hash grid"
    )
    parser.add_argument("--force", action="store_true", help="be sparse at any cost, to fit prices")
    options = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in options.optimizers:
        run = partial(compare, name, tx=OPTIMIZERS[name], is_forced=options.force)
        for ids, rows in itertools.product(options.ids, options.rows):
            run(flat_loss, shape=(rows, options.width), ids_shape=(ids,))
        for points in options.points:
            run(grid_loss, shape=(16, 2**19, 2), ids_shape=(16, points))


if __name__ == "__main__":
    main()
