import contextlib
from typing import Literal
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph.partition import Backend, Decline, by_groups, by_op, split
from tests import conformance

X = jnp.array([0.3, 0.0, -1.0])


def chain(x):
    return jnp.cos(jnp.tanh(lax.sort(jnp.exp(x))))


def reasons(graph):
    return {note.node.op: note.message for note in graph.notes if note.node}


def opaque(region):
    """A lowering whose own derivative must never be asked for."""
    if any(node.op == "io_callback" for node in region.nodes):
        return region  # It has no derivative, and custom_jvp may not hold it.

    @jax.custom_jvp
    def call(*inputs):
        return region(*inputs)

    call.defjvp(lambda *_: pytest.fail("the lowering was differentiated"))
    return call


WAYS = {
    "whole": {"backend": Backend("b", lambda node: True)},
    "in bodies, by edge": {
        "backend": Backend(
            "b", lambda n: not n.bodies and n.op not in ("mul", "sin"), connected=True
        ),
        "dedup_subgraph": False,
    },
    "lowered": {"backend": Backend("b", lambda node: not node.bodies, lower=opaque)},
}


@pytest.mark.parametrize(
    ("name", "way"),
    [
        pytest.param(name, way, marks=[pytest.mark.thorough] * (row % len(WAYS) != column))
        for row, name in enumerate(conformance.NAMES)
        for column, way in enumerate(WAYS)
    ],
)
def test_awkward_programs(name, way):
    conformance.check_backend(name, **WAYS[way])


def test_regions_form_in_every_kind_of_body():
    def fn(x):
        x = lax.scan(lambda c, _: (jnp.sin(c), None), x, length=2)[0]
        x = lax.while_loop(lambda c: jnp.sin(c[0]) < 0.5, lambda c: jnp.sin(c) + 0.2, x)
        return jax.checkpoint(jnp.sin)(lax.cond(x[0] > 0, jnp.sin, jnp.cos, x))

    fast = jg.optimize_for(fn, Backend("b", by_op("sin")))
    jg.verify(fn, fast, X)
    assert [region.name for region in fast.graph(X).regions] == [f"b_{i}" for i in range(5)]


def test_every_node_left_out_has_its_reason():
    def select(node):
        return Decline("it is slow") if node.op == "sort" else True

    graph = jg.trace(chain, X)
    assert reasons(split(Backend("b", select, min_size=2))(graph)) == {
        "sort": "left out by backend 'b': unsupported, as it is slow.",
        "exp": "left out by backend 'b': too small, with 1 node and min_size=2.",
    }
    for verdict, ending in [(False, "review."), ([], "review."), (Decline("no"), "review: no.")]:
        result = split(Backend("b", select, review=lambda region, v=verdict: v))(graph)
        assert not result.regions and reasons(result)["cos"].endswith(f"rejected on {ending}")
    result = split(Backend("b", select, lower=lambda region: Decline("no")))(graph)
    assert reasons(result)["cos"].endswith("rejected when lowering: no.")
    result = split(Backend("b", by_groups(lambda g: [g.nodes[::2]])))(graph)
    assert "cycle along exp at test_backends.py" in reasons(result)["tanh"]


def test_what_review_keeps_is_checked_for_size():
    backend = Backend("b", lambda n: True, review=lambda r: r.nodes[:1], min_size=2)
    assert "too small" in reasons(split(backend)(jg.trace(chain, X)))["exp"]


def test_annotating_makes_no_region_and_a_later_pass_can_select_on_it():
    mark = Backend("mark", by_op("exp", "cos"), annotate=lambda region: {"__part__": region.name})
    graph = split(mark)(jg.trace(chain, X))
    assert not graph.regions
    assert [node.attrs.get("part") for node in graph.nodes] == ["mark_0", None, None, "mark_1"]
    fast = jg.optimize_for(chain, [mark, Backend("take", lambda node: "part" in node.attrs)])
    assert len(fast.graph(X).regions) == 2
    jg.verify(chain, fast, X)


def test_options_go_to_the_functions_that_name_them():
    def select(node, *, op):
        return node.op == op

    def lower(region, mode: Literal["same", "twice"] = "same"):
        return lambda x: region(x)[0] * (2 if mode == "twice" else 1)

    seen = []
    backend = Backend("b", select, lower=lower, passes=[lambda g, **kw: seen.append(kw) or g])
    fast = jg.optimize_for(chain, backend, op="cos", mode="twice")
    np.testing.assert_allclose(fast(X), chain(X) * 2)
    assert seen == [{"op": "cos", "mode": "twice"}]
    with pytest.raises(jg.GraphError, match="Pass op="):
        split(backend)
    with pytest.raises(jg.GraphError, match="Did you mean 'twice'"):
        split(backend, op="cos", mode="twise")


def test_derivatives_come_from_the_original_unless_the_backend_says_otherwise():
    def gradient(**settings):
        backend = Backend("b", by_op("sin"), lower=lambda region: jnp.exp, **settings)
        return jax.grad(jg.optimize_for(jnp.sin, backend))(1.0)

    np.testing.assert_allclose(gradient(), np.cos(1), rtol=1e-6)
    np.testing.assert_allclose(gradient(differentiable=True), np.e, rtol=1e-6)


