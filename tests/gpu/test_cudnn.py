"""The route to cuDNN with the real kernel, compiled for cards that are absent. Nothing is run."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jaxgraph as jg
from benchmarks import absent_gpu
from benchmarks.absent_gpu import compiled, kernels, mesh, on, temporary_bytes
from tests.backends.checks import agree, normal, notes, with_gradient

pytestmark = pytest.mark.gpu_compiler

causal = partial(jax.nn.dot_product_attention, is_causal=True)


def by_hand(q, k, v, change=lambda s: jnp.where(jnp.tri(s.shape[-1], dtype=bool), s, -1e9)):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / jnp.sqrt(q.shape[-1]).astype(q.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(change(scores)), v)


def fast(model=causal, **options):
    return jg.optimize_for(model, "attention", **options)


def trained(fn):
    """The loss needs the result, so that the forward pass is not dead code."""
    return jax.value_and_grad(lambda *xs: (fn(*xs).astype("float32") ** 2).sum(), (0, 1, 2))


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def layers(fn):
    return lambda q, k, v: jax.lax.scan(lambda x, _: (x + fn(x, k, v), None), q, length=3)[0]


def two_layers(q, k, v):
    for name in ("first", "second"):
        with jax.named_scope(name):
            q += by_hand(q, k, v)
    return q


def grid():
    return Mesh(mesh(4).devices.reshape(2, 2), ("data", "model"))


def moves_data(program):
    return re.search(r" (all-gather|all-to-all|collective-permute)(-start)?\(", program.as_text())


X = array(4, 256, 4, 64)
QKV = (X, X, X)


def test_a_gradient_costs_what_calling_cudnn_by_hand_does():
    args = on(mesh(), [array(4, 2048, 8, 64)] * 3)
    ours = compiled(trained(fast()), *args)
    direct = compiled(trained(partial(causal, implementation="cudnn")), *args)
    assert kernels(ours) == kernels(direct) == (1, 1)
    assert temporary_bytes(ours) <= 1.01 * temporary_bytes(direct)
    assert "runs through cuDNN" in notes(fast().graph(*args))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        pytest.param(fast, (1, 0), id="forward"),
        pytest.param(lambda: trained(layers(fast())), (1, 1), id="scan outside"),
        pytest.param(lambda: trained(fast(layers(by_hand))), (1, 1), id="scan inside"),
        pytest.param(lambda: trained(fast(two_layers)), (2, 2), id="identical layers"),
        pytest.param(lambda: trained(jax.checkpoint(fast())), (2, 1), id="checkpoint outside"),
        pytest.param(lambda: trained(fast(jax.checkpoint(causal))), (2, 1), id="checkpoint inside"),
        pytest.param(lambda: trained(jax.vmap(fast())), (1, 1), id="grad of vmap"),
        pytest.param(lambda: jax.vmap(trained(fast()), (0, 2, 0)), (1, 1), id="vmap of grad"),
        pytest.param(lambda: lambda *xs: jax.jvp(fast(), xs, xs), (1, 0), id="jvp"),
    ],
)
def test_transformations_keep_the_kernel(make, expected):
    x = array(16, 16, 16, 64)  # any of three axes can be mapped
    assert kernels(compiled(make(), *on(mesh(), (x, x, x)))) == expected


def test_a_hessian_takes_its_derivatives_from_plain_jax():
    hessian = jax.hessian(lambda *xs: trained(fast())(*xs)[0])
    assert kernels(compiled(hessian, *on(mesh(), [array(1, 4, 1, 8)] * 3))) == (1, 0)


@pytest.mark.parametrize(
    ("model", "q", "kv", "dtype"),
    [
        (causal, (2, 130, 6, 128), (2, 130, 2, 128), "float16"),
        (jax.nn.dot_product_attention, (2, 2, 2, 8), (2, 78, 1, 8), "bfloat16"),
        (jax.nn.dot_product_attention, (64, 3, 72), (192, 3, 72), "float16"),
    ],
)
def test_shapes_at_the_limits(model, q, kv, dtype):
    args = on(mesh(), [array(*shape, dtype=dtype) for shape in (q, kv, kv)])
    assert kernels(compiled(trained(fast(model)), *args)) == (1, 1)


@pytest.mark.parametrize(
    ("model", "x", "reason"),
    [
        (causal, array(2, 64, 2, 64, dtype="float32"), "not all in bfloat16"),
        (causal, array(2, 63, 2, 64), "both to be even"),
        (causal, array(2, 64, 2, 36), "36 wide"),
        (causal, array(2, 64, 2, 136), "136 wide"),
        (partial(by_hand, change=jnp.tanh), X, "another change"),
    ],
)
def test_what_cudnn_cannot_run_lowers_without_it(model, x, reason):
    args = on(mesh(), (x, x, x))
    assert reason in notes(fast(model).graph(*args))
    assert kernels(jax.jit(trained(fast(model))).lower(*args)) == (0, 0)


def padding(q):
    return q[:, None, None, :, 0, 0] > 0


MASKED = {
    "causal and padding": lambda *qkv: causal(*qkv, mask=padding(qkv[0])),
    "padding": lambda *qkv: jax.nn.dot_product_attention(*qkv, mask=padding(qkv[0])),
    "window": partial(causal, local_window_size=(63, 0)),
    "two-sided window": partial(jax.nn.dot_product_attention, local_window_size=(9, 9)),
    "added padding": lambda *qkv: by_hand(*qkv, change=lambda s: s - 1e9 * padding(qkv[0])),
    "learned bias": lambda q, k, v: causal(q, k, v, bias=q[0, :, :, 0].T[:, None] * k[0, :, :1, 0]),
}


@pytest.mark.parametrize("cards", [1, 4])
@pytest.mark.parametrize("name", MASKED)
def test_masks_and_biases_in_a_differentiated_graph(name, cards):
    step, args = trained(MASKED[name]), on(mesh(cards), [array(4, 250, 4, 64)] * 3, "data")
    program = compiled(jg.optimize(step), *args)
    assert kernels(program) == (1, 1), notes(jg.optimize(step).graph(*args))
    assert not moves_data(program) or moves_data(compiled(step, *args))


def kernel_calls(fn, *args):
    text = compiled(fn, *on(mesh(), args)).as_text().replace(" ", "")
    return re.findall(r".*__cudnn\$fmha.*", text)


@pytest.mark.parametrize(
    ("use", "shape", "expected"),
    [
        (lambda f: f, (4096, 16, 32, 8), {(4096, 32)}),
        (lambda f: f, (1, 16, 70_000, 8), {(65_535, 1), (4465, 1)}),
        (jax.vmap, (700, 100, 16, 2, 8), {(65_535, 2), (4465, 2)}),
    ],
)
def test_no_call_passes_the_grid_limit(use, shape, expected):
    calls = kernel_calls(trained(use(fast())), *[array(*shape)] * 3)
    sizes = [re.search(r'"dimensions":\["(\d+)","(\d+)"', call).groups() for call in calls]
    assert {(int(batch), int(heads)) for batch, heads in sizes} == expected
    assert len(calls) == 2 * len(expected)


@pytest.mark.parametrize(
    ("model", "tokens", "mask"),
    [(by_hand, 192, "CAUSAL"), (jax.nn.dot_product_attention, 192, "PADDING")],
)
def test_hidden_keys_are_masked_by_the_kernel_and_never_by_a_bias(model, tokens, mask):
    calls = kernel_calls(trained(fast(model)), *[array(2, tokens, 2, 64)] * 3)
    assert len(calls) == 2
    assert all(f'"mask_type":"{mask}"' in call and "Bias" not in call for call in calls)


@pytest.mark.parametrize(
    ("q", "kv", "stays_put"),
    [
        (("data", None, "model"), ("data", None, "model"), True),
        # JAX's own rule for the kernel refuses these two.
        (("data",), (), True),
        ((None, "data"), (None, "data"), False),
    ],
)
def test_sharded_under_jit(q, kv, stays_put):
    program = compiled(trained(fast()), on(grid(), X, *q), *on(grid(), (X, X), *kv))
    assert kernels(program) == (1, 1)
    assert not (stays_put and moves_data(program))


def test_data_parallel_on_the_current_mesh():
    with jax.set_mesh(mesh(4)):
        program = compiled(trained(fast(by_hand)), *on(mesh(4), QKV, "data"))
    assert kernels(program) == (1, 1) and not moves_data(program)
    assert program.output_shardings[1][0].spec[0] == "data"


@pytest.mark.parametrize("model", [causal, by_hand])
def test_shard_map(model):
    cards = Mesh(mesh(4).devices, ("data",), axis_types=(AxisType.Explicit,))
    with jax.set_mesh(cards):
        mapped = jax.shard_map(fast(model), in_specs=(P("data"), P(), P()), out_specs=P("data"))
        keys = on(cards, array(1, *X.shape[1:]))
        program = compiled(trained(mapped), on(cards, X, "data"), keys, keys)
    assert kernels(program) == (1, 1) and not moves_data(program)


def test_a_partial_shard_map_goes_without():
    specs = {"in_specs": P("data"), "out_specs": P("data")}
    mapped = jax.shard_map(fast(), mesh=grid(), axis_names={"data"}, **specs)
    program = compiled(trained(mapped), *on(grid(), QKV, "data"))
    assert kernels(program) == (0, 0) and "attention_0" in program.as_text()


def test_one_plan_serves_every_target():
    step = jax.jit(trained(fast(block_size=64)))
    assert kernels(step.lower(*on(mesh(card=absent_gpu.A100), QKV))) == (1, 1)
    assert kernels(step.lower(*on(mesh(card=absent_gpu.V100), QKV))) == (0, 0)
    for platform in ("cpu", "tpu", "rocm"):
        lowered = step.trace(*QKV).lower(lowering_platforms=(platform,))
        assert kernels(lowered) == (0, 0) and "stablehlo.while" in lowered.as_text()
    for platforms in (["cuda"], ["cuda", "cpu"]):
        assert "__cudnn" not in jax.export.export(step, platforms=platforms)(*QKV).mlir_module()


def test_on_the_cpu_such_a_plan_is_the_blocks():
    args = [normal(2, 512, 2, 16, seed=seed).astype(jnp.bfloat16) for seed in range(3)]
    held, blocks = (fast(layers(causal), block_size=64, cudnn=flag) for flag in (True, False))
    assert "runs through cuDNN" in notes(held.graph(*args))
    agree(blocks, held, *args, use=with_gradient)
    ours, theirs = (jax.jit(trained(fn)).lower(*args).compile() for fn in (held, blocks))
    assert temporary_bytes(ours) <= 1.05 * temporary_bytes(theirs)
    assert ours.cost_analysis()["flops"] <= 1.05 * theirs.cost_analysis()["flops"]
