"""What becomes bfloat16, what stays float32, and that gradients stay close."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend.core import check_jaxpr

import jaxgraph as jg
from benchmarks import decoder
from jaxgraph import passes
from jaxgraph._jax.subjaxprs import equations
from tests import conformance
from tests.backends.checks import normal, notes

X, W = normal(32, 16), normal(16, 16, seed=1) / 4


def mixed(fn):
    return jg.transform(fn, passes.mixed_precision())


def eqns_of(fn, *args):
    check_jaxpr((traced := jax.make_jaxpr(fn)(*args)).jaxpr)
    return [inner for eqn in traced.eqns for inner in equations(eqn)]


def types(eqns, *names):
    return {e.invars[0].aval.dtype.name for e in eqns if e.primitive.name in names}


def check_close(plain, fast, *args, tolerance=0.04):
    pairs = (jax.tree.leaves(jax.jit(fn)(*args)) for fn in (plain, fast))
    for expected, found in zip(*pairs, strict=True):
        assert found.dtype == expected.dtype
        assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected) + 1e-7


def layer(h, w):
    return h + jax.nn.gelu(jax.nn.standardize(h) @ w) @ w


def mapped(w, h):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P("i"), jax.P()), "out_specs": jax.P("i")}
    return jax.shard_map(layer, mesh=mesh, **specs)(h @ w, w)


def convolved(w, h):
    images, kernel = h.reshape(2, 4, 8, 8), w.reshape(4, 4, 4, 4)
    images = jnp.maximum(jax.nn.standardize(lax.conv(images, kernel, (1, 1), "SAME"), (0, 2, 3)), 0)
    return lax.conv(images, kernel, (2, 2), "SAME")


MODELS = {
    "residual": lambda w, h: layer(layer(h, w), w),
    "scan": lambda w, h: lax.scan(lambda h, w: (layer(h, w), None), h, jnp.stack([w, w.T]))[0],
    "recurrent": lambda w, h: lax.scan(lambda c, x: (jnp.tanh(c @ w + x),) * 2, h, h[:4])[1] @ w,
    "checkpoint": lambda w, h: jax.checkpoint(layer)(h @ w, w),
    "branch": lambda w, h: lax.cond(h[0, 0] < 9, layer, lambda h, w: h, h @ w, w) @ w,
    "shard_map": mapped,
    "convolution": convolved,
    "attention": lambda w, h: jax.nn.softmax((q := h @ w) @ q.T / 8) @ q,
}


@pytest.mark.parametrize("whole", [True, False], ids=["step", "loss"])
@pytest.mark.parametrize("name", MODELS)
def test_matmuls_are_bfloat16_and_statistics_are_not(name, whole):
    def loss(w, h):
        return ((MODELS[name](w, h) - 0.1) ** 2).mean()

    plain = jax.value_and_grad(loss, (0, 1))
    fast = mixed(plain) if whole else jax.value_and_grad(mixed(loss), (0, 1))
    eqns = eqns_of(fast, W, X)
    assert types(eqns, "dot_general", "conv_general_dilated") == {"bfloat16"}
    assert types(eqns, "exp", "rsqrt", "log", "reduce_sum") <= {"float32"}
    check_close(plain, fast, W, X, tolerance=0.1 if name == "convolution" else 0.04)


def test_a_decoder_step_keeps_its_optimizer_and_reaches_cudnn():
    model = decoder.Model(layers=1, width=16, heads=2, hidden=32, vocabulary=50, batch=2, length=8)
    step, (state, tokens) = (
        decoder.plain(model),
        jax.jit(lambda k: decoder.init(model, k))(jax.random.key(0)),
    )

    def moments(fn):
        return lambda *args: optax.tree.get(fn(*args)[0][1], "mu")

    fast = jg.optimize(step, precision="bf16")
    check_close(moments(step), moments(fast), state, tokens)
    update = [n for n in fast.graph(state, tokens).nodes if not n.eqn.source_info.name_stack.stack]
    assert len(update) > 50
    assert {x.aval.dtype.name for n in update for x in n.outputs} <= {"float32", "int32", "bool"}
    shapes = decoder.shapes(model := dataclasses.replace(decoder.GPT2, layers=1, dtype="float32"))
    on_gpu = jg.optimize(decoder.plain(model), precision="bf16", platform="gpu").graph(*shapes)
    assert "cuDNN" in notes(on_gpu) and "not all in bfloat16" not in notes(on_gpu)


def test_a_scan_stacks_its_activations_in_bfloat16():
    graph = mixed(jax.grad(lambda w, h: MODELS["scan"](w, h).sum())).graph(W, X)
    forward = next(node for node in graph.nodes if node.op == "scan")
    stacked = [x.aval.dtype.name for x in forward.outputs if x.aval.shape == (2, *X.shape)]
    assert set(stacked) == {"bfloat16"}


@pytest.mark.parametrize("looped", [True, False])
def test_updates_too_small_for_bfloat16_survive_several_steps(looped):
    def step(_, w):
        gradient = jax.grad(lambda w: layer(X, w).mean())(w)
        return w * 0.9999 - 1e-4 * (gradient @ jnp.eye(16))

    def train(w):
        return (lax.fori_loop(0, 2, step, w) if looped else step(1, step(0, w))) - w

    assert types(eqns_of(mixed(train), W), "dot_general") == {"bfloat16", "float32"}
    check_close(train, mixed(train), W, tolerance=0.01)


def test_gradients_are_accumulated_in_float32():
    def total(w, batches):
        def add(sum_, x):
            return sum_ + jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), None

        return lax.scan(add, jnp.zeros_like(w), batches)[0]

    check_close(total, mixed(total), W, np.broadcast_to(X[:4], (2000, 4, 16)), tolerance=0.01)


def test_a_fully_masked_row_gives_no_nan():
    def attend(w, h):
        scores = jnp.where(jnp.tri(32, k=-1, dtype=bool), h @ w @ h.T / 8, jnp.finfo("float32").min)
        return jax.nn.softmax(scores) @ h

    check_close(attend, mixed(attend), W, X)


@pytest.mark.optimized
@pytest.mark.parametrize(
    "select",
    [lambda y: jnp.maximum(y, 0.3), lambda y: jnp.clip(y, -0.7, 0.7), lambda y: y.max(0)[None]],
)
def test_a_maximum_still_finds_its_operand(select):
    def loss(shift, w, h):
        return (select(jax.nn.standardize(h @ w) + shift + 0.01) @ jnp.ones((16, 2))).sum()

    check_close(jax.grad(loss), mixed(jax.grad(loss)), np.zeros(16, "f"), W, X, tolerance=0.1)


@pytest.mark.parametrize("how", ["annotate", "argument", "setting"])
def test_exempt_parts_stay_float32_forward_and_backward(how):
    def loss(w, h):
        h = jnp.tanh(h @ w)
        with {
            "annotate": jg.annotate(precision="f32"),
            "setting": jax.default_matmul_precision("highest"),
        }.get(how, jax.named_scope("head")):
            h = jnp.dot(h, w[:, :5], precision="highest" if how == "argument" else None)
        return (h**2).sum()

    dots = [e for e in eqns_of(mixed(jax.grad(loss)), W, X) if e.primitive.name == "dot_general"]
    for eqn in dots:
        is_head = any(5 in x.aval.shape for x in (*eqn.invars, *eqn.outvars))
        assert types([eqn], "dot_general") == {"float32" if is_head else "bfloat16"}
    assert len(dots) == 5


def test_angles_stay_float32_with_a_note():
    def encode(w, h):
        return jnp.sin(100 * h @ w) @ w

    fast = mixed(encode)
    assert "an angle" in notes(fast.graph(W, X)) and "runs 1 matmul" in notes(fast.graph(W, X))
    check_close(encode, fast, W, X, tolerance=0.01)


def test_a_custom_derivative_is_kept_with_a_note():
    doubled = jax.custom_vjp(jnp.matmul)
    doubled.defvjp(lambda a, b: (a @ b, (a, b)), lambda r, g: (2 * g @ r[1].T, 2 * r[0].T @ g))

    def loss(w, h):
        return (doubled(jax.nn.relu(h @ w), w) @ w).sum()

    assert "out of reach" in notes(mixed(loss).graph(W, X))
    check_close(jax.grad(loss), jax.grad(mixed(loss)), W, X)


@pytest.mark.parametrize("name", conformance.NAMES)
def test_awkward_programs(name):
    fn, args, is_differentiable = conformance.BUILDERS[name]()

    def after_a_matmul(x):
        x = (x.reshape(-1, 1) @ jnp.ones((1, 2)) @ jnp.full((2, 1), 0.5)).reshape(x.shape)
        return jnp.full((2, 2), conformance.total(fn(x, *args[1:]))) @ jnp.eye(2)

    for program in [after_a_matmul] + [jax.jacrev(after_a_matmul)] * is_differentiable:
        assert jax.eval_shape(mixed(program), args[0]) == jax.eval_shape(program, args[0])
        eqns_of(mixed(program), args[0])


def test_a_bad_precision():
    with pytest.raises(
        jg.GraphError, match=r"precision.py:\d+ cannot use precision='bfloat16'.*'bf16'"
    ):
        jg.optimize(jnp.sin, precision="bfloat16")


def decayed(c, w):
    return 0.999 * c + 0.001 * (X @ w)


def scanned(body, length):
    return lambda w: lax.scan(lambda c, _: (body(c, w), None), X, length=length)[0] @ W


def unrolled(body, length):
    def run(w):
        y = X
        for _ in range(length):
            y = body(y, w)
        return (y @ jnp.eye(16)) * 0 + 100 * (y - X)

    return run


def squashed(w):
    action = jnp.tanh(2 * X @ w)
    return action @ w - jnp.log(1 - action**2 + 1e-4)


def attended(w):
    memory = X @ w
    return lax.scan(lambda c, _: (c + memory @ W, None), X, length=1000)[0]


# Each is off by a tenth or more if all that lies between its matmuls is rounded.
FRAGILE = {
    "decay": scanned(decayed, 500),
    "decay_in_checkpoint": scanned(jax.checkpoint(decayed), 500),
    "clipped_state": scanned(lambda c, w: jnp.clip(c, -9, 9) * 1.0 + 0.001 * jnp.sin(X) @ w, 500),
    "euler_steps": unrolled(lambda y, w: y + 1e-3 * jnp.tanh(y @ w) / 2, 4),
    "logarithm_of_a_gate": squashed,
    "repeated_rows": lambda w: (X @ w)[np.zeros(2000, int)] @ W,
    "invariant_of_a_scan": attended,
}


@pytest.mark.parametrize("whole", [True, False], ids=["step", "loss"])
@pytest.mark.parametrize("name", FRAGILE)
def test_what_bfloat16_would_break_is_not_rounded(name, whole):
    def loss(w):
        return (FRAGILE[name](w) ** 2).mean()

    plain = jax.value_and_grad(loss)
    fast = mixed(plain) if whole else jax.value_and_grad(mixed(loss))
    assert types(eqns_of(fast, W), "dot_general") == {"bfloat16"}
    check_close(plain, fast, W, tolerance=0.02)


@pytest.mark.parametrize("whole", [True, False], ids=["step", "loss"])
def test_a_python_loop_sums_in_float32_forward_and_backward(whole):
    def loss(w):
        h = X @ w
        return (sum(jnp.tanh(h) @ w for _ in range(12)) @ w).sum()

    eqns = eqns_of(mixed(jax.grad(loss)) if whole else jax.grad(mixed(loss)), W)
    sums = [e.outvars[0].aval for e in eqns if e.primitive.name in ("add", "add_any")]
    wide = [x for x in sums if x.shape == X.shape and x.dtype == "float32"]
    assert len(wide) >= 2 * 11


def test_a_gelu_and_a_residual_stream_are_no_accumulations():
    eqns = eqns_of(mixed(lambda w, h: (h := h @ w + 1, h + jax.nn.gelu(h @ w) @ w)[1] @ w), W, X)
    assert types(eqns, "add", "mul", "tanh") == {"bfloat16"}


@pytest.mark.parametrize("how", ["annotate", "argument", "loss"])
def test_a_float32_loop_saves_float32(how):
    def body(c, w):
        if how == "loss":
            return c + 0.1 * c * c * w[0]
        return jnp.tanh(jnp.dot(c, w, precision="highest" if how == "argument" else None))

    def loss(w):
        h = X @ w
        with jg.annotate(precision="f32") if how == "annotate" else jax.named_scope("loop"):
            return lax.scan(lambda c, _: (body(c, w), None), h, length=3)[0].sum()

    graph = mixed(jax.grad(loss)).graph(W)
    assert "runs 2 matmuls" in notes(graph)
    saved = [x for node in graph.nodes if node.op == "scan" for x in node.outputs]
    assert {x.aval.dtype.name for x in saved} == {"float32"}


@pytest.mark.parametrize("use", [partial(jax.nn.gelu, approximate=False), partial(jnp.copysign, 1)])
def test_reading_bits_is_no_reason_for_float32(use):
    eqns = eqns_of(mixed(jax.grad(lambda w: (use(X @ w) @ w).sum())), W)
    assert types(eqns, "dot_general") == {"bfloat16"}
