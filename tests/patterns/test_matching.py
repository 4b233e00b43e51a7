"""Spellings that must match, and near misses that must not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph import partition

from .checks import check, firings, miss, normal, same

X, Y, B = normal(4, 4), normal(4, 4, seed=1), normal(4)
DENSE_EXAMPLES = (np.ones((2, 3)), np.ones((3, 5)), np.ones(5))


def dense(x, w, b):
    return x @ w + b


def softmax_by_hand(x):
    e = jnp.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(x, scale, eps):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + eps) * scale


DENSE_SPELLINGS = {
    "plain": dense,
    "vmap": lambda x, w, b: jax.vmap(lambda row: w.T @ row + b)(x),
    "reshaped bias": lambda x, w, b: x @ w + b.reshape(1, -1),
    "commuted einsum": lambda x, w, b: b[None] + jnp.einsum("io,ni->no", w, x),
    "broadcast bias in a jit": jax.jit(
        lambda x, w, b: jnp.dot(x, w) + jnp.broadcast_to(b, (len(x), len(b)))
    ),
}


@pytest.mark.parametrize("sizes", [(4, 4, 4), (2, 3, 5)], ids=str)
@pytest.mark.parametrize("spelling", DENSE_SPELLINGS)
def test_one_dense_pattern_matches_every_spelling(spelling, sizes):
    n, i, o = sizes
    seen = []

    def replacement(x, w, b):
        seen.append((x.shape, w.shape, b.shape))
        return dense(x, w, b)

    rule = jg.Rule("dense", dense, replacement)
    check(DENSE_SPELLINGS[spelling], rule, normal(n, i), normal(i, o, seed=1), normal(o))
    assert seen == [((n, i), (i, o), (o,))]


def test_axes_of_size_one():
    check(DENSE_SPELLINGS["vmap"], same(dense), normal(1, 3), normal(3, 1), normal(1))


def test_a_vmapped_layer_gives_its_weights_transposed():
    def layer(x, w, b):
        return jax.vmap(lambda row: w @ row + b)(x)

    check(layer, same(dense), X, Y, B)
    check(layer, same(dense), normal(2, 3), normal(5, 3), normal(5))


def test_a_scalar_argument_binds_a_literal():
    seen = []
    rule = jg.Rule("add", lambda x, n: x + n, lambda x, n: seen.append(n) or x - (-n))
    check(lambda x: x + 3, rule, X)
    assert seen == [3] and isinstance(seen[0], np.float32)


def test_a_literal_matches_only_itself():
    check(lambda x: 3 + x, same(lambda x: x + 3), X)
    report = miss(lambda x: x + 4, same(lambda x: x + 3), X)
    assert "the pattern has the constant 3.0, and the graph has the constant 4.0" in report


def test_both_of_two_nested_matches_apply():
    def by_padding(a, b):
        return jnp.pad(a, (0, len(b))) + jnp.pad(b, (len(a), 0))

    rule = jg.Rule("join", lambda a, b: jnp.concatenate([a, b]), by_padding)

    def fn(a, b, c):
        return jnp.concatenate([jnp.concatenate([a, b]), c])

    graph = check(fn, rule, normal(2), normal(3), normal(4), fires=2)
    assert "concatenate" not in [node.op for node in graph.nodes]


MATCHES = {
    "softmax by hand": (jax.nn.softmax, softmax_by_hand, [normal(2, 3, 4)]),
    "softmax from jax.nn": (softmax_by_hand, jax.nn.softmax, [X]),
    "keepdims by indexing": (
        lambda x: x / x.sum(-1, keepdims=True),
        lambda x: x / x.sum(1)[:, None],
        [np.abs(X)],
    ),
    "a size in the pattern": (
        lambda x: x / jnp.sqrt(x.shape[-1]),
        lambda x: x / np.sqrt(np.float32(5)),
        [normal(2, 5)],
    ),
    "layer norm": (
        layer_norm,
        lambda x, s: s * ((x - x.mean(2)[..., None]) * _inverse_deviation(x)),
        [normal(2, 3, 4), B],
    ),
    "a bound exponent": (lambda x, n: x**n, lambda x: x**3, [X]),
    "a mirrored comparison": (
        lambda x: jnp.where(x > 0, x, 0),
        lambda x: jnp.where(lax.lt(np.float32(0), x), x, jnp.zeros_like(x)),
        [X],
    ),
    "a mask": (lambda m, x: jnp.where(m, x, -1.0), lambda x: jnp.where(X > 0, x, -1.0), [X]),
    "a lookup": (lambda t, i: t[i] * 2, lambda t: t[jnp.array([2, 0])] * 2, [X]),
    "a transposed argument": (jnp.sin, lambda x: jnp.sin(x.T), [X]),
    "a closed-over array": (lambda x: x * B, lambda x: B.copy() * x, [X]),
    "only transposes": (lambda x: x.T.T, lambda x: jnp.sin(x).T.T, [normal(2, 3)]),
    "a loop": (
        lambda x: lax.fori_loop(0, 3, lambda _, h: h * 2, x),
        lambda x: lax.fori_loop(0, 3, lambda _, h: h * 2, x),
        [B],
    ),
    "two results": (lambda x: (jnp.sin(x), jnp.cos(x)), lambda x: jnp.cos(x) * jnp.sin(x), [X]),
    "an inner result": (lambda x: (-(y := jnp.exp(x)), y), lambda x: -(y := jnp.exp(x)) * y, [X]),
    "dead code": (lambda x: -jnp.exp(x), lambda x: (jnp.sin(y := jnp.exp(x)), -y)[1], [X]),
    "a shared broadcast": (
        lambda x, b: x * b,
        lambda x, b: (x * (wide := jnp.broadcast_to(b, x.shape)), wide),
        [X, B],
    ),
    "integers": (lambda x: x * 2 + 1, lambda x: x * (1 + 2 * jnp.arange(4)), [X]),
}


def _inverse_deviation(x):
    return lax.rsqrt(1e-5 + jnp.square(x - x.mean(-1, keepdims=True)).mean(-1, keepdims=True))


@pytest.mark.parametrize("name", MATCHES)
def test_spellings(name):
    pattern, fn, args = MATCHES[name]
    check(fn, same(pattern), *args)


def test_a_pattern_holds_in_another_dtype():
    x = X.astype(jnp.bfloat16)
    check(lambda x: layer_norm(x, x[0], 1e-2), same(layer_norm), x)


def bf16(x):
    return x.astype(jnp.bfloat16)


MISSES = {
    "softmax axis": (jax.nn.softmax, lambda x, y: jax.nn.softmax(x, 0), "other axes"),
    "sum axis": (lambda x: x.sum(1), lambda x, y: x.sum(0), "other axes"),
    "sum of everything": (lambda x: x.sum(), lambda x, y: x.sum(0), "shape"),
    "lost keepdims": (
        lambda x: x / x.sum(-1, keepdims=True),
        lambda x, y: x / x.sum(-1),
        "other axes",
    ),
    "transposed twin": (lambda x: x * x, lambda x, y: x * x.T, "two different values"),
    "two values": (lambda x: x * jnp.tanh(x), lambda x, y: x * jnp.tanh(y), "two different"),
    "order": (lambda x: x - jnp.sin(x), lambda x, y: jnp.sin(x) - x, "nearest miss"),
    "precision": (jnp.matmul, lambda x, y: jnp.dot(x, y, precision="highest"), "precision="),
    "accumulation": (
        lambda x, y: x @ y,
        lambda x, y: jnp.dot(bf16(x), bf16(y), preferred_element_type="float32"),
        "bfloat16",
    ),
    "a cast inside": (
        lambda x: jnp.exp(-x),
        lambda x, y: jnp.exp(bf16(-x).astype("float32")),
        "convert_element_type",
    ),
    "another divisor": (lambda x: x.mean(-1), lambda x, y: x.sum(-1) / 3, "constant 3.0"),
    "negative zero": (lambda x: x * 0.0, lambda x, y: x * -0.0, "-0.0"),
    "exponent": (lambda x: x**2, lambda x, y: x**3, "constant 3"),
    "a parameter": (jnp.cumsum, lambda x, y: lax.cumsum(x[0], reverse=True), "reverse=True"),
    "join axis": (
        lambda x, y: jnp.concatenate([x, y]),
        lambda x, y: jnp.concatenate([x, y], 1),
        "shape",
    ),
    "another array": (lambda x: x * B, lambda x, y: x * B[::-1], "constant array"),
    "another loop body": (
        lambda x: lax.fori_loop(0, 3, lambda _, h: h * 2, x),
        lambda x, y: lax.fori_loop(0, 3, lambda _, h: h * 3, x),
        "scan",
    ),
    "stop_gradient": (lambda x: x * x, lambda x, y: x * lax.stop_gradient(x), "two different"),
    "needed outside": (
        lambda x: -jnp.exp(x),
        lambda x, y: -(e := jnp.exp(x)) + e,
        "also needed outside the match, by add",
    ),
    "returned": (lambda x: -jnp.exp(x), lambda x, y: (-(e := jnp.exp(x)), e), "as an output"),
    "printed": (
        lambda x: -jnp.exp(x),
        lambda x, y: (jax.debug.print("{}", e := jnp.exp(x)), -e)[1],
        "also needed outside",
    ),
    "its own argument": (
        lambda x, y: jnp.exp(x) + y,
        lambda x, y: (e := jnp.exp(x)) + e,
        "both inside the match and an argument",
    ),
    "a cycle": (
        lambda x, y: (jnp.sin(x), x * y),
        lambda x, y: x * jnp.sort(jnp.sin(x)),
        "would close a cycle along sin",
    ),
    "the last operation": (
        lambda x, y: jnp.tanh(x @ y),
        lambda x, y: jnp.exp(x @ y),
        "the pattern has tanh next, and the graph has exp",
    ),
    "a middle operation": (
        lambda x: jnp.exp(jnp.sin(-x)),
        lambda x, y: (jnp.exp(y), jnp.exp(jnp.sin(abs(x)))),
        "differs at abs at test_matching.py",
    ),
    "nothing alike": (jnp.tanh, lambda x, y: x + y, "the graph has no tanh"),
}


@pytest.mark.parametrize("name", MISSES)
def test_near_misses(name):
    pattern, fn, reason = MISSES[name]
    assert reason in miss(fn, same(pattern), X, Y)


def test_matches_that_close_a_cycle_only_together():
    def fn(x, y):
        a, b = jnp.sin(x), jnp.sin(y)
        return x * jnp.sort(b), y * jnp.sort(a)

    backend = partition.Backend("pair", partition.by_pattern(lambda x, y: (jnp.sin(x), x * y)))
    graph = partition.split(backend)(jg.trace(fn, X, Y))
    assert len(graph.regions) == 1
    assert "would close a cycle" in graph.report()


def test_examples_fix_the_ranks():
    rule = jg.Rule("dense", dense, lambda x, w, b: x @ w + b[None, :], example_args=DENSE_EXAMPLES)
    assert "other axes" in miss(lambda x, w, b: x @ w + b[:, None], rule, X, Y, B)
    check(dense, rule, X, Y, B[None])


@pytest.mark.parametrize("size", [3, 4])
def test_examples_map_the_replacement_over_leading_axes(size):
    def layer(x, w, b):
        assert (x.ndim, w.ndim, b.ndim) == (1, 2, 1)
        return jnp.tanh(w @ x + b)

    rule = same(layer, example_args=(B, X, B))
    fn = jax.vmap(jax.vmap(layer, (0, None, None)), (1, 0, None))
    check(fn, rule, normal(size, size, 4), normal(size, 4, 4, seed=1), B)


def test_examples_may_be_pytrees():
    def layer(p, x):
        return x @ p["w"] + p["b"]

    check(dense, same(layer, example_args=({"w": X, "b": B}, X)), normal(2, 4), Y, B)


def test_a_condition_sees_types_and_scalars():
    rule = same(lambda x, n: x * n, condition=lambda x, n: x.ndim == 2 and n == 0.1)
    graph = check(lambda x, b: (0.1 * x, x * 3, b * 0.1), rule, X, B)
    assert graph.report().count("its condition is false there") >= 1


def test_symbolic_shapes():
    (x,) = jax.export.symbolic_args_specs((X,), "n, 4")
    assert firings(jg.rewrite(same(dense))(jg.trace(dense, x, Y, B))) == 1


def test_a_parameter_that_is_nan_equals_itself():
    def cross_entropy(logits, labels):
        return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]

    labels = np.array([3, 0, 0, 1])
    check(lambda x: cross_entropy(x, labels), same(cross_entropy, example_args=(X, labels)), X)


def test_a_parameter_that_is_zero_has_a_sign():
    def take(fill):
        return lambda x: x.at[np.array([9])].get(mode="fill", fill_value=fill)

    assert "fill_value=-0.0" in miss(take(-0.0), same(take(0.0)), X)


def test_a_parameter_of_an_elementwise_operation_counts_in_any_pattern():
    def powers(n):
        return lambda x: (x.T, x**n)

    check(powers(2), same(powers(2)), X)
    assert "y=3" in miss(powers(2), same(powers(3)), X)


def test_a_miss_in_the_other_operand_of_the_next_operation():
    rule = same(lambda x: jnp.tanh(jnp.sin(x) * jnp.cos(x)))
    assert "gives mul other operands" in miss(lambda x: jnp.sin(x) * x, rule, X)
