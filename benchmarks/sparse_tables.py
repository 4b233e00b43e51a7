"""A DLRM with 26 tables, plain and sparse: `python -m benchmarks.sparse_tables`."""

import argparse
import itertools
import time

import jax

from examples import dlrm
from jaxgraph import sparse
from jaxgraph._timing import median_seconds


class Loop:
    """Takes `run` steps each time it is called. Making it times the way to the first step's end."""

    def __init__(self, start, batches, run):
        begun = time.perf_counter()
        self.step, self.state = start()
        self.batches, self.run = itertools.cycle(batches), run
        self.one(batches[0])
        self.first_seconds = time.perf_counter() - begun

    def one(self, batch):
        begun = time.perf_counter()
        self.state, _ = jax.block_until_ready(self.step(self.state, batch))
        return time.perf_counter() - begun

    def __call__(self):
        for _ in range(self.run):
            self.state, metrics = self.step(self.state, next(self.batches))
        return self.state, metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the largest table")
    parser.add_argument("--warm", type=int, default=200, help="sparse steps before the timing")
    options = parser.parse_args()
    sizes = dlrm.table_sizes(options.rows)
    batches = jax.device_put(dlrm.click_log(sizes, 256, 1024))
    state = jax.block_until_ready(dlrm.new_state(sizes, batches[0]))
    print(f"JAX {jax.__version__}: {len(sizes)} tables, {sum(sizes):,} rows of 32, batch 1,024")

    def from_step():
        trainer = sparse.Trainer.from_step(dlrm.train_step)
        fast = trainer.init(state, batches[0])
        print(f"{len(trainer.report(fast).sparse)} tables are sparse")
        return trainer.step, fast

    def from_loss():
        def loss(params, batch):
            return dlrm.loss_fn(params, state.apply_fn, batch)[0]

        trainer = sparse.Trainer(loss, state.tx)
        return trainer.step, trainer.init(state.params, batches[0])

    loops = {}
    for name, start, run in [
        ("from_step", from_step, 10),
        ("Trainer(loss, tx)", from_loss, 10),
        ("dense", lambda: (dlrm.train_step, state), 1),
    ]:
        jax.clear_caches()
        loops[name] = Loop(start, batches, run)
        short = loops[name].one(jax.tree.map(lambda x: x[:300], batches[0]))
        print(f"{name}: first step {loops[name].first_seconds:.1f} s, a short batch {short:.1f} s")
    for loop in loops.values():
        for _ in range(options.warm // loop.run if loop.run > 1 else 1):
            jax.block_until_ready(loop())
    seconds = median_seconds(loops, rounds=15, warmup=1)
    dense = loops["dense"]
    for name, loop in loops.items():
        step = seconds[name] / loop.run
        print(
            f"{name}: {1000 * step:.1f} ms a step, {seconds['dense'] / step:.1f}x dense's speed; "
            f"the first took {loop.first_seconds / dense.first_seconds:.2f}x as long"
        )


if __name__ == "__main__":
    main()
