"""Step times on a large table, beside dense optax and torch: `python -m benchmarks.sparse`."""

import argparse
import importlib.util
import itertools
import platform
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgraph import optim, sparse
from jaxgraph._timing import median_seconds

from .chart import record

WIDTH, BATCH = 64, 4096
SCHEDULE = optax.warmup_cosine_decay_schedule(0.0, 1e-3, 100, 100_000)
OPTIMIZERS = {
    "sgd": optax.sgd(0.1),
    "adadelta": optax.adadelta(1.0, rho=0.95),
    "adamw": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(SCHEDULE, weight_decay=0.01)),
    "adam": optax.adam(1e-3),
}
# A sparse step is timed in runs of this many, as in a training loop.
RUN = 40


def loss_fn(table, ids, targets):
    return jnp.mean((table[ids] - targets) ** 2)


def zipf_batches(rows, count=1024):
    """Ids with probability 1 / rank, with the ranks scattered over the table."""
    rng = np.random.default_rng(0)
    weights = 1 / np.arange(1, rows + 1)
    ids = rng.permutation(rows)[rng.choice(rows, (count, BATCH), p=weights / weights.sum())]
    return ids.astype(np.int32), rng.normal(size=(BATCH, WIDTH)).astype(np.float32)


def new_table(rows):
    block = 0.1 * jax.random.normal(jax.random.key(0), (1000, WIDTH))
    return jnp.tile(block, (rows // 1000, 1))


class Loop:
    """Takes `run` steps each time it is called."""

    def __init__(self, step, state, batches, run=RUN):
        ids, targets = batches
        self.step, self.state, self.run = step, state, run
        self.ids, self.targets = itertools.cycle(jax.device_put(list(ids))), jnp.asarray(targets)

    def __call__(self):
        for _ in range(self.run):
            self.state, loss = self.step(self.state, next(self.ids), self.targets)
        return self.state, loss


def own_loop(tx, value_and_grad, rows, batches, run):
    @partial(jax.jit, donate_argnums=0)
    def step(state, ids, targets):
        table, opt_state = state
        loss, grads = value_and_grad(loss_fn)(table, ids, targets)
        updates, opt_state = tx.update(grads, opt_state, table)
        return (optax.apply_updates(table, updates), opt_state), loss

    table = new_table(rows)
    return Loop(step, (table, tx.init(table)), batches, run)


def trainer_loop(tx, rows, batches):
    trainer = sparse.Trainer(loss_fn, tx)
    ids, targets = batches
    loop = Loop(trainer.step, trainer.init(new_table(rows), ids[0], targets), batches)
    assert trainer.report(loop.state).sparse
    return loop


class TorchLoop:
    run = RUN

    def __init__(self, rows, batches):
        import torch

        self.table = torch.nn.Embedding(rows, WIDTH, sparse=True)
        self.optimizer = torch.optim.SparseAdam(self.table.parameters(), 1e-3)
        self.ids = itertools.cycle(torch.from_numpy(batches[0]).long())
        self.targets = torch.from_numpy(batches[1])

    def __call__(self):
        for _ in range(self.run):
            self.optimizer.zero_grad()
            ((self.table(next(self.ids)) - self.targets) ** 2).mean().backward()
            self.optimizer.step()


def milliseconds(loops, warm_steps, rounds):
    """Reach the steady state, with warm moments and long idle spells, and then time a step."""
    for loop in loops.values():
        for _ in range(warm_steps // RUN if loop.run > 1 else 0):
            jax.block_until_ready(loop())
    seconds = median_seconds(loops, rounds=rounds, warmup=1)
    return {name: 1000 * seconds[name] / loop.run for name, loop in loops.items()}


def against_dense(options):
    batches = zipf_batches(options.rows)
    for name in options.optimizers:
        tx = OPTIMIZERS[name]
        loops = {
            "dense": own_loop(tx, jax.value_and_grad, options.rows, batches, run=1),
            "sparse": trainer_loop(tx, options.rows, batches),
        }
        dense, fast = milliseconds(loops, options.warm, rounds=9).values()
        print(f"{name}: dense {dense:.0f} ms, Trainer {fast:.2f} ms, {dense / fast:.0f}x")
        record(f"sparse.Trainer: {name}", dense / fast)


def against_torch(options):
    batches, adam = zipf_batches(options.rows), OPTIMIZERS["adam"]
    loops = {
        "lazy(adam)": own_loop(optim.lazy(adam), sparse.value_and_grad, options.rows, batches, RUN),
        "Trainer(adam)": trainer_loop(adam, options.rows, batches),
    }
    if importlib.util.find_spec("torch"):
        loops["torch SparseAdam"] = TorchLoop(options.rows, batches)
    for name, step in milliseconds(loops, options.warm, rounds=21).items():
        print(f"{name}: {step:.2f} ms")


def against_rows(options):
    batches = {rows: zipf_batches(rows) for rows in (options.rows, 10 * options.rows)}
    for name in options.optimizers:
        loops = {rows: trainer_loop(OPTIMIZERS[name], rows, batches[rows]) for rows in batches}
        small, large = milliseconds(loops, options.warm, rounds=21).values()
        print(f"{name}: {small:.2f} ms, ten times the rows {large:.2f} ms, {large / small:.2f}x")
        del loops


def overheads(options):
    """Memory beyond the table and its optimizer state, and the time of a pass over every row."""
    batches = ids, targets = zipf_batches(options.rows, count=64)
    for name in options.optimizers:
        tx = OPTIMIZERS[name]
        loop = trainer_loop(tx, options.rows, batches)
        step = jax.jit(loop.step, donate_argnums=0).lower(loop.state, ids[0], targets).compile()
        table = jax.eval_shape(partial(new_table, options.rows))
        kept = size_of(loop.state) - size_of((table, jax.eval_shape(tx.init, table)))
        jax.block_until_ready(loop())
        start = time.perf_counter()
        jax.block_until_ready(loop.step(loop.state, ids[0], targets * np.nan))
        print(
            f"{name}: temporary {step.memory_analysis().temp_size_in_bytes / 2**20:.1f} MiB, "
            f"bookkeeping {kept / 4 / options.rows:.1f} words a row, "
            f"a step with a NaN gradient {1000 * (time.perf_counter() - start):.0f} ms"
        )


def size_of(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def main():
    parts = {
        "dense": against_dense,
        "torch": against_torch,
        "rows": against_rows,
        "memory": overheads,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS)[:3])
    parser.add_argument("--rows", type=int, default=1_000_000, help="a multiple of 1,000")
    parser.add_argument("--warm", type=int, default=1000, help="steps before the timing")
    options = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {platform.machine()}")
    print(f"{options.rows:,} x {WIDTH} table, {BATCH:,} Zipf ids a step")
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    main()
