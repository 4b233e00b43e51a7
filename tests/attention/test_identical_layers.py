"""Identical layers share their planning, and layers that differ in any way do not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph as jg
from jaxgraph.passes._attention import planner
from tests.backends.checks import agree, equations, normal, with_gradient

from .checks import attend, blocked

X = normal(8, 4)


def masked(x, mask, scale=1.0, fill=-1e9):
    return attend(x, x, x, lambda s: jnp.where(mask, s * scale, fill))


def calls_of(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


def test_they_are_proved_causal_and_traced_once_and_keep_their_own_scopes(monkeypatch):
    def model(x):
        for depth in range(3):
            with jax.named_scope(f"layer{depth}"), jg.annotate(__depth__=depth):
                x = masked(x, np.tri(8, dtype=bool))
        return x

    proofs = calls_of(monkeypatch, planner, "StandardAttention")
    graph = blocked(model, 2).graph(X)
    assert ["skips most" in note.message for note in graph.notes] == [True] * 3
    calls = [node for node in jg.trace(graph, X).walk() if node.op == "jaxgraph_call"]
    assert len(proofs) == len({id(node.params["reference"]) for node in calls}) == 1
    assert [node.attrs["depth"] for node in calls] == [0, 1, 2]
    scopes = {str(eqn.source_info.name_stack).split("/")[0] for eqn in equations(graph, X)}
    assert scopes >= {"layer0", "layer1", "layer2"}


def test_layers_that_share_a_mask_from_outside_their_scopes(monkeypatch):
    def model(x):
        mask = x[:, :1] < x[:, 0]
        for depth in range(3):
            with jax.named_scope(f"layer{depth}"):
                x = masked(x, mask)
        with jg.annotate(lr_mult=2):
            return masked(x, mask)

    proofs = calls_of(monkeypatch, planner, "StandardAttention")
    graph = blocked(model, 2).graph(X)
    assert len(graph.regions) == 4 and len(proofs) == 1
    comparisons = [node for region in graph.regions for node in region.nodes if node.op == "lt"]
    assert [dict(node.attrs) for node in comparisons] == [{}] * 4


def test_each_mask_is_proved_by_its_own_values():
    def model(x):
        masks = [np.tri(8, k=k, dtype=bool) for k in (0, 1)]
        masks += [jnp.arange(8)[:, None] + k >= jnp.arange(8) for k in (0, 1)]
        return [masked(x, mask) for mask in masks]

    notes = blocked(model, 2).graph(X).notes
    assert ["skips most" in note.message for note in notes] == [True, False] * 2


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, i: attend(x, x, x, lambda s: s * (1.0 + i)),
        lambda x, i: attend(x, x, x, lambda s: jnp.tanh(1 / (s * s * [0.0, -0.0][i])) * s),
        lambda x, i: attend(x, x, x, lambda s: s ** (2 + i) / 9),
        lambda x, i: jax.nn.softmax(x @ (y := x + 1).T) @ [x, y][i],
        lambda x, i: attend(x, x, x, lambda s: s * jnp.expand_dims(x[:, 0], i)),
    ],
    ids=["literal", "sign of zero", "parameter", "operand", "axis"],
)
def test_layers_that_differ(layer):
    def model(x):
        return [layer(x, i) for i in range(2)]

    fast = blocked(model, 4)
    assert len(fast.graph(X).regions) == 2
    agree(model, fast, X)


def test_gradients_through_a_shared_replacement():
    def model(x, biases):
        for depth, bias in enumerate(biases):
            with jax.named_scope(f"layer{depth}"):
                x = attend(x, x, x, bias.__add__)
        return x

    fast, args = blocked(model, 4), (X, normal(2, 8))
    assert len(fast.graph(*args).regions) == 2
    agree(model, fast, *args, use=with_gradient)
