"""The parts of `Backend` that the bundled rewriting backends rely on."""

import jax
import jax.numpy as jnp
import pytest

import jaxgraph as jg
from jaxgraph import partition

X = jnp.arange(3.0)


def test_a_quiet_backend_notes_only_what_it_declines():
    def select(node):
        return partition.Decline("it is a cosine") if node.op == "cos" else node.op == "sin"

    backend = partition.Backend("mine", select, quiet=True)
    graph = jg.optimize_for(lambda x: -jnp.cos(jnp.sin(x)), backend).graph(X)
    assert [note.node.op for note in graph.notes] == ["cos"]


def test_a_pass_may_ask_for_dedup_subgraph():
    seen = []

    def named(graph, *, dedup_subgraph):
        seen.append(dedup_subgraph)
        return graph

    def unnamed(graph, **options):
        seen.append(options)
        return graph

    jg.optimize_for(jnp.sin, [named, unnamed], dedup_subgraph=False, size=2).graph(X)
    assert seen == [False, {"size": 2}]


def test_lower_for_grad_is_asked_once_and_only_for_a_derivative():
    asked = []

    def lower_for_grad(region, varying, *, factor):
        asked.append(varying)
        return lambda w, x, y: factor * w * x * y

    backend = partition.Backend(
        "mine", partition.by_op("mul"), lower=lambda region: region, lower_for_grad=lower_for_grad
    )
    fast = jg.optimize_for(lambda x, y: (X * x * y).sum(), backend, factor=10)
    assert fast(X, X) == 9 and not asked
    for gradient in (jax.grad(fast, 1), jax.jit(jax.grad(fast, 1))):
        assert gradient(X, X).tolist() == [0, 10, 40]
    assert asked == [[False, False, True]]


def test_lower_for_grad_needs_a_lowering_to_stand_in_for():
    with pytest.raises(jg.GraphError, match="lower_for_grad stands in for a lower"):
        partition.Backend("mine", partition.by_op("mul"), lower_for_grad=lambda region, _: region)


def test_bfloat16_notes_the_products_in_another_backends_region():
    first = partition.Backend("first", partition.by_op("dot_general"))
    graph = jg.optimize_for(lambda x: x @ x, [first, "bfloat16"]).graph(jnp.eye(3))
    (note,) = graph.notes
    assert note.node.region.backend == "first" and "List 'bfloat16' before" in note.message
