"""The recogniser of softmax. All axes have one size, so that shapes cannot tell them apart."""

import jax.numpy as jnp
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph._analysis import index
from jaxgraph._analysis.softmax import match_softmax
from tests.backends.checks import normal, notes

from .checks import attend, blocked

X = normal(8, 8)


def spelled(top=lambda x: x.max(1, keepdims=True), total=lambda e: e.sum(1, keepdims=True)):
    return lambda x: (e := jnp.exp(x - top(x))) / total(e)


def match(function):
    graph = jg.trace(function, X)
    softmax = match_softmax(index(graph), graph.nodes[-1])
    assert softmax is None or softmax.logits is graph.inputs[0]
    return softmax


@pytest.mark.parametrize(
    ("function", "axes"),
    [
        (spelled(), (1,)),
        (spelled(lambda x: x.max(0), lambda e: e.sum(0)), (0,)),
        (spelled(jnp.max, jnp.sum), (0, 1)),
        (spelled(lambda x: lax.stop_gradient(x.max(1, initial=-jnp.inf)[:, None])), (1,)),
        (spelled(total=lambda e: e.sum(1).reshape(8, 1)), (1,)),
        (spelled(total=lambda e: e.sum(1)), None),
        (spelled(total=lambda e: e.T.sum(1, keepdims=True)), None),
        (spelled(top=lambda x: x.max(1, keepdims=True).T), None),
        (spelled(top=lambda x: x.max(0)[:, None]), None),
        (spelled(total=lambda e: e.sum(1, keepdims=True)[::-1]), None),
    ],
)
def test_it_names_the_axes_only_if_they_line_up(function, axes):
    assert getattr(match(function), "axes", None) == axes


@pytest.mark.parametrize(
    "function",
    [
        spelled(total=lambda e: lax.stop_gradient(e.sum(1, keepdims=True))),
        spelled(total=lambda e: (2 * e).sum(1, keepdims=True)),
        spelled(top=lambda x: x.max(1, keepdims=True, initial=0)),
        spelled(total=lambda e: e.sum(1, keepdims=True).astype("float16").astype(e.dtype)),
        spelled(top=lambda x: jnp.sin(x).max(1, keepdims=True)),
    ],
)
def test_what_is_no_softmax(function):
    assert match(function) is None


@pytest.mark.parametrize(
    ("softmax", "is_plain"),
    [
        (lambda s: spelled()(s.T[None])[0].T, True),
        (spelled(lambda s: s.T.max(0)[:, None], lambda e: e.T.sum(0)[:, None]), True),
        (spelled(top=lambda s: s.max(1, keepdims=True, initial=0)), False),
    ],
)
def test_attention_follows_the_axes_through_views(softmax, is_plain):
    def model(x):
        return attend(x, x, x, lambda s: jnp.where(jnp.tri(8, dtype=bool), s, -1e9), softmax)

    report = notes(blocked(model, 2).graph(X))
    assert "at a time" in report and ("skips most" in report) == is_plain
