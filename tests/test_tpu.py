"""Every feature lowers for a TPU, or declines with a note. No TPU compiler is asked."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental.sparse import BCSR

import jaxgraph as jg
from benchmarks import decoder
from jaxgraph import ops, optim, partition, passes, sparse
from jaxgraph._find_nan import tags

SMALL = decoder.Model(2, 32, 2, 64, 512, 2, 64)
IMAGES, KERNEL = jnp.ones((2, 8, 16, 16)), jnp.ones((8, 8, 3, 3))
TABLE, IDS = jnp.ones((50_000, 8)), jnp.arange(4)


def lowered(fn, *args):
    """Exporting refuses a Python callback, and a call that only another platform has."""
    module = jax.export.export(jax.jit(fn), platforms=["tpu"])(*args).mlir_module()
    assert "custom_call" not in module
    return module


@pytest.fixture
def default_is_tpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")


def network(kernel, x):
    for _ in range(4):
        x = jnp.tanh(jax.lax.conv(x, kernel, (1, 1), "SAME"))
    return x.sum()


def table_loss(table, ids):
    return jnp.mean((table[ids] - 1) ** 2)


@pytest.mark.parametrize(
    ("options", "note"),
    [({}, "On a TPU"), ({"memory": 2**30}, "by an estimate"), ({"precision": "bf16"}, "bfloat16")],
    ids=["exact", "memory", "precision"],
)
def test_a_whole_step(options, note):
    model = decoder.Model(1, 128, 4, 256, 50_000, 8, 4096)
    fast = jg.optimize(decoder.plain(model), platform="tpu", **options)
    assert note in fast.graph(*decoder.shapes(model)).report()
    module = lowered(fast, *decoder.shapes(model))
    assert "8x4096x50000" not in module and ("bf16" in module) == ("precision" in options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: passes.blockwise(block_size=16),
        lambda: partition.split("attention", block_size=16),
    ],
    ids=["blockwise", "attention"],
)
def test_blocks_under_a_later_gradient(make):
    (params, _), tokens = decoder.shapes(SMALL)
    lean = jg.transform(lambda *args: decoder.loss(SMALL, *args), make())
    assert lean.graph(params, tokens).regions
    assert "stablehlo.while" in lowered(jax.grad(lean), params, tokens)


@pytest.mark.parametrize(
    ("make", "sign"),
    [
        (lambda: partition.split("bfloat16"), "bf16"),
        (lambda: partition.split("channels_last"), r"\[b, 0, 1, f\]"),
        (lambda: partition.split(partition.Backend("mine", partition.by_op("tanh"))), "@mine"),
        (passes.mixed_precision, "bf16"),
        (passes.rematerialize, "optimization_barrier"),
        (lambda: jg.rewrite(jg.Rule("sine", jnp.tanh, jnp.sin)), "stablehlo.sine"),
    ],
    ids=["bfloat16", "channels_last", "own backend", "mixed_precision", "rematerialize", "rule"],
)
def test_a_pass_and_its_gradient(make, sign, default_is_tpu):
    assert re.search(sign, lowered(jax.grad(jg.transform(network, make())), KERNEL, IMAGES))


def test_openvino_declines(default_is_tpu):
    fast = jg.optimize_for(network, "openvino")
    graph = fast.graph(KERNEL, IMAGES)
    assert not graph.regions and "TPU" in graph.report()
    assert "stablehlo.convolution" in lowered(fast, KERNEL, IMAGES)


@pytest.mark.parametrize("backend", ["openvino", "auto"])
def test_a_plan_for_the_cpu_lowers_too(backend):
    fast = jg.optimize_for(lambda x: jax.nn.relu(x @ KERNEL.reshape(16, -1)), backend)
    assert fast.graph(IMAGES).regions or backend == "auto"
    assert "stablehlo.dot_general" in lowered(fast, IMAGES)


def test_each_stage_of_a_placed_function():
    def split(kernel, x):
        with jg.annotate(ctx_group="first"):
            x = jnp.tanh(x)
        with jg.annotate(ctx_group="second"):
            return network(kernel, x)

    place = passes.place(dict(zip(["first", "second"], jax.devices(), strict=False)))
    stages = jg.transform(split, place).graph(KERNEL, IMAGES).regions
    modules = [lowered(stage, *(x.aval for x in stage.inputs)) for stage in stages]
    assert ["stablehlo.convolution" in module for module in modules] == [False, True]


def test_the_sparse_trainer(default_is_tpu):
    trainer = sparse.Trainer(table_loss, optax.adamw(1e-3))
    state = trainer.init(jnp.ones((2**20, 32)), IDS)
    assert trainer.report(state).sparse

    def step(leaves, ids):
        return jax.tree.leaves(trainer.step(jax.tree.structure(state).unflatten(leaves), ids))

    assert "stablehlo.scatter" in lowered(step, jax.tree.leaves(state), IDS)


def test_row_sparse_gradients_and_their_optimizers():
    tx = optim.lazy(optax.chain(optim.add_decayed_weights(0.1), optax.adam(1e-3)))
    dense = optax.chain(optim.remove_not_finite(), optim.scale_by_lr_mult(0.5))
    bags = BCSR.fromdense(jnp.eye(2, len(TABLE)))

    def step(table, ids):
        _, grads = sparse.value_and_grad(table_loss)(table, ids)
        table = optax.apply_updates(table, tx.update(grads, tx.init(table), table)[0])
        return dense.update(table, dense.init(table), table)[0], sparse.dot(bags, grads)

    assert "stablehlo.scatter" in lowered(step, TABLE, IDS)


@pytest.mark.parametrize("pool", [ops.top_left_pool, ops.bottom_right_pool, ops.center_pool])
def test_corner_pooling(pool):
    module = lowered(jax.grad(lambda x: pool(x, x * 2).sum()), IMAGES)
    assert "stablehlo.maximum" in module and "stablehlo.while" not in module


def test_a_profile_from_shapes(default_is_tpu):
    assert sum(row.flops for row in jg.profile(decoder.plain(SMALL), *decoder.shapes(SMALL)).rows)


def test_the_kernels_that_follow_a_nan(monkeypatch):
    modules = []

    def also_for_tpu(kernel, *args):
        modules.append(kernel.trace(*args).lower(lowering_platforms=("tpu",)).as_text())
        return kernel(*args)

    for name, kernel in list(vars(tags).items()):
        if isinstance(kernel, jax.stages.Wrapped):
            monkeypatch.setattr(tags, name, partial(also_for_tpu, kernel))
    assert jg.find_nan(network, KERNEL, IMAGES.at[0, 0, 0, 0].set(jnp.nan)).argument
    assert modules and not any("custom_call" in module for module in modules)
