"""Meshes over the four CPU devices, and sharded runs to compare with `dense_run`."""

import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxgraph import sparse

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def make_mesh(*kinds, devices=4):
    """One axis, x, or two, x and y."""
    shape = (devices,) if len(kinds) == 1 else (2, 2)
    grid = np.array(jax.devices()[: math.prod(shape)]).reshape(shape)
    return Mesh(grid, ("x", "y")[: len(kinds)], axis_types=kinds)


def place(tree, mesh, spec):
    return jax.device_put(tree, NamedSharding(mesh, spec))


def sharded_run(loss, tx, params, batches, batch_sharding=None, opt_state=None):
    """The trainer, its last state, and what `dense_run` returns."""
    steps = list(zip(*batches, strict=True))
    steps = jax.device_put(steps, batch_sharding) if batch_sharding else steps
    trainer, losses = sparse.Trainer(loss, tx), []
    state = trainer.init(params, *steps[0], opt_state=opt_state)
    for batch in steps:
        state, value = trainer.step(state, *batch)
        losses.append(np.asarray(value))
    return trainer, state, (trainer.params(state), trainer.opt_state(state), np.array(losses))


def is_sharded_as(array, spec):
    return array.sharding.is_equivalent_to(NamedSharding(array.sharding.mesh, spec), array.ndim)


def holds_whole(compiled, rows):
    """Whether any array in a device's program has an axis as long as the table."""
    return bool(re.search(rf"\[(\d+,)*{rows}[,\]]", re.sub(r'".*', "", compiled.as_text())))