@contextlib.contextmanager
def all_lowered(fn):
    """`fn` with every node taken. The block must cause a lowering."""
    lower = mock.Mock(side_effect=opaque)
    yield jg.optimize_for(fn, Backend("b", lambda node: True, lower=lambda region: lower(region)))
    lower.assert_called()


@pytest.mark.parametrize(
    "use",
    [
        jax.hessian,
        lambda f: jax.grad(jax.checkpoint(f)),
        lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, -x])),
        lambda f: jax.grad(lambda x: jax.vmap(jax.vmap(f), 1)(jnp.tile(x, (2, 2, 1))).sum()),
        lambda f: jax.grad(lambda x: lax.scan(lambda c, _: (c * f(c), None), x, length=2)[0].sum()),
    ],
)
def test_a_lowering_composes(use):
    def fn(x):
        return (jax.nn.relu(x) * jnp.sin(x + X)).sum()

    with all_lowered(fn) as fast:
        jg.verify(jax.jit(use(fn)), jax.jit(use(fast)), X)


def test_a_lowering_keeps_zero_tangents_symbolic():
    def loss(f):
        return lambda x: sum(jnp.sqrt(y).sum() for y in f(x))

    def fn(x):
        return x * x + 1, lax.stop_gradient(x * x)

    with all_lowered(fn) as fast:
        jg.verify(jax.jacfwd(loss(fn)), jax.jacfwd(loss(fast)), X)


def test_a_linear_lowering_can_be_transposed():
    def fn(x):
        return jnp.cumsum(x * X)

    with all_lowered(fn) as fast:
        jg.verify(jax.linear_transpose(fn, X), jax.linear_transpose(fast, X), X)


def test_vmap_keeps_unmapped_outputs_and_named_axes():
    def fn(x, y):
        return x * lax.psum(x, "i"), y * 2

    def use(f):
        return jax.vmap(f, (0, None), (0, None), axis_name="i")

    with all_lowered(fn) as fast:
        jg.verify(use(fn), use(fast), X, X)


def test_a_callback_that_is_a_whole_loop_body_runs_every_time():
    def lower(region):
        return lambda *xs: jax.pure_callback(lambda *xs: tuple(map(np.sin, xs)), xs, *xs)

    def fn(x):
        step = lambda c: (jnp.sin(c[0]), jnp.sin(c[1]))  # noqa: E731
        return lax.while_loop(lambda c: c[0] > 0.5, step, (jnp.float32(1), x))

    fast = jg.optimize_for(fn, Backend("b", by_op("sin"), lower=lower))
    assert "callback" in jax.jit(fast).lower(X).as_text()
    jg.verify(fn, fast, X)


def test_a_transfer_stays_outside_regions():
    device = jax.devices()[1]
    fast = jg.optimize_for(
        lambda x: jax.device_put(x + 1, device) * 2, Backend("b", lambda n: True)
    )
    assert fast(X).devices() == {device}
    assert "transfer" in reasons(fast.graph(X))["device_put"]


def test_a_misspelt_op_gets_a_note():
    with pytest.warns(UserWarning, match="no primitive"):
        select = by_op("tahn", "dot_generl", "abs")
    notes = split(Backend("b", select))(jg.trace(chain, X)).notes
    present = "This graph has cos, exp, sort, tanh."
    assert [str(note) for note in notes[:3]] == [
        f"by_op('abs') matches no node. {present}",
        f"by_op('dot_generl') matches no node. Did you mean 'dot_general'? {present}",
        "by_op('tahn') matches no node. Did you mean 'tanh'?",
    ]


@pytest.mark.parametrize(
    ("backend", "options", "message"),
    [
        (lambda: "OpenVino", {}, r"test_backends.py:\d+ .*Did you mean 'openvino'"),
        (lambda: by_op("sin"), {}, "partition.Backend"),
        (lambda: Backend("b", by_op("exp")), {"dedup": False}, "Did you mean 'dedup_subgraph'"),
        (lambda: Backend("b"), {}, "selects nothing"),
        (lambda: Backend("b", "exp"), {}, "by_op"),
        (lambda: Backend("b", by_op(["exp"])), {}, "separate strings"),
        (lambda: Backend("b", by_op("exp"), min_size=0), {}, "1 or more"),
        (lambda: Backend("b", by_op("exp"), review=lambda r: None), {}, "returned None"),
        (lambda: Backend("b", by_op("exp"), review=lambda r: ["exp"]), {}, "region.nodes"),
        (lambda: Backend("b", by_groups(lambda g: g.nodes)), {}, "list of nodes"),
        (
            lambda: Backend("mine", by_op("exp"), lower=lambda r: jnp.sum),
            {},
            r"region 'mine_0' of backend 'mine'.*returns \(float32\[\]\).*\(float32\[3\]\)",
        ),
    ],
)
def test_bad_input(backend, options, message):
    with pytest.raises(jg.GraphError, match=message):
        jg.optimize_for(chain, backend(), **options)(X)
