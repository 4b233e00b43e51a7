"""The channels_last backend."""

from functools import partial

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import check_jaxpr

import jaxgraph as jg
from jaxgraph import partition
from jaxgraph.passes._channels_last.orders import stored, through_reshape

from .checks import agree, conv, named, normal, notes, with_gradient

X, W = normal(2, 4, 6, 5), normal(4, 4, 3, 3) / 6


def moved(fn):
    return jg.optimize_for(fn, "channels_last")


def is_channels_last(fn, *args):
    numbers = [eqn.params["dimension_numbers"] for eqn in named("conv_general_dilated", fn, *args)]
    return numbers and all(n.lhs_spec[1] == n.out_spec[1] == len(n.lhs_spec) - 1 for n in numbers)


def window(x, start, op, padding="SAME"):
    return lax.reduce_window(x, start, op, (1, 1, 3, 2), (1, 1, 2, 1), padding)


def normalised(h, axes):
    return (h - h.mean(axes, keepdims=True)) * lax.rsqrt(h.var(axes, keepdims=True) + 1e-5)


@jax.custom_vjp
def straight_through(h):
    return jnp.round(h)


straight_through.defvjp(lambda h: (jnp.round(h), h), lambda h, g: (g * (h > 0),))


@jax.custom_jvp
def rule_mixes_channels(h):
    return h * 2


rule_mixes_channels.defjvp(lambda h, t: (h[0] * 2, jnp.cumsum(t[0], 1) * normal(1, 4, 1, 5)))

BETWEEN = {
    "activations": lambda h: jax.nn.relu(h) + jax.nn.gelu(h) * jax.nn.softplus(h).clip(0, 1),
    "pooling": lambda h: window(jax.nn.relu(h), -jnp.inf, lax.max) + window(h, 0.0, lax.add),
    "batch and layer norm": lambda h: normalised(normalised(h, (0, 2, 3)), 1),
    "group norm": lambda h: normalised(h.reshape(2, 2, 2, 6, 5), (2, 3, 4)).reshape(h.shape),
    "excitation": lambda h: h * jax.nn.sigmoid(h.mean((2, 3)) @ normal(4, 4))[..., None, None],
    "padding": lambda h: jnp.pad(
        jnp.pad(h, ((0, 0), (0, 0), (1, 0), (0, 2)), "reflect"), ((1, 0), (0, 0), (0, 1), (2, 0))
    ),
    "split and join": lambda h: jnp.concatenate(jnp.split(h, [1], 1)[::-1], 1)[:, :, 1::2, ::-1],
    "shuffle": lambda h: h.reshape(2, 2, 2, 6, 5).swapaxes(1, 2).reshape(h.shape),
    "repeat": lambda h: jnp.tile(h.repeat(2, 2), (1, 1, 1, 2)),
    "resize": lambda h: jax.image.resize(h, (2, 4, 9, 7), "nearest"),
    "dense on channels": lambda h: (
        h + (h.transpose(0, 2, 3, 1) @ normal(4, 4)).transpose(0, 3, 1, 2)
    ),
    "softmax": lambda h: jax.nn.softmax(h, 1) + h.argmax(1)[:, None] + h.cumsum(2),
    "dynamic": lambda h: lax.dynamic_update_slice(
        h, lax.dynamic_slice(h, (0, 1, 2, 0), (2, 2, 3, 4)), (0, 2, 0, 1)
    ),
    "custom_vjp": straight_through,
    "custom_jvp": rule_mixes_channels,
}


@pytest.mark.parametrize("name", BETWEEN)
def test_one_region_that_transposes_only_at_its_edges(name):
    def fn(x):
        return conv(BETWEEN[name](conv(x, W)), W)

    fast = moved(fn)
    graph = fast.graph(X)
    check_jaxpr(graph.jaxpr.jaxpr)
    assert [region.backend for region in graph.regions] == ["channels_last"]
    assert is_channels_last(fast, X) and not graph.notes
    transposes = [e for e in named("transpose", fast, X) if e.outvars[0].aval.size >= X.size / 2]
    assert len(transposes) == 2 + (name == "shuffle")  # Its channels do change places.
    agree(fn, fast, X, use=with_gradient)


def test_every_kind_of_convolution():
    def fn(x, w, line):
        h = conv(x, w[:, :2], 2, feature_group_count=2)
        h = conv(h, w[:, :1], rhs_dilation=(2, 1), feature_group_count=4)
        h = lax.conv_transpose(h, w, (2, 2), "SAME", dimension_numbers=("NCHW", "OIHW", "NCHW"))
        volume = conv(h[..., None], w[..., None], batch_group_count=2)
        return volume, conv(h.reshape(2, 4, -1), line)

    args = X, W, normal(3, 4, 2)
    assert is_channels_last(moved(fn), *args)
    agree(fn, moved(fn), *args, use=with_gradient)


def block(x, w):
    return jax.nn.relu(x + conv(jax.nn.relu(conv(x, w)), w))


