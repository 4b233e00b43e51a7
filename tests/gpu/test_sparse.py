"""A sparse trainer's step, compiled for a card that is absent."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

from benchmarks.absent_gpu import compiled, mesh, on, temporary_bytes
from jaxgraph import sparse

pytestmark = pytest.mark.gpu_compiler


def step_program(tables, ids=4096):
    def loss(tables, ids, targets):
        return sum(jnp.mean((table[ids] - targets) ** 2) for table in tables)

    trainer = sparse.Trainer(loss, optax.adamw(1e-3))
    batch = jax.ShapeDtypeStruct((ids,), "int32"), jax.ShapeDtypeStruct((ids, 64), "float32")
    shapes = [jax.ShapeDtypeStruct((10**7 // tables, 64), "float32")] * tables
    state = jax.eval_shape(trainer.init, shapes, *batch)
    return compiled(trainer.step, *on(mesh(), (state, *batch)), donate_argnums=0)


@pytest.mark.parametrize(("tables", "ids", "most"), [(1, 4096, 31), (4, 16384, 62)])
def test_the_usual_step_has_few_kernels_no_loop_and_no_copy_of_a_table(tables, ids, most):
    program = step_program(tables, ids)
    text = program.as_text()
    usual = text[text.index("\nENTRY") :]
    assert usual.count(" fusion(") <= most
    assert " while(" not in usual
    assert text.count(" while(") == text.count('"known_trip_count"') == 1
    assert not re.search(r"\[10000000,\d+\]\S* copy\(", text)
    assert temporary_bytes(program) < 8 * tables * ids * 64 * 4
