"""Counts are compared with counts by hand. No test depends on how long anything takes."""

import re
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg
from benchmarks import decoder
from jaxgraph._display import in_bytes
from jaxgraph._profile import timeline
from jaxgraph._profile.hlo import HloModule, mark
from tests.programs import PROGRAMS

from . import models
from .models import BATCH, CLASSES, HIDDEN, WIDTH

N = 64
W = np.full((N, N), 1 / N, np.float32)
SHAPE = jax.ShapeDtypeStruct(W.shape, W.dtype)
MATMUL = 2 * N**3


def total(profile, column="flops", name="", phase=None):
    rows = [row for row in profile.rows if name in row.name and phase in (None, row.phase)]
    return sum(getattr(row, column) for row in rows)


@pytest.mark.parametrize(
    ("build", "block", "head"),
    [
        (models.linen, "Net/block{}", "Net/head"),
        (models.linen_checkpointed, "Net/block{}", "Net/head"),
        (models.nnx_split, "blocks[{}]", "head"),
        (models.equinox, "blocks[{}]", "head"),
        (models.equinox_checkpointed, "blocks[{}]", "head"),
        (models.haiku, "block{}", "head"),
        (models.keras, "block{}", "head"),
    ],
    ids=["linen", "linen-remat", "nnx", "equinox", "equinox-remat", "haiku", "keras"],
)
def test_each_layer_has_its_own_rows_in_each_phase(build, block, head):
    profile = jg.profile(*models.train_step(build))
    flops = {(row.name, row.phase): row.flops for row in profile.rows}
    matmul = 2 * BATCH * WIDTH * HIDDEN
    for number in range(2):
        for layer in ("up", "down"):
            name = f"{block.format(number)}/{layer}"
            again = "checkpointed" in build.__name__ and layer == "up"
            backward = 2 - ((number, layer) == (0, "up")) + again
            assert flops[name, "forward"] // matmul == 1, name
            assert flops[name, "backward"] // matmul == backward, name
    assert flops[head, "forward"] == BATCH * CLASSES * (2 * WIDTH + 1)
    assert flops["scale_by_adam", "update"] > 0
    assert any(re.fullmatch(r"loss/models.py:\d+", name) for name, _ in flops)
    assert all(row.seconds is None for row in profile.rows)


def test_a_model_that_is_closed_over_or_is_the_function():
    _, shapes = models.equinox()
    model = jax.tree.map(lambda x: jnp.ones(x.shape), shapes)
    x = jax.ShapeDtypeStruct((WIDTH,), np.float32)
    for fn in (model, lambda x: model(x), partial(lambda m, x: m(x), model)):
        assert {"blocks[0]/up", "blocks[1]/down"} < {row.name for row in jg.profile(fn, x).rows}


def test_a_step_that_updates_nnx_modules_in_place_leaves_them_alone():
    from flax import nnx

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))

    model = models.nnx_model()
    optimizer = nnx.Optimizer(model, models.TX, wrt=nnx.Param)
    profile = jg.profile(step, model, optimizer, jax.ShapeDtypeStruct((8, WIDTH), np.float32))
    assert total(profile, name="blocks[1]/up", phase="backward") > 0
    found = jg.find_nan(step, model, optimizer, models.X * 1e37)
    assert found.module.startswith("blocks[0]/") and found.output.startswith("args[")
    assert optimizer.step[...] == 0 and (model.head.kernel[...] == 1).all()


