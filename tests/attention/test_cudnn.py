"""What is handed to the kernel and taken back from it, with plain JAX in the kernel's place.

This checks values on the CPU, and shows nothing about cuDNN. See tests/gpu for that.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgraph as jg
from jaxgraph.partition.backends._cudnn import FlashKernel, limits
from jaxgraph.passes import _attention
from tests.backends.checks import agree, named, normal, notes, with_gradient

from .checks import B, H, T, attend

REAL = jax.nn.dot_product_attention
W = 8
causal = partial(REAL, is_causal=True)


def halves(*shapes):
    return [normal(*shape, seed=seed).astype(jnp.bfloat16) for seed, shape in enumerate(shapes)]


HALF = halves(*[(B, H, T, W)] * 3)
GROUPED = halves((B, T, 2 * H, W), (B, T, H, W), (B, T, H, W))


def stand_in(q, k, v, *, implementation, scale=1.0, is_causal=False, mask=None, bias=None, **more):
    """Like cuDNN's call, it adds its mask, and its backward pass reads what was saved."""
    assert implementation == "cudnn"
    assert max(q.shape[0], q.shape[2]) <= limits.GRID_LIMIT
    for term in (x for x in (mask, bias) if x is not None):
        assert term.shape[0] in (1, len(q)) and term.shape[1] in (1, q.shape[2])
        assert term.shape[2:] == (q.shape[1], k.shape[1]) and term.dtype in (bool, q.dtype)
    if mask is not None:
        bias = jnp.where(mask, 0, -(2.0**41) if q.dtype == jnp.bfloat16 else -(2.0**15))
        bias = bias.astype(q.dtype)

    def scores(q, k, bias):
        k = jnp.repeat(k, q.shape[2] // k.shape[2], axis=2)
        s = scale * jnp.einsum("btnw,bsnw->bnts", q.astype("float32"), k.astype("float32"))
        shows = jnp.tri(*s.shape[2:], dtype=bool) | (not is_causal)
        if window := more.get("local_window_size"):
            shows &= ~jnp.tri(*s.shape[2:], -window[0] - 1, dtype=bool)
        return jnp.where(shows, s if bias is None else s + bias, -jnp.inf)

    def weighted(q, k, v, bias, rows):
        v = jnp.repeat(v, q.shape[2] // v.shape[2], axis=2).astype("float32")
        return jnp.einsum("bnts,bsnw->btnw", jnp.exp(scores(q, k, bias) - rows[..., None]), v)

    def forward(q, k, v, bias):
        rows = jax.nn.logsumexp(scores(q, k, bias), axis=-1)
        result = weighted(q, k, v, bias, rows).astype(q.dtype)
        return result, (q, k, v, bias, rows, result)

    def backward(saved, cotangent):
        *operands, rows, result = saved
        cotangent = cotangent.astype("float32")

        def linearised(q, k, v, bias):
            totals = jnp.exp(scores(q, k, bias) - rows[..., None]).sum(-1).mT[..., None]
            return (cotangent * (weighted(q, k, v, bias, rows) - totals * result)).sum()

        *gradients, of_bias = jax.grad(linearised, (0, 1, 2, 3))(*operands)
        # JAX 0.10 gives zeros for any other shape.
        is_given = of_bias is None or of_bias.shape[:2] == (1, operands[0].shape[2])
        return *gradients, of_bias if is_given else 0 * of_bias

    call = jax.custom_vjp(lambda *operands: forward(*operands)[0])
    call.defvjp(forward, backward)
    return call(q, k, v, bias)


@pytest.fixture(autouse=True)
def kernel_on_the_cpu(monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(limits, "PLATFORMS", ("cpu",))


def kernel_calls(fn, *args):
    calls = named("jaxgraph_call", fn, *args)
    return [eqn.params["callee"] for eqn in calls if eqn.params["kernel"] is not None]


def check(model, *args, use=with_gradient, **options):
    fast = jg.optimize_for(model, "attention", **options)
    assert kernel_calls(use(fast), *args), notes(fast.graph(*args))
    agree(model, fast, *args, use=use, rtol=5e-2)


def check_step(model, *args, kinds=("backward", "saving")):
    """With the backward pass in the graph."""
    step = with_gradient(model)
    fast = jg.optimize_for(step, "attention")
    assert sorted(x.kind for x in kernel_calls(fast, *args)) == [*kinds], notes(fast.graph(*args))
    agree(step, fast, *args, rtol=5e-2)


def einsums(first, second):
    return lambda q, k, v: jnp.einsum(second, jax.nn.softmax(jnp.einsum(first, q, k) / 3), v)


@pytest.mark.parametrize(
    ("model", "args"),
    [
        (causal, GROUPED),
        (lambda x: attend(x, x, x), HALF[:1]),
        # Equal sizes, so that only the values can show axes that are mixed up.
        (
            einsums("wtab,bswa->tbas", "tbas,sbax->axtb"),
            halves((8, 8, 2, 2), (2, 8, 8, 2), (8, 2, 2, 8)),
        ),
        (einsums("btw,sw->bts", "bts,sx->btx"), halves((3, 4, 8), (6, 8), (6, 8))),
    ],
)
def test_layouts(model, args):
    check_step(model, *args)


def is_token(q):
    """Data, which leaves the first two queries of the second example no key at all."""
    return (jnp.arange(T) >= 2 * jnp.arange(B)[:, None]) & jnp.isfinite(q[:, 0, :, 0])


def padded(q):
    return is_token(q)[:, None, None] & jnp.tri(T, dtype=bool)


def changed(change):
    def model(q, k, v, *others):
        def before(s):
            return change(s.astype("float32"), q, *others)

        return attend(q, k, v, before, lambda s: jax.nn.softmax(s).astype(v.dtype))

    return model


TERMS = {
    "empty rows": lambda s, q: jnp.where(padded(q), s, -1e9),
    "inverted": lambda s, q: jnp.where(~padded(q), -1e30, s),
    "high fill": lambda s, q: jnp.where(padded(q), s, -1e4),
    "two fills": lambda s, q: jnp.where(
        jnp.tri(T), jnp.where(is_token(q)[:, None, None], s, -1e9), -1e30
    ),
    "added": lambda s, q: s + jnp.where(padded(q), 0, -1e9),
    "added, no empty row": lambda s, q: s - 1e9 * ~is_token(q)[:, None, None],
    "window": lambda s, q: jnp.where(
        jnp.tri(T, dtype=bool) & ~jnp.tri(T, k=-3, dtype=bool), s, -1e9
    ),
    "alibi": lambda s, q: s + jnp.arange(H)[:, None, None] * (jnp.arange(T) + 900),
}


@pytest.mark.parametrize("name", TERMS)
def test_masks_and_biases(name):
    check_step(changed(TERMS[name]), *HALF)


@pytest.mark.parametrize("check_either", [check, check_step])
def test_a_learned_bias_that_the_heads_share(check_either):
    model = changed(lambda s, q, bias: jnp.where(jnp.tri(T, dtype=bool), 2 * (s - bias), -1e9))
    check_either(model, *HALF, normal(T, T))


def test_a_mask_under_vmap():
    def model(q, k, v):
        return changed(TERMS["empty rows"])(q, k, v)

    check(model, *HALF, use=mapped)


def test_a_float16_score_cannot_beat_the_mask():
    q, k, v = (x.astype("float16") for x in HALF)
    model = changed(TERMS["empty rows"])
    check(
        model,
        70 * np.ones_like(q),
        80 * np.ones_like(k) * np.float16([-1] * 9 + [1])[:, None],
        v,
        use=lambda fn: fn,
    )


@pytest.mark.parametrize(
    ("wrap", "kinds"),
    [
        (lambda f: f, ("backward", "saving")),
        (jax.checkpoint, ("backward", "forward", "saving")),
        (
            partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
            ("backward", "saving"),
        ),
    ],
)
def test_scanned_layers(wrap, kinds):
    def model(q, k, v):
        layer = wrap(lambda x, _: (x + causal(x, k + x[:, :, :H], v), None))
        return jax.lax.scan(layer, q, length=2)[0]

    check_step(model, *GROUPED, kinds=kinds)


def test_the_backward_pass_reads_what_the_forward_pass_saved():
    program = jax.jit(with_gradient(jg.optimize_for(causal, "attention"))).lower(*GROUPED)
    assert program.as_text().count("stablehlo.log ") == 1  # one log-sum-exp


@pytest.mark.parametrize("limit", [4, 2 * H])
def test_a_batch_past_the_grid_limit_takes_several_calls(monkeypatch, limit):
    monkeypatch.setattr(limits, "GRID_LIMIT", limit)
    check(causal, *halves((7, 4, 2 * H, W), (7, 4, H, W), (7, 4, H, W)))


def second_order(fn):
    def slope(q, k, v):
        return jax.grad(lambda q: (fn(q, k, v).astype("float32") ** 2).sum())(q)

    return lambda *xs: (jax.jvp(fn, xs, xs), jax.jvp(slope, xs, xs), with_gradient(slope)(*xs))


def mapped(fn):
    def run(q, k, v):
        both = jnp.stack([k, -k], axis=2)
        inside = with_gradient(jax.vmap(fn, (None, 2, None)))(q, both, v)
        return inside, jax.vmap(with_gradient(fn), (None, 2, None))(q, both, v)

    return run


def jacobians(fn):
    def run(q, k, v):
        def corner(v):
            return fn(q, k, v)[0, -1, 0]

        _, pull_back = jax.vjp(corner, v)
        return jax.jacrev(corner)(v), jax.linear_transpose(pull_back, q[0, 0, 0])((v,))

    return run


@pytest.mark.parametrize("use", [second_order, mapped, jacobians])
def test_transformations(use):
    check(causal, *halves((2, 4, 4, W), (2, 4, 2, W), (2, 4, 2, W)), use=use)


def test_where_the_kernel_cannot_run_the_original_operations_do(monkeypatch):
    """The fill is finite, and the scores are below it. Only the original lets such keys through."""
    monkeypatch.setattr(limits, "PLATFORMS", ())
    q, k, v = HALF
    model = masked(lambda q: jnp.tri(T, dtype=bool), -1e9)
    check(model, abs(q) * 1e5, abs(k) * -1e5, v, use=lambda fn: fn)


def test_bfloat16_leaves_the_call_whole():
    fast = jg.optimize_for(attend, ["bfloat16", "attention"])
    assert len(kernel_calls(fast, *HALF)) == 1
    assert "out of reach" not in notes(fast.graph(*HALF))


def test_layers_that_differ_only_in_a_computed_scale():
    def model(q, k, v):
        scales = [jnp.sqrt(size).astype(q.dtype) for size in (4, 16, 4)]
        return [attend(q, k, v, lambda s, scale=scale: s / scale) for scale in scales]

    calls = kernel_calls(jg.optimize_for(model, "attention"), *HALF)
    assert [call.kernel.kernel.scale for call in calls] == [0.25, 0.125, 0.25]


def test_sharded():
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))
    q, k, v = halves((2, 4, 4, W), (2, 4, 2, W), (2, 4, 2, W))
    q = jax.device_put(q, NamedSharding(mesh, P("data", None, "model")))
    k = jax.device_put(k, NamedSharding(mesh, P(None, "data")))
    check(causal, q, k, v)
    in_shards = partial(jax.shard_map, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    check(causal, q, k, v, use=lambda fn: with_gradient(in_shards(fn)))


def test_whole_arrays_on_explicit_axes():
    mesh = Mesh(np.array(jax.devices()[:2]), ("data",), axis_types=(AxisType.Explicit,))
    with jax.set_mesh(mesh):
        check(
            attend, *jax.device_put(HALF, P()), use=lambda fn: jax.grad(lambda *xs: fn(*xs).sum())
        )


@jax.custom_vjp
def clips_its_gradient(x):
    return x


clips_its_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -50, 50),))


