"""A row-sharded table beside dense optax: `python -m benchmarks.sharded [devices] [processes]`."""

import argparse
import itertools
import math
import re
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.sparse import BATCH, OPTIMIZERS, WIDTH, loss_fn, new_table, zipf_batches
from examples import processes
from jaxgraph import sparse
from jaxgraph._timing import median_seconds

TX = OPTIMIZERS["adamw"]
RUN = 20
COLLECTIVE = re.compile(
    r" = (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-\w+)(?:-done)?\("
)
COLUMNS = (
    "Devices | Batch | Dense ms | Trainer ms | Ratio | KiB exchanged | At 10x the rows "
    "| Share MiB | Beyond it | Peak rise MiB"
)


def bytes_exchanged(compiled):
    """What one device gets from the program's collectives. One in a loop counts for one round."""
    types = re.findall(
        r"([a-z]+)(\d*)\[([\d,]*)\]", " ".join(COLLECTIVE.findall(compiled.as_text()))
    )
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
        for _, bits, shape in types
    )


def bytes_held(compiled):
    """The most memory that the program needs on one device."""
    sizes = compiled.memory_analysis()
    new = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + new


def compile_step(trainer, table, *batch):
    """The step for a table given by its shape and sharding, with nothing allocated."""
    init = jax.jit(trainer.init).lower(table, *batch).compile()
    state = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        init.out_info,
        init.output_shardings,
    )
    return jax.jit(trainer.step, donate_argnums=0).lower(state, *batch).compile()


def peak_rise(run):
    """How far this process's resident memory rises during `run`, in MiB. Only Linux tells."""

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return math.nan
    before = peak()
    run()
    return peak() - before


class Loop:
    """Takes `run` steps each time it is called."""

    def __init__(self, step, state, batches, run):
        self.step, self.state, self.batches, self.run = step, state, itertools.cycle(batches), run

    def __call__(self):
        for _ in range(self.run):
            self.state, loss = self.step(self.state, *next(self.batches))
            loss.block_until_ready()
        return self.state


def dense_loop(table, batches):
    state = table, TX.init(table)
    everywhere = NamedSharding(table.sharding.mesh, P())
    shardings = jax.tree.map(lambda x: table.sharding if x.ndim else everywhere, state)

    @partial(jax.jit, donate_argnums=0, out_shardings=(shardings, everywhere))
    def step(state, ids, targets):
        table, opt_state = state
        loss, grads = jax.value_and_grad(loss_fn)(table, ids, targets)
        updates, opt_state = TX.update(grads, opt_state, table)
        return (optax.apply_updates(table, updates), opt_state), loss

    return Loop(step, state, batches, run=1)


def measure(devices, label, is_split, options):
    mesh = Mesh(np.array(devices), ("rows",), axis_types=(AxisType.Auto,))
    by_rows, of_batch = (
        NamedSharding(mesh, P("rows")),
        NamedSharding(mesh, P("rows") if is_split else P()),
    )

    def place(array):
        return jax.make_array_from_callback(array.shape, of_batch, array.__getitem__)

    ids, targets = zipf_batches(options.rows, count=512)
    batches = list(zip(map(place, ids), itertools.repeat(place(targets))))
    table = jax.jit(partial(new_table, options.rows), out_shardings=by_rows)()
    trainer = sparse.Trainer(loss_fn, TX)
    steps = Loop(trainer.step, trainer.init(table, *batches[0]), batches, RUN)
    assert trainer.report(steps()).sparse
    rise = peak_rise(lambda: [steps() for _ in range(options.warm // RUN)])
    loops = {"sparse": steps, "dense": dense_loop(table, batches)}
    seconds = median_seconds(loops, rounds=7, warmup=1)
    fast, dense = (1000 * seconds[name] / loop.run for name, loop in loops.items())

    row = [label, "split" if is_split else "replicated", f"{dense:.0f}", f"{fast:.2f}"]
    row.append(f"{dense / fast:.1f}x")
    if options.sizes:
        small, large = (
            compile_step(
                trainer,
                jax.ShapeDtypeStruct((rows, WIDTH), "float32", sharding=by_rows),
                *batches[0],
            )
            for rows in (options.rows, 10 * options.rows)
        )
        share = 3 * options.rows * WIDTH * 4 / mesh.size
        row += [f"{bytes_exchanged(step) / 2**10:.1f}" for step in (small, large)]
        row += [f"{share / 2**20:.0f}", f"{bytes_held(small) / share - 1:.1%}", f"{rise:.0f}"]
    if jax.process_index() == 0:
        print(" | ".join(row), flush=True)


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="devices, processes, or by default both")
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 2, 4], help="of devices")
    parser.add_argument(
        "--batches", nargs="+", choices=["split", "replicated"], default=["split", "replicated"]
    )
    parser.add_argument("--rows", type=int, default=1_000_000, help="a multiple of 1,000")
    parser.add_argument("--warm", type=int, default=500, help="steps before the timing")
    parser.add_argument("--no-sizes", dest="sizes", action="store_false", help="times alone")
    processes.add_arguments(parser)
    options = parser.parse_args(arguments)
    parts = options.parts or ["devices", "processes"]
    if unknown := set(parts) - {"devices", "processes"}:
        parser.error(f"the parts are devices and processes, not {sorted(unknown)}")
    forms = [form == "split" for form in options.batches]
    if options.coordinator:
        processes.join(options)
        for is_split in forms:
            measure(jax.devices(), f"{options.processes} processes", is_split, options)
        return
    jax.config.update("jax_num_cpu_devices", max(options.counts))
    print(f"JAX {jax.__version__}: {options.rows:,} x {WIDTH} table, {BATCH:,} Zipf ids a step")
    print(COLUMNS, flush=True)
    for count in options.counts if "devices" in parts else ():
        for is_split in forms[: 1 if count == 1 else None]:
            measure(jax.devices()[:count], str(count), is_split, options)
    if "processes" in parts:
        processes.run("benchmarks.sharded", arguments, options.processes)


if __name__ == "__main__":
    main(sys.argv[1:])