def test_an_nnx_module_with_state_can_be_the_function():
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.norm, self.drop = nnx.BatchNorm(N, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            return self.drop(self.norm(x))

    model = Net(nnx.Rngs(0))
    for fn in (model, model.__call__):
        assert {row.name for row in jg.profile(fn, SHAPE).rows} == {"norm", "drop"}
    assert not model.norm.mean[...].any() and model.drop.rngs.count[...] == 0


def test_plain_code_is_named_by_function_and_line():
    def dense(x):
        return x @ x

    def model(x):
        x = dense(x)
        return dense(dense(x))

    line = dense.__code__.co_firstlineno + 1
    rows = jg.profile(lambda x: model(x), SHAPE).rows
    assert [(row.name, row.flops, row.bytes) for row in rows] == [
        (f"dense (line {line + 3})/test_profile.py:{line}", MATMUL, 2 * W.nbytes),
        (f"dense (line {line + 4})/test_profile.py:{line}", 2 * MATMUL, 4 * W.nbytes),
    ]
    assert rows[0]._asdict()["source"] == f"{__file__}:{line}"


def test_a_checkpoint_has_the_same_names_in_both_passes():
    model = decoder.Model(2, 8, 2, 8, 8, 1, 4)
    rows = jg.profile(decoder.plain(model, wrap=jax.checkpoint), *decoder.shapes(model)).rows
    names = {(row.name.rpartition("/")[0], row.phase) for row in rows}
    assert {("block/attention", "forward"), ("block/attention", "backward")} < names


def test_flops_of_a_decoder_and_of_strided_convolutions():
    model = decoder.Model(1, 768, 12, 3072, 50257, 16, 1024)
    layer = 4 * model.width**2 + 2 * model.width * (model.hidden + model.length)
    forward = 2 * model.batch * model.length * (layer + model.width * model.vocabulary)
    profile = jg.profile(decoder.plain(model), *decoder.shapes(model))
    assert total(profile, phase="forward") == pytest.approx(forward, 0.01)
    assert total(profile, phase="backward") == pytest.approx(2 * forward, 0.01)
    assert profile.peak[0].name.startswith("cross_entropy") and "50257" in profile.peak[0].type
    assert re.search(r"jg.optimize would save an estimated [\d.]+ GiB", str(profile))

    def convolved(x, w):
        return lax.conv(x, w, (2, 2), "SAME").sum()

    shapes = (jax.ShapeDtypeStruct(x, np.float32) for x in ((1, 8, 16, 16), (4, 8, 3, 3)))
    assert total(jg.profile(jax.grad(convolved, (0, 1)), *shapes)) == 2 * 2 * 4 * 8 * 8 * 72


@pytest.mark.parametrize("stride", [1, 2])
def test_the_zeros_of_a_transposed_convolution_are_not_counted(stride):
    x, w = (jax.ShapeDtypeStruct(x, np.float32) for x in ((1, 7, 7, 8), (3, 3, 8, 4)))
    up = partial(lax.conv_transpose, strides=(stride, stride), padding="VALID")
    assert total(jg.profile(up, x, w)) == 2 * 7 * 7 * 3 * 3 * 8 * 4


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_the_peak_names_the_values_inside_loops_and_checkpoints(wrap):
    def layer(h, w):
        with jax.named_scope("wide"):
            wide = jnp.tanh(h @ w)
        return wide @ w.T, None

    def step(ws, h):
        return ws - jax.grad(lambda ws: lax.scan(wrap(layer), h, ws)[0].sum())(ws)

    ws, h = (jax.ShapeDtypeStruct(x, np.float32) for x in ((3, 8, 512), (256, 8)))
    profile = jg.profile(step, ws, h)
    assert any(x.name == "wide" and "256,512]" in x.type for x in profile.peak[:2])
    assert f"an estimated {in_bytes(sum(x.bytes for x in profile.peak))}." in str(profile)
    assert "48.0 KiB of results" in str(profile)
    assert "0 B more for results" in str(jg.profile(jax.jit(step, donate_argnums=0), ws, h))


def test_loops_count_their_iterations():
    def repeat(x, stop):
        return lax.while_loop(lambda s: s[0] < stop, lambda s: (s[0] + 2, s[1] @ x), (0, x))[1]

    def fn(x, stop):
        def body(h, i):
            return lax.cond(i < 2, lambda: repeat(h, stop), lambda: h), None

        return lax.scan(body, x, jnp.arange(5))[0]

    assert total(jg.profile(repeat, SHAPE, 13)) // MATMUL == 7
    guessed = jg.profile(fn, SHAPE, np.int32(6))
    assert total(guessed) // MATMUL == 5
    assert "One iteration is counted of: while at test_profile.py" in str(guessed)
    run = jg.profile(fn, W, np.int32(6))
    assert total(run) // MATMUL == 2 * 3 and "is counted of" not in str(run)


def test_every_device_counts_and_unknown_work_is_noted():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "i")
    split = jax.shard_map(lambda x: x @ W, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    assert total(jg.profile(split, SHAPE)) == MATMUL
    assert "FLOPs are not counted for: fft at" in str(jg.profile(jnp.fft.fft, SHAPE))


@pytest.mark.parametrize("is_scanned", [False, True])
def test_saved_bytes_are_the_residuals(is_scanned):
    @jax.named_scope("layer")
    def layer(h, w):
        return jnp.tanh(jnp.tanh(h @ w) @ w)

    def loss(w, h, layer):
        if is_scanned:
            return lax.scan(lambda h, _: (layer(h, w), None), h, length=4)[0].sum()
        return layer(layer(layer(layer(h, w), w), w), w).sum()

    plain, checkpointed = (
        total(jg.profile(jax.grad(loss), SHAPE, SHAPE, f), "saved_bytes") / W.nbytes
        for f in (layer, jax.checkpoint(layer))
    )
    assert checkpointed == 3 + is_scanned and plain >= 8
    assert is_scanned or plain == 8


def test_times_are_placed_and_nothing_is_donated_or_written():
    calls = jax.new_ref(0)

    def step(state, x):
        def loss(w):
            with jax.named_scope("first@home"):
                h = jnp.tanh(x @ w)
            with jax.named_scope("rest"):
                return lax.scan(lambda h, _: (jax.nn.relu(h @ w), None), h, length=3)[0].sum()

        calls[...] += 1
        return state - jax.grad(loss)(state)

    state = jnp.array(W)
    profile = jg.profile(jax.jit(step, donate_argnums=0), state, W)
    for phase in ("forward", "backward"):
        assert total(profile, "seconds", "first@home", phase) > 0
        assert total(profile, "seconds", "rest", phase) > 0
    assert total(profile, "seconds", phase="update") > 0
    assert "measured on the CPU" in str(profile) and "XLA reserves" in str(profile)
    assert (state == W).all() and calls[...] == 0


def test_an_optimized_step_keeps_its_names():
    def loss(h, words):
        with jax.named_scope("logits"):
            logits = h @ words.T
        with jax.named_scope("softmax"):
            return jax.nn.logsumexp(logits, axis=-1).mean()

    fast = jg.optimize(jax.jit(jax.value_and_grad(loss)))
    args = np.ones((2048, 8), np.float32), np.ones((16384, 8), np.float32)
    assert fast.graph(*args).regions
    profile = jg.profile(fast, *args)
    assert total(profile, name="logits") == 2 * 2 * 2048 * 16384 * 8
    assert total(profile, "seconds", "logits") > 0 and total(profile, "seconds", "softmax") > 0
    assert total(profile, "bytes") < 2048 * 16384 and "would save none" in str(profile)


HLO = f"""
%fused (a: f32[4,8], b: f32[8,2]) -> f32[4,2] {{
  %a = f32[4,8]{{1,0}} parameter(0)
  %b = f32[8,2]{{1,0}} parameter(1)
  %dot = f32[4,2]{{1,0}} dot(%a, %b), lhs_contracting_dims={{1}}, metadata={{op_name="{mark(1)}"}}
  ROOT %exp = f32[4,2]{{1,0}} exponential(%dot), metadata={{op_name="{mark(7)}/{mark(2)}/exp"}}
}}
ENTRY %main (x: f32[4,8], y: f32[8,2]) -> f32[4,2] {{
  %x = f32[4,8]{{1,0}} parameter(0)
  %y = f32[8,2]{{0,1}} parameter(1)
  %copy.1 = f32[8,2]{{1,0}} copy(%y)
  %fusion = f32[4,2]{{1,0}} fusion(%x, %copy.1), kind=kLoop, calls=%fused
  ROOT %copy.2 = f32[4,2]{{1,0}} copy(%fusion)
}}
"""


def test_a_fused_kernel_is_shared_by_flops_and_a_copy_goes_to_its_reader():
    shares = partial(HloModule(HLO).shares, alone=False)
    assert shares("fusion") == shares("copy.1") == {1: 128 / 136, 2: 8 / 136}
    assert shares("copy.2") == {}


def test_a_kernel_on_several_threads_lasts_until_its_end_but_not_while_it_waits():
    spans = [(timeline.RUN, 0, 10), ("fusion", 1, 2), ("copy.1", 3, 5), ("end: fusion", 8, 8)]
    events = [
        SimpleNamespace(name=name, start_ns=a * 1e9, end_ns=b * 1e9, duration_ns=(b - a) * 1e9)
        for name, a, b in spans
    ]
    plane = SimpleNamespace(name="/host:CPU", lines=[SimpleNamespace(events=events)])
    run = timeline.median_run(SimpleNamespace(planes=[plane]), HloModule(HLO))
    assert (run.kernels, run.idle) == ({"copy.1": 2, "fusion": 5}, 3)


@pytest.mark.thorough
@pytest.mark.parametrize("name", PROGRAMS)
def test_awkward_programs(name):
    fn, args, _ = PROGRAMS[name]()
    profile = jg.profile(fn, *args)
    assert total(profile, "seconds") > 0 and "Profile of" in profile._repr_html_()
    assert "<svg" in jg.draw(profile)._repr_svg_()


def test_bad_input(tmp_path):
    with pytest.raises(jg.GraphError, match="where a function belongs"):
        jg.profile(W)
    with pytest.raises(jg.GraphError, match=r"test_profile.py:\d+ .* symbolic shape"):
        jg.profile(jnp.sin, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32))
    with jax.profiler.trace(tmp_path), pytest.raises(jg.GraphError, match="Call it outside"):
        jg.profile(jnp.sin, W)
