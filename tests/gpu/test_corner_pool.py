"""Corner pooling, compiled for cards that are absent."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, Mesh

from benchmarks.absent_gpu import compiled, mesh, on, temporary_bytes
from jaxgraph import ops

pytestmark = pytest.mark.gpu_compiler

USUAL = (16, 128, 128, 128)


def maps(shape=USUAL, dtype=jnp.float32, cards=None):
    return on(cards or mesh(), jax.ShapeDtypeStruct(shape, dtype), "data")


def with_gradient(pool):
    return jax.grad(lambda maps: (pool(*maps) ** 2).sum())


def assert_within(program, fusions, mebibytes):
    """Every kernel is a fusion, and no data leaves a card."""
    text = program.as_text()
    assert not re.search(r" (while|copy|custom-call|all-\S+|collective-\S+)\(", text)
    assert text.count(" fusion(") <= fusions
    assert temporary_bytes(program) <= mebibytes * 2**20


@pytest.mark.parametrize(
    ("direction", "layout", "ties", "dtype", "shape"),
    [
        ("top", "NHWC", "first", jnp.float32, USUAL),
        ("right", "NCHW", "last", jnp.bfloat16, USUAL),
        ("left", "NHWC", "last", jnp.float32, (16, 127, 123, 128)),
    ],
)
def test_few_kernels_and_little_memory(direction, layout, ties, dtype, shape):
    pool = partial(ops.corner_pool, direction=direction, layout=layout, ties=ties)
    x, scale = maps(shape, dtype), 1 if dtype == jnp.float32 else 0.6
    assert_within(compiled(pool, x), 3, 16 * scale)
    assert_within(compiled(with_gradient(pool), [x]), 8, 160 * scale)


def test_a_pair_is_added_in_the_kernel_that_finishes_both():
    assert_within(compiled(ops.top_left_pool, maps(), maps()), 5, 32)
    assert_within(compiled(with_gradient(ops.bottom_right_pool), [maps()] * 2), 12, 180)


def test_center_pooling_stores_no_pooled_map():
    assert_within(compiled(ops.center_pool, maps(), maps()), 7, 20)


def test_a_line_eight_times_as_long_takes_two_more_kernels():
    pool = partial(ops.corner_pool, direction="right", layout="NCHW")
    assert_within(compiled(pool, maps((16, 128, 16, 1024))), 5, 18)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_costs_each_card_what_its_share_would(kind):
    cards = Mesh(mesh(8).devices, ("data",), axis_types=(kind,))
    x = maps((8 * USUAL[0], *USUAL[1:]), cards=cards)
    pool = partial(ops.corner_pool, direction="bottom")
    assert_within(compiled(with_gradient(pool), [x]), 8, 160)