@jax.custom_jvp
def doubles_its_gradient(x):
    return x


doubles_its_gradient.defjvp(lambda xs, ts: (xs[0], 2 * ts[0]))


@pytest.mark.parametrize("change", [clips_its_gradient, doubles_its_gradient])
@pytest.mark.parametrize("use", [lambda fn: fn, with_gradient])
def test_another_gradient_keeps_the_kernel_out(change, use):
    fast = jg.optimize_for(use(partial(attend, before=change)), "attention")
    assert "cannot use cuDNN" in notes(fast.graph(*HALF)) and not kernel_calls(fast, *HALF)


def unless_empty(s):
    total = jax.nn.logsumexp(s, -1, keepdims=True)
    return jnp.exp(s - jnp.where(jnp.isfinite(total), total, 0))


@pytest.mark.parametrize(
    "softmax",
    [
        unless_empty,
        lambda s: jnp.where((weights := jax.nn.softmax(s)) == weights, weights, 0),
        lambda s: (e := jnp.exp(s)) / (e.sum(-1, keepdims=True) + 1e-30),
        lambda s: jax.nn.softmax(s) ** 2,
    ],
)
def test_what_differs_from_a_softmax_only_in_some_rows_keeps_the_kernel_out(softmax):
    def model(q, k, v, mask):
        return attend(q, k[:, :, :2], v[:, :, :2], lambda s: jnp.where(mask, s, -jnp.inf), softmax)

    fast, args = jg.optimize_for(model, "attention"), (*HALF, np.ones(2, bool))
    assert "plain softmax" in notes(fast.graph(*args)) and not kernel_calls(fast, *args)


