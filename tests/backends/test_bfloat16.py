"""The bfloat16 backend."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import check_jaxpr
from jax.sharding import PartitionSpec

import jaxgraph as jg
from jaxgraph import partition

from .checks import agree, conv, named, normal, notes, with_gradient

X, W = normal(6, 8), normal(8, 8) / 3
IMAGES, KERNEL = normal(2, 4, 7, 6), normal(4, 4, 3, 3) / 6


def rounded(fn):
    return jg.optimize_for(fn, "bfloat16")


def products(fn, *args, platform="cpu"):
    """The kind, operand types and result type of each product that the platform is given."""
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    tensor = r"tensor<[\dx]*(\w+)>"
    pattern = rf"stablehlo\.(dot_general|convolution).* : \({tensor}, {tensor}\) -> {tensor}"
    return set(re.findall(pattern, text))


ONLY_BF16_DOTS = {("dot_general", "bf16", "bf16", "f32")}


def small_integers(*shape):
    """Exact in bfloat16, so that a product of them must be exact too."""
    return np.round(4 * normal(*shape))


def exact_gradient(fn):
    def run(*args):
        result, pull_back = jax.vjp(fn, *args)
        return result, pull_back(small_integers(*result.shape))

    return run


LAST = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
EXACT = {
    "long sum": (jnp.matmul, (3, 700), (700, 2)),
    "batched": (partial(jnp.einsum, "qbhd,hkbd->bhqk"), (3, 2, 2, 4), (2, 5, 2, 4)),
    "vector": (jnp.matmul, (3, 9), (9,)),
    "strided": (partial(conv, stride=2, **LAST), (2, 7, 6, 3), (3, 2, 3, 4)),
    "patches": (partial(conv, stride=2, padding="VALID"), (2, 3, 7, 6), (4, 3, 2, 2)),
    "pointwise": (partial(conv, stride=2), (2, 3, 5, 4), (4, 3, 1, 1)),
    "grouped": (partial(conv, feature_group_count=2, rhs_dilation=(2,)), (2, 4, 9), (6, 2, 3)),
    "batch groups": (partial(conv, batch_group_count=2), (4, 3, 5), (4, 3, 2)),
    "transposed": (
        partial(conv, padding=((2, 1), (-1, 0)), lhs_dilation=(2, 3)),
        (1, 2, 4, 3),
        (3, 2, 3, 2),
    ),
    "large kernel": (partial(conv, padding="VALID"), (2, 2, 6, 7, 3), (2, 2, 5, 2, 3)),
}


@pytest.mark.parametrize("name", EXACT)
def test_products_and_their_gradients_round_only_their_operands(name):
    fn, *shapes = EXACT[name]
    args = [small_integers(*shape) for shape in shapes]
    fast = rounded(fn)
    assert products(exact_gradient(fast), *args) == ONLY_BF16_DOTS
    assert agree(fn, fast, *args, use=exact_gradient) == 0


def mlp(x, w):
    h = jnp.tanh(x @ w)
    h = (h - h.mean(-1, keepdims=True)) / h.std(-1, keepdims=True)
    return jax.nn.softmax(h @ w.T)


@pytest.mark.parametrize(
    "use",
    [
        with_gradient,
        lambda f: lambda x, w: jax.jvp(f, (x, w), (x + 1, w)),
        lambda f: lambda x, w: jax.vmap(with_gradient(f), (1, None))(jnp.stack([x, -x], 1), w),
        lambda f: jax.hessian(lambda x, w: f(x, w)[0, 0]),
    ],
    ids=["grad", "jvp", "vmap", "hessian"],
)
def test_transformations(use):
    fast = rounded(mlp)
    assert products(use(fast), X, W) == ONLY_BF16_DOTS
    assert agree(mlp, fast, X, W, use=use, rtol=3e-2) > 1e-5


def test_everything_else_stays_in_float32():
    graph = rounded(mlp).graph(X, W)
    check_jaxpr(graph.jaxpr.jaxpr)
    assert [[node.op for node in r.nodes] for r in graph.regions] == [["dot_general"]] * 2
    assert not graph.notes and all(
        v.aval.dtype != "bfloat16" for n in graph.nodes for v in n.outputs
    )
    with jax.disable_jit():
        jg.verify(jnp.matmul, rounded(jnp.matmul), X, W, rtol=2e-2)


def test_an_accelerator_gets_the_convolution_itself():
    run = with_gradient(rounded(conv))
    assert products(run, IMAGES, KERNEL, platform="tpu") == {("convolution", "bf16", "bf16", "f32")}
    assert products(run, IMAGES, KERNEL, platform="cuda") == {("convolution", *["bf16"] * 3)}


def test_frozen_weights_are_rounded_beforehand_in_loops_too():
    w = jnp.asarray(W)

    def fn(x):
        flipped = w.T
        h = lax.fori_loop(0, 2, lambda _, h: jnp.tanh(h @ w.T), x @ flipped)
        return h @ flipped.reshape(16, 4).T.reshape(8, 8)

    *early, _ = sorted(
        named("jaxgraph_call", rounded(fn), X), key=lambda e: e.invars[1].aval.dtype.itemsize
    )
    assert [eqn.invars[1].aval.dtype for eqn in early] == [jnp.bfloat16] * 2
    agree(fn, rounded(fn), X, use=with_gradient, rtol=2e-2)


def test_a_whole_training_step():
    def step(x, w):
        return jax.grad(lambda w: jnp.tanh(conv(jnp.tanh(conv(x, w)), w, 2)).sum())(w)

    assert products(rounded(step), IMAGES, KERNEL) == ONLY_BF16_DOTS
    agree(step, rounded(step), IMAGES, KERNEL, rtol=2e-2)


def test_inside_shard_map():
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))

    def sharded(f):
        return with_gradient(
            jax.shard_map(f, mesh=mesh, in_specs=PartitionSpec("i"), out_specs=PartitionSpec("i"))
        )

    def fn(x):
        return jnp.tanh(conv(x, KERNEL))

    fast = jg.optimize_for(fn, ["channels_last", "bfloat16"])
    assert products(sharded(fast), IMAGES) == ONLY_BF16_DOTS
    agree(fn, fast, IMAGES, use=sharded, rtol=2e-2)


@jax.custom_jvp
def own_rule(x):
    return x @ W


own_rule.defjvp(lambda x, t: (own_rule(*x), t[0]))


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: jnp.matmul(x, W, precision="highest"), "asks for a precision of its own"),
        (lambda x: x.astype(int) @ x.astype(int).T, "multiplies int32 by int32"),
        (lambda x: x[:, :1] @ x[:1], "sums nothing"),
        (lambda x: jnp.einsum("ij,ij->i", x, x), "inner product"),
        (lambda x: conv(x[None], normal(6, 1, 3), feature_group_count=6), "depthwise"),
        (lambda x: conv(x.reshape(1, 1, 48), normal(2, 1, 40)), "more than 32 taps"),
        (own_rule, "out of reach"),
        (jnp.sin, "found no product"),
    ],
)
def test_what_is_left_alone(fn, reason):
    graph = rounded(fn).graph(X)
    assert not graph.regions and reason in notes(graph)


def test_it_reaches_into_channels_last_but_not_into_a_region_of_yours():
    def fn(x):
        h = conv(jax.nn.relu(conv(x, KERNEL)), KERNEL).mean((2, 3))
        with jg.annotate(__keep__=True):
            return h @ normal(4, 3)

    keep = partition.Backend("keep", partition.by_attr("__keep__"), quiet=True)
    fast = jg.optimize_for(fn, [keep, "channels_last", "bfloat16"])
    assert "has 2 regions inside channels_last_0" in notes(fast.graph(IMAGES))
    assert products(fast, IMAGES) == ONLY_BF16_DOTS | {("dot_general", "f32", "f32", "f32")}
    assert all(e.invars[1].aval.dtype == "bfloat16" for e in named("jaxgraph_call", fast, IMAGES))
    agree(fn, fast, IMAGES, rtol=2e-2)


@pytest.mark.parametrize(
    ("spec", "left", "right"),
    [
        ("mk,kn->nm", (128, 96), (96, 160)),
        ("km,kn->mn", (96, 128), (96, 160)),
        ("bmk,kn->bmn", (4, 64, 96), (96, 160)),
        ("bqhd,bkhd->bhqk", (2, 64, 3, 96), (2, 80, 3, 96)),
    ],
)
def test_transposes_beside_products_that_are_large_enough_for_the_cpu_kernel(spec, left, right):
    fn, args = partial(jnp.einsum, spec), (small_integers(*left), small_integers(*right))
    fast = rounded(fn)
    assert fast.graph(*args).regions
    agree(fn, fast, *args, use=exact_gradient, rtol=0)


@pytest.mark.parametrize("taps", [(1, 1), (3, 3), (1, 3), (3, 1)])
def test_transposes_beside_convolutions_that_are_large_enough_for_the_cpu_kernel(taps):
    def fn(x, w):
        return lax.conv(jnp.abs(x.transpose(3, 1, 2, 0)), w, (1, 1), "SAME").transpose(1, 3, 0, 2)

    args = small_integers(12, 64, 10, 2), small_integers(96, 64, *taps)
    fast = rounded(fn)
    assert fast.graph(*args).regions
    agree(fn, fast, *args, use=exact_gradient, rtol=0)
