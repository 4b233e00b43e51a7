"""Features used on one model at once."""

import jax
import jax.numpy as jnp
import pytest

import jaxgraph as jg
from jaxgraph import ops, partition, passes

IMAGES = jax.random.normal(jax.random.key(0), (2, 9, 6, 4))
KERNELS = list(jax.random.normal(jax.random.key(1), (2, 3, 3, 4, 4)) / 6)


def corner_net(kernels, images):
    def conv(x, w):
        return jax.lax.conv_general_dilated(
            x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )

    with jg.annotate(ctx_group="backbone"):
        features = jax.nn.relu(conv(images, kernels[0]))
    with jg.annotate(ctx_group="head"):
        return jnp.tanh(conv(ops.top_left_pool(features, features[::-1]), kernels[1])).sum()


def test_corner_pooling_between_openvino_regions():
    fast = jg.optimize_for(corner_net, "openvino")
    graph = fast.graph(KERNELS, IMAGES)
    assert len(graph.regions) == 2
    assert [note.node.op for note in graph.notes if note.node].count("corner_pool") == 2
    jg.verify(corner_net, jax.jit(fast), KERNELS, IMAGES)
    jg.verify(jax.grad(corner_net), jax.jit(jax.grad(fast)), KERNELS, IMAGES)


@pytest.mark.parametrize("outlined", [False, True])
def test_corner_pooling_in_a_placed_model(outlined):
    first, second = jax.devices("cpu")[:2]
    pools = partition.split(partition.Backend("pools", partition.by_op("corner_pool")))
    place = passes.place({"backbone": first, "head": second})
    placed = jg.transform(corner_net, *[pools] * outlined, place)
    gradients = jax.grad(placed)(*passes.place_arguments(placed, KERNELS, IMAGES))
    assert [g.devices() for g in gradients] == [{first}, {second}]
    jg.verify(jax.grad(corner_net), lambda *_: gradients, KERNELS, IMAGES)


def test_corner_pooling_in_channels_last_under_recomputation():
    def loss(kernel, x):
        for _ in range(9):
            x = jax.nn.relu(jax.lax.conv(x, kernel, (1, 1), "SAME"))
            x = jnp.tanh(ops.corner_pool(x, "left", layout="NCHW"))
        return x.sum()

    args = KERNELS[0].transpose(3, 2, 0, 1), IMAGES.transpose(0, 3, 1, 2)
    lean = jg.optimize_for(loss, ["channels_last", passes.rematerialize()])
    assert lean.graph(*args).regions[0].name == "recompute_0"
    assert "regions inside recompute_0" in lean.graph(*args).report()
    jg.verify(jax.jit(jax.grad(loss)), jax.jit(jax.grad(lean)), *args)