def test_a_bias_that_is_looked_up_in_a_table():
    distances = np.clip(np.arange(T)[:, None] - np.arange(T), -2, 2) + 2
    model = changed(lambda s, q, table: s + table[jnp.asarray(distances) + 0].transpose(2, 0, 1))
    check_step(model, *HALF, normal(5, H))


def masked(mask, fill=-jnp.inf):
    return lambda q, k, v: attend(q, k, v, lambda s: jnp.where(mask(q), s, fill))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (attend, (0.5, False)),
        (lambda q, k, v: attend(q, k, v, lambda s: s / jnp.sqrt(4).astype(s.dtype)), (0.25, False)),
        (masked(lambda q: jnp.arange(T)[:, None] >= jnp.arange(T), -1e9), (0.5, True)),
        (masked(lambda q: jnp.tri(T, k=-1, dtype=bool)), (0.5, False)),
        (masked(lambda q: jnp.tri(T, dtype=bool).T), (0.5, False)),
        (masked(lambda q: jnp.tri(T, dtype=bool) & (q[0, 0, :, 0] > 0)), (0.5, True)),
        (masked(lambda q: jnp.tri(T, dtype=bool), -5.0), "leaves weight"),
        (lambda q, k, v: attend(q, k, v, lambda s: s * q[0, 0, 0, 0]), "constant scale"),
        (lambda q, k, v: attend(q, k, v, jnp.tanh), "another change"),
        (lambda q, k, v: attend(q, k, v, softmax=lambda s: 2 * jax.nn.softmax(s)), "plain softmax"),
        (lambda q, k, v: attend(q, k, v[..., :2]), "differ in width"),
        (lambda q, k, v: attend(q, k, v[0, 0]), "do not share"),
        (lambda q, k, v: attend(q, k, v.astype("float32")), "differ in type"),
        (lambda *qkv: attend(*(x[..., :4] for x in qkv)), "4 wide"),
        (lambda q, k, v: attend(q[:, :, :7], k, v), "both to be even"),
    ],
)
def test_only_standard_attention_is_offered(model, expected):
    fast = jg.optimize_for(model, "attention")
    offers = [call.kernel.kernel for call in kernel_calls(fast, *HALF)]
    if isinstance(expected, str):
        assert expected in notes(fast.graph(*HALF)) and not offers
    else:
        assert offers == [FlashKernel(*expected)]


def test_without_cudnn_only_a_gpu_gets_a_note(monkeypatch):
    def missing(*args, **options):
        raise RuntimeError("cuDNN is not detected.")

    def report(**options):
        return notes(jg.optimize_for(attend, "attention", block_size=4, **options).graph(*HALF))

    assert "cuDNN" not in report(cudnn=False)
    monkeypatch.setattr(jax.nn, "dot_product_attention", missing)
    monkeypatch.setattr(_attention, "default_platform", lambda: "cpu")
    assert "cuDNN" not in report()
    monkeypatch.setattr(_attention, "default_platform", lambda: "gpu")
    assert "as it is not installed" in (text := report()) and "at a time" in text
