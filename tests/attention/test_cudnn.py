"""What is handed to the kernel and taken back from it, with plain JAX in the kernel's place.

This checks values on the CPU, and shows nothing about cuDNN. See test_cudnn_compiles.py for that.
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


def stand_in(q, k, v, *, implementation, scale=1.0, is_causal=False, **lengths):
    """Like cuDNN's call, it has no derivative but a backward pass that reads what was saved."""
    assert implementation == "cudnn"
    assert max(q.shape[0], q.shape[2]) <= limits.GRID_LIMIT

    def scores(q, k):
        k = jnp.repeat(k, q.shape[2] // k.shape[2], axis=2)
        s = scale * jnp.einsum("btnw,bsnw->bnts", q.astype("float32"), k.astype("float32"))
        return jnp.where(jnp.tri(*s.shape[2:], dtype=bool), s, -jnp.inf) if is_causal else s

    def weighted(q, k, v, rows):
        v = jnp.repeat(v, q.shape[2] // v.shape[2], axis=2).astype("float32")
        return jnp.einsum("bnts,bsnw->btnw", jnp.exp(scores(q, k) - rows[..., None]), v)

    def forward(q, k, v):
        rows = jax.nn.logsumexp(scores(q, k), axis=-1)
        result = weighted(q, k, v, rows).astype(q.dtype)
        return result, (q, k, v, rows, result)

    def backward(saved, cotangent):
        q, k, v, rows, result = saved
        cotangent = cotangent.astype("float32")

        def linearised(q, k, v):
            totals = jnp.exp(scores(q, k) - rows[..., None]).sum(-1).mT[..., None]
            return (cotangent * (weighted(q, k, v, rows) - totals * result)).sum()

        return jax.grad(linearised, (0, 1, 2))(q, k, v)

    call = jax.custom_vjp(lambda *qkv: forward(*qkv)[0])
    call.defvjp(forward, backward)
    return call(q, k, v)


@pytest.fixture(autouse=True)
def kernel_on_the_cpu(monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(limits, "PLATFORMS", ("cpu",))


def check(model, *args, use=with_gradient, **options):
    fast = jg.optimize_for(model, "attention", **options)
    assert named("jaxgraph_call", use(fast), *args)
    agree(model, fast, *args, use=use, rtol=5e-2)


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
    check(model, *args)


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
    check(model, abs(q) * 1e5, abs(k) * -1e5, v, block_size=5, use=lambda fn: fn)


def test_bfloat16_leaves_the_call_whole():
    fast = jg.optimize_for(attend, ["bfloat16", "attention"])
    assert len(named("jaxgraph_call", fast, *HALF)) == 1
    assert "out of reach" not in notes(fast.graph(*HALF))


def test_layers_that_differ_only_in_a_computed_scale():
    def model(q, k, v):
        scales = [jnp.sqrt(size).astype(q.dtype) for size in (4, 16, 4)]
        return [attend(q, k, v, lambda s, scale=scale: s / scale) for scale in scales]

    calls = named("jaxgraph_call", jg.optimize_for(model, "attention"), *HALF)
    assert [call.params["callee"].kernel.scale for call in calls] == [0.25, 0.125, 0.25]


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


def masked(mask, fill=-jnp.inf):
    return lambda q, k, v: attend(q, k, v, lambda s: jnp.where(mask(q), s, fill))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (attend, (0.5, False)),
        (lambda q, k, v: attend(q, k, v, lambda s: s / jnp.sqrt(4).astype(s.dtype)), (0.25, False)),
        (masked(lambda q: jnp.arange(T)[:, None] >= jnp.arange(T), -1e9), (0.5, True)),
        (masked(lambda q: jnp.tri(T, k=-1, dtype=bool)), "not known to be causal"),
        (masked(lambda q: jnp.tri(T, dtype=bool).T), "not known to be causal"),
        (masked(lambda q: jnp.tri(T, dtype=bool) & (q[0, 0, :, 0] > 0)), "not known to be causal"),
        (masked(lambda q: jnp.tri(T, dtype=bool), -5.0), "not known to be causal"),
        (lambda q, k, v: attend(q, k, v, lambda s: s * q[0, 0, 0, 0]), "positive constant"),
        (lambda q, k, v: attend(q, k, v, jnp.tanh), "a bias or another change"),
        (lambda q, k, v: attend(q, k, v, softmax=lambda s: 2 * jax.nn.softmax(s)), "plain softmax"),
        (lambda q, k, v: attend(q, k, v[..., :2]), "differ in width"),
        (lambda q, k, v: attend(q, k, v[0, 0]), "do not share"),
        (lambda q, k, v: attend(q, k, v.astype("float32")), "not all in bfloat16"),
        (lambda *qkv: attend(*(x[..., :4] for x in qkv)), "4 wide"),
        (lambda q, k, v: attend(q[:, :, :7], k, v), "both to be even"),
    ],
)
def test_only_standard_attention_is_offered(model, expected):
    fast = jg.optimize_for(model, "attention")
    offers = [eqn.params["callee"].kernel for eqn in named("jaxgraph_call", fast, *HALF)]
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
