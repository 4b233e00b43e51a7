"""Corner pooling as the partitioner sees it."""

import jax
import jax.numpy as jnp

import jaxgraph as jg
from jaxgraph import ops, partition

from .oracle import assert_same, derivatives, tied

BACKEND = partition.Backend("b", select=partition.by_op("corner_pool"))


@jax.jit
def head(x):
    return 2 * ops.top_left_pool(jnp.abs(x), x * x, "CHW", ties="last")


def test_a_backend_selects_each_pooling_as_one_node():
    x, _ = tied((2, 5, 4))
    graph = partition.split(BACKEND)(jg.trace(head, x))
    found = [(n.op, n.params["direction"]) for region in graph.regions for n in region.nodes]
    assert found == [("corner_pool", "top"), ("corner_pool", "left")]
    assert_same(graph(x), head(x))


def test_partitioning_keeps_the_tie_rule():
    x, weights = tied((2, 5, 4))
    split = jg.optimize_for(head, BACKEND)
    assert split.graph(x).regions
    assert_same(derivatives(split, x, weights), derivatives(head, x, weights))
