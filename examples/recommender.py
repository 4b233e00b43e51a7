"""Train a recommender whose tables are split between two processes.

    python -m examples.recommender --checkpoints checkpoints

Run it again to resume, with any number of processes. The ratings are made up: each user has a
hidden taste and each item a hidden style, and the model has to find both.
"""

import argparse
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from examples import processes
from jaxgraph import sparse

WIDTH, HIDDEN = 16, 4
# Any number of devices that divides this can hold the tables and the batch.
GRAIN = 192
OPTIMIZERS = {
    "adamw": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.02, weight_decay=0.01)),
    "adagrad": optax.adagrad(0.1, initial_accumulator_value=1e-6),
}


def predict(params, users, items):
    return jnp.sum(params["users"][users] * params["items"][items], axis=-1) + params["mean"]


def loss_fn(params, users, items, ratings):
    return jnp.mean((predict(params, users, items) - ratings) ** 2)


def new_params(options):
    users, items = jax.random.split(jax.random.key(0))
    return {
        "users": 0.1 * jax.random.normal(users, (options.users, WIDTH)),
        "items": 0.1 * jax.random.normal(items, (options.items, WIDTH)),
        "mean": jnp.full((), 3.0, jnp.float32),
    }


def true_ratings(users, items):
    pitches = np.sqrt(np.arange(2, 2 + HIDDEN) + 0.5)
    tastes, styles = np.sin(users[..., None] * pitches), np.cos(items[..., None] * pitches**3)
    return (3 + np.sum(tastes * styles, axis=-1)).astype(np.float32)


def batch_at(step, options):
    """A batch depends on its step alone, so a resumed run sees what an unbroken one would."""
    rng = np.random.default_rng(step)

    def popular(count):  # Zipf's law, with the ranks scattered over the table.
        return (np.int64(count ** rng.random(options.batch)) * 7919 % count).astype(np.int32)

    users, items = popular(options.users), popular(options.items)
    return users, items, true_ratings(users, items)


def train(options):
    """Returns the trainer and its last state. Every process runs this, in step with the others."""
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    if any(size % mesh.size for size in (options.users, options.items, options.batch)):
        raise SystemExit(f"--users, --items and --batch must divide among {mesh.size} devices.")

    def sharding_of(array):
        return NamedSharding(mesh, P("rows") if array.ndim else P())

    def split(array):  # A real loader would read only this process's part.
        return jax.make_array_from_callback(array.shape, sharding_of(array), array.__getitem__)

    tx, shapes = OPTIMIZERS[options.optimizer], jax.eval_shape(lambda: new_params(options))
    manager = options.checkpoints and ocp.CheckpointManager(
        options.checkpoints.resolve(), options=ocp.CheckpointManagerOptions(max_to_keep=2)
    )
    if manager and (done := manager.latest_step()):
        target = jax.tree.map(
            lambda x: x.update(sharding=sharding_of(x)), (shapes, jax.eval_shape(tx.init, shapes))
        )
        params, opt_state = manager.restore(done, args=ocp.args.StandardRestore(target))
        say(f"Resuming after step {done}.")
    else:
        # Each device makes only its own rows.
        make = jax.jit(lambda: new_params(options), out_shardings=jax.tree.map(sharding_of, shapes))
        done, params, opt_state = 0, make(), None

    trainer = sparse.Trainer(loss_fn, tx)
    state = trainer.init(params, *map(split, batch_at(0, options)), opt_state=opt_state)
    del params, opt_state
    say(f"{jax.process_count()} processes, {mesh.size} devices.\n{trainer.report(state)}")
    for step in range(done + 1, options.steps + 1):
        state, loss = trainer.step(state, *map(split, batch_at(step, options)))
        # Waiting for each step brings a lost peer to light at once.
        error = float(loss) ** 0.5
        if step % options.every == 0 or step == options.steps:
            say(f"step {step}: ratings are off by {error:.3f}")
            if manager:
                checkpoint = trainer.params(state), trainer.opt_state(state)
                manager.save(step, args=ocp.args.StandardSave(checkpoint))
    if manager:
        manager.close()
    return trainer, state


def recommend(trainer, state, options):
    """Score a batch that training never saw, and rank some of its items for one of its users."""
    users, items, ratings = batch_at(0, options)
    error = float(trainer.evaluate(state, loss_fn, users, items, ratings)) ** 0.5
    say(f"New ratings are off by {error:.3f}; guessing their mean is off by {ratings.std():.3f}.")
    user, candidates = np.bincount(users).argmax(), np.unique(items)
    taste = np.asarray(trainer.rows(state, user, "users"))
    styles = np.asarray(trainer.rows(state, candidates, "items"))
    for item in candidates[np.argsort(-styles @ taste)[:3]]:
        say(f"For user {user}: item {item}, which they would rate {true_ratings(user, item):.1f}")


def say(text):
    if jax.process_index() == 0:
        print(text, flush=True)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--users", type=int, default=5000 * GRAIN)
    parser.add_argument("--items", type=int, default=500 * GRAIN)
    parser.add_argument("--batch", type=int, default=20 * GRAIN)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--every", type=int, default=200, help="steps between checkpoints")
    parser.add_argument("--checkpoints", type=Path, help="a folder that all processes can reach")
    processes.add_arguments(parser)
    options = parser.parse_args(arguments)
    for name in ("users", "items", "batch", "every", "processes", "devices"):
        if getattr(options, name) < 1:
            parser.error(f"--{name} must be 1 or more.")
    if options.process_id is not None and options.coordinator is None:
        # Each host would train alone, and all would write to the same checkpoints.
        parser.error("--process-id needs --coordinator, the HOST:PORT of process 0.")
    return options


def main(arguments):
    options = parse(arguments)
    if options.coordinator is None:
        processes.run("examples.recommender", arguments, options.processes)
    else:
        processes.join(options)
        recommend(*train(options), options)


if __name__ == "__main__":
    main(sys.argv[1:])
