"""An Adam step on a large table: dense, through `sparse.Trainer`, and lazy as in torch."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from jaxgraph import optim, sparse

from ..sparse import BATCH, OPTIMIZERS, WIDTH, loss_fn, new_table, own_loop, zipf_batches
from ..sparse import Loop as StepLoop
from .rows import Program, Row, Setting, Trial

ADAM = OPTIMIZERS["adam"]
LAZY = "lazy"  # Rows that a batch does not name stand still, so the result is not dense Adam's.
TOLERANCE = 0.02
BATCH_SHAPES = jax.ShapeDtypeStruct((BATCH,), "int32"), jax.ShapeDtypeStruct((BATCH, WIDTH), "f4")


def table_rows(setting: Setting) -> int:
    return 10_000_000 if setting.is_full else 100_000


def group(setting: Setting) -> str:
    return f"Adam on {table_rows(setting):,} x {WIDTH}, {BATCH:,} ids"


@cache
def batches(setting: Setting) -> tuple[np.ndarray, np.ndarray]:
    return zipf_batches(table_rows(setting), count=256 if setting.is_full else 4)


def trial(setting: Setting, loop: Any, read: Callable[[np.ndarray], Any], is_dense: bool) -> Trial:
    """Checks how the first batch's rows have moved after a few steps, in which most lay idle."""
    ids = batches(setting)[0][0]
    before, loop.run = np.asarray(read(ids)), 3
    loop()
    values = {"the change of the rows": np.asarray(read(ids)) - before}
    if is_dense or not setting.is_full:
        return Trial(values, loop, loop.run, warmup=int(setting.is_full))
    # A thousand steps reach the steady state, with warm moments and long idle spells.
    loop.run = 40
    return Trial(values, loop, loop.run, warmup=25)


def optax_row(setting: Setting, name: str, tx: Any, value_and_grad: Any, kind: str) -> Row:
    def make(rows: int) -> Any:
        return own_loop(tx, value_and_grad, rows, batches(setting), run=1)

    def program() -> Program:
        table = jax.eval_shape(partial(new_table, table_rows(setting)))
        state = table, jax.eval_shape(tx.init, table)
        return Program(make(1000).step, (state, *BATCH_SHAPES), donated=(0,))

    def start(step: Any) -> Trial:
        loop = make(table_rows(setting))
        loop.step = step
        return trial(setting, loop, lambda ids: loop.state[0][ids], is_dense=kind != LAZY)

    return Row(group(setting), name, start, program, kind, TOLERANCE)


def trainer_row(setting: Setting) -> Row:
    trainer, table = sparse.Trainer(loss_fn, ADAM), partial(new_table, table_rows(setting))

    def program() -> Program:
        state = jax.eval_shape(trainer.init, jax.eval_shape(table), *BATCH_SHAPES)
        return Program(trainer.step, (state, *BATCH_SHAPES), donated=(0,))

    def start(_: Any) -> Trial:
        """Calls `trainer.step` itself, whose dispatch is a large part of a step on a GPU."""
        ids, targets = batches(setting)
        loop = StepLoop(trainer.step, trainer.init(table(), ids[0], targets), (ids, targets))
        if not (report := trainer.report(loop.state)).sparse:
            raise RuntimeError(f"The trainer chose dense updates: {report}")
        return trial(setting, loop, lambda ids: trainer.rows(loop.state, ids), is_dense=False)

    return Row(group(setting), "sparse.Trainer", start, program, tolerance=TOLERANCE)


def rows(setting: Setting) -> Iterator[Row]:
    yield optax_row(setting, "dense optax", ADAM, jax.value_and_grad, kind="")
    yield trainer_row(setting)
    yield optax_row(setting, "optim.lazy", optim.lazy(ADAM), sparse.value_and_grad, kind=LAZY)