@pytest.mark.parametrize(
    "use",
    [
        lambda f: lambda x, w: jax.jvp(f, (x, w), (x + 1, w)),
        lambda f: lambda x, w: jax.vmap(f, (0, 0))(jnp.stack([x, -x]), jnp.stack([w, 2 * w])),
        lambda f: jax.grad(
            lambda x, w: (jax.grad(lambda x: (f(x, w) ** 2).sum())(x) ** 2).sum(), 1
        ),
        lambda f: lambda x, w: with_gradient(f)(x * 0, w),  # relu has the slope 0 at 0
    ],
    ids=["jvp", "vmap", "second order", "at zero"],
)
def test_transformations(use):
    assert is_channels_last(moved(block), X, W)
    agree(block, moved(block), X, W, use=use)


def test_a_whole_training_step_keeps_its_kernels_in_their_order():
    def step(x, w):
        return w - 0.1 * jax.grad(lambda w: window(block(x, w), -jnp.inf, lax.max).sum())(w)

    (region,) = moved(step).graph(X, W).regions
    assert "select_and_scatter_add" in {node.op for node in region.nodes}
    assert "sub" not in {node.op for node in region.nodes}
    agree(step, moved(step), X, W)


def test_bodies_of_loops_and_checkpoints():
    def fn(x, ws):
        h, _ = lax.scan(lambda h, w: (block(h, w), None), x, ws)
        return jax.checkpoint(block)(h, W)

    args = X, np.stack([W, -W])
    assert len(moved(fn).graph(*args).regions) == 2 and is_channels_last(moved(fn), *args)
    agree(fn, moved(fn), *args, use=with_gradient)


def test_frozen_kernels_are_transposed_beforehand():
    kernel = jnp.asarray(normal(3, 3, 4, 4))

    def fn(x):
        return conv(conv(x, jnp.flip(kernel, 0).transpose(3, 2, 0, 1)), W)

    assert len(named("transpose", moved(fn), X)) == 2 and not named("rev", moved(fn), X)
    jg.verify(jax.jit(fn), moved(fn), X)


def test_ties_in_a_pool_go_to_the_same_place_after_a_transpose():
    def tied(x):
        h = conv(x, W)
        return window((h - lax.stop_gradient(h - (h > 0))).swapaxes(2, 3), -jnp.inf, lax.max)

    assert "reduce_window_max at" in notes(moved(tied).graph(X))
    agree(tied, moved(tied), X, use=with_gradient)


def test_equinox_and_haiku():
    nn, key = eqx.nn, jax.random.key(0)

    def build():
        layers = [nn.Conv2d(4, 4, 3, padding=1, groups=2, key=key), nn.GroupNorm(2, 4)]
        layers += [
            nn.Lambda(jax.nn.relu),
            nn.MaxPool2d(2, 1),
            nn.ConvTranspose2d(4, 2, 2, 2, key=key),
        ]
        return nn.Sequential([*layers, nn.AvgPool2d(2, 2), nn.Conv2d(2, 3, 1, key=key)])

    def haiku(x):
        h = hk.Conv2D(4, 3, data_format="NCHW")(x)
        h = hk.InstanceNorm(True, True, data_format="NCHW")(h)
        return hk.Conv2DTranspose(2, 3, 2, data_format="NCHW")(jax.nn.silu(h))

    def filled(make):
        def fill(x):
            return normal(*x.shape) if isinstance(x, jax.ShapeDtypeStruct) else x

        return jax.tree.map(fill, eqx.filter_eval_shape(make))

    model = hk.without_apply_rng(hk.transform(haiku))
    for fn in (jax.vmap(filled(build)), partial(model.apply, filled(lambda: model.init(key, X)))):
        graph = moved(fn).graph(X)
        assert len(graph.regions) == 1 and not graph.notes and is_channels_last(moved(fn), X)
        agree(fn, moved(fn), X, use=with_gradient)


def test_a_node_that_needs_the_original_order_splits_the_region_with_a_note():
    seen = []

    def fn(x):
        h = conv(x, W)
        jax.debug.callback(lambda h: seen.append(np.array(h)), h)
        return conv(jnp.sort(h, 1) + h, W)

    graph = moved(fn).graph(X)
    assert len(graph.regions) == 2
    assert "sort at test_channels_last.py" in notes(graph) and "transposed back" in notes(graph)
    agree(fn, moved(fn), X)
    jax.effects_barrier()
    np.testing.assert_allclose(*seen, atol=1e-5)


def test_notes_on_what_is_left_alone():
    layout = ("NHWC", "HWIO", "NHWC")
    last = moved(lambda x: conv(x, normal(3, 3, 5, 2), dimension_numbers=layout)).graph(X)
    assert not last.regions and "found no channels-first convolution" in notes(last)

    first = partition.Backend("first", partition.by_op("conv_general_dilated"))
    late = jg.optimize_for(block, [first, "channels_last"]).graph(X, W)
    assert "List 'channels_last' before 'first'" in notes(late)

    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 6, 5"), jnp.float32)
    assert "symbolic shape" in notes(moved(block).graph(images, W))


def test_any_reshape_in_any_order():
    rng = np.random.default_rng(0)
    shapes = [(2, 3, 4), (6, 4), (2, 12), (1, 2, 3, 1, 2, 2), (4, 6), (24, 1), (3, 2, 4), (2, 6, 2)]
    for old in shapes:
        for new in shapes:
            x = np.arange(24).reshape(old)
            operand, result = through_reshape(old, new, tuple(rng.permutation(len(old))))
            actual = x.transpose(operand).reshape(stored(new, result))
            np.testing.assert_array_equal(actual, x.reshape(new).transpose(result))
