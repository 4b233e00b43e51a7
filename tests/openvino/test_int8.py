"""precision="int8": what is rounded, what the report says, and what is refused."""

import importlib.util
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph.partition.backends import _openvino
from jaxgraph.partition.backends._openvino import (
    calibration,
    int8_ops,
    library,
    processor,
    quantise,
)

from .checks import cache_in, normal, spy

needs_nncf = pytest.mark.skipif(not importlib.util.find_spec("nncf"), reason="NNCF is absent")
UP, DOWN, BIAS = normal(64, 128) / 8, normal(128, 64) / 11, normal(128)
X, DATA = normal(16, 64), [(normal(32, 64, seed=seed),) for seed in (1, 2)]


def mlp(x):
    return jax.nn.gelu(x @ UP + BIAS) @ DOWN


def in_int8(fn, data=DATA, **options):
    return jg.optimize_for(fn, "openvino", precision="int8", calibration=data, **options)


def notes(fast, *args):
    return " ".join(map(str, fast.graph(*args).notes))


def share(fast, *args):
    return float(re.search(r"([\d.]+)% of the FLOPs run in int8", notes(fast, *args))[1])


def error(fn, fast, *args):
    exact, rounded = (np.asarray(f(*args), np.float32) for f in (fn, fast))
    return np.linalg.norm(rounded - exact) / np.linalg.norm(exact)


def kernels(fast, *args):
    """The types in which OpenVINO really runs the layers."""
    with spy("_run") as runs:
        jax.block_until_ready(fast(*args))
    model = runs.call_args.args[0]._family.compiled.model.get_runtime_model()
    infos = [node.get_rt_info() for node in model.get_ordered_ops()]
    layers = [x for x in infos if x["layerType"].astype(str) in ("Convolution", "FullyConnected")]
    return ["int8" if x["runtimePrecision"].astype(str) in ("u8", "i8") else "f32" for x in layers]


@needs_nncf
@pytest.mark.parametrize("as_convolution", [True, False])
def test_dense_layers_run_in_int8_and_the_report_is_true(as_convolution, monkeypatch, capsys):
    # The weights still suit this CPU, whichever kernel is asked for.
    other_cpu = type("Processor", (), {"may_lack_vnni": lambda: as_convolution})
    monkeypatch.setattr(int8_ops, "processor", other_cpu)
    fast = in_int8(mlp)
    assert kernels(fast, X) == ["int8", "int8"] and 90 < share(fast, X) < 100
    assert fast(X).dtype == np.float32 and 1e-3 < error(mlp, fast, X) < 0.06
    reported = float(re.search(r"relative error of ([\d.]+)", notes(fast, X))[1])
    assert reported == pytest.approx(max(error(mlp, fast, *args) for args in DATA), rel=0.05)
    assert ("no VNNI" in notes(fast, X)) == processor.lacks_vnni()
    assert capsys.readouterr().out == ""


@needs_nncf
def test_one_calibration_serves_every_size_and_transformation():
    w = normal(64, 4096) / 8

    def fn(x):
        return jnp.tanh(x @ w) @ w.T

    fast = in_int8(fn, [DATA[0], (normal(5, 64),)])
    whole = jax.jit(fast)(X)
    with spy("_compile") as compiles:
        for rows in (3, 4):
            np.testing.assert_allclose(fast(X[:rows]), whole[:rows], atol=0.2)
    assert compiles.call_count == 1 and kernels(fast, X) == ["int8", "int8"]
    np.testing.assert_allclose(jax.vmap(fast)(X.reshape(2, 8, 64)).reshape(16, 64), whole, atol=0.2)
    jg.verify(jax.grad(lambda x: fn(x).sum()), jax.grad(lambda x: fast(x).sum()), X)
    jg.verify(fn, fast, X.at[0, 0].set(np.nan))


def convolve(x, *kernel, stride=1, groups=1):
    w = normal(*kernel) / np.sqrt(np.prod(kernel[:3]))
    layout = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", None, None, layout, groups)
    # A batch norm, with negative scales and one of zero.
    return (y - normal(kernel[3]) / 4) * np.resize(np.float32([0, 1, -1, 2]), kernel[3]) + 0.1


@needs_nncf
def test_convolutions_with_norms_shortcuts_and_groups():
    def net(x):
        x = jax.nn.relu(convolve(x, 3, 3, 3, 16, stride=2))
        x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 1, 1, 1), "SAME")
        y = jax.nn.relu(convolve(x, 3, 3, 1, 16, groups=16))
        x = jax.nn.relu(x + convolve(y, 1, 1, 16, 16))
        return convolve(x, 3, 3, 8, 8, groups=2)

    fast, x = in_int8(net, [(normal(4, 8, 8, 3, seed=1),)]), normal(2, 8, 8, 3)
    assert kernels(fast, x) == ["int8"] * 4 and error(net, fast, x) < 0.06


def random_layer(rng, seed):
    """A layer and the shape of its input, with random axes, sides and windows."""
    if rng.random() < 0.5:
        names = ("".join(rng.permutation(list(s))) for s in (rng.choice(["k", "ak", "abkl"]), "km"))
        data, own = names
        own += rng.choice(["", "n"]) + "l" * ("l" in data)
        size = dict(zip("abklmn", rng.integers(3, 9, 6).tolist(), strict=True))
        w, result = normal(*map(size.get, own), seed=seed), sorted({*data} ^ {*own})
        forms = [(f"{data},{own}", lambda x: (x, w)), (f"{own},{data}", lambda x: (w, x))]
        spec, operands = forms[rng.integers(2)]
        return lambda x: jnp.einsum(f"{spec}->{''.join(result)}", *operands(x)), map(size.get, data)
    rank, groups = int(rng.integers(1, 3)), int(rng.choice([1, 1, 2, 8]))
    w = normal(int(rng.choice([8, 16])), 8 // groups, *rng.integers(1, 4, rank).tolist(), seed=seed)
    strides, dilations = (tuple(rng.integers(1, 3, rank).tolist()) for _ in range(2))
    padding = rng.integers(0, 3, (rank, 2)).tolist()
    settings = {"rhs_dilation": dilations, "feature_group_count": groups}
    return lambda x: lax.conv_general_dilated(x, w, strides, padding, **settings), (
        2,
        8,
        *[7] * rank,
    )


@needs_nncf
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(1, 8))]
)
def test_generated_layers_beside_their_neighbours(seed):
    rng = np.random.default_rng(seed)
    steps = [lambda y: y, jax.nn.relu, jnp.tanh, jax.nn.silu, lambda y: 2 - y, lambda y: y * -3 + 1]
    moves = [lambda y: y, jnp.ravel, jnp.transpose, lambda y: y.reshape(-1, y.shape[0])]
    layers, shapes = zip(*(random_layer(rng, number) for number in range(6)), strict=True)
    around = rng.choice(steps, (len(layers), 3))
    xs, moves = [normal(*shape) for shape in shapes], rng.choice(moves, len(layers))

    def fn(xs):
        parts = zip(layers, around, moves, xs, strict=True)
        return [c(move(b(f(a(x)) / 4))) for f, (a, b, c), move, x in parts]

    fast = in_int8(fn, [(xs,)])
    assert len(fast.graph(xs).regions) == 1 and share(fast, xs) > 10
    for exact, rounded in zip(fn(xs), fast(xs), strict=True):
        assert np.linalg.norm(rounded - exact) < 0.08 * np.linalg.norm(exact)


@needs_nncf
def test_marked_layers_and_those_that_feed_an_angle_stay_in_float32():
    def fn(x):
        with jg.annotate(precision="f32"):
            marked = lax.scan(lambda h, _: (h @ DOWN[:64], None), x, length=1)[0]
        return x @ UP, marked, jnp.sin(x @ UP * 30)

    fast = in_int8(fn)
    gaps = [abs(a - b).max() for a, b in zip(fn(X), fast(X), strict=True)]
    assert gaps[0] > 1e-2 and max(gaps[1:]) < 1e-3
    assert "2 of 3 matmuls" in notes(fast, X) and 30 < share(fast, X) < 45


@needs_nncf
def test_a_layer_that_rounding_would_ruin_keeps_its_inputs():
    outlier = DATA[0][0].at[0].multiply(1000)
    fast = in_int8(lambda x: x @ UP, [(outlier,)])
    assert "100.0% have only their weights in int8" in notes(fast, X)
    assert all(1e-3 < error(lambda x: x @ UP, fast, x) < 0.02 for x in (outlier, X))


@needs_nncf
@pytest.mark.parametrize("check", [True, False])
def test_a_single_vector(check):
    fast = in_int8(mlp, [(row,) for row in DATA[0][0]], check=check)
    assert kernels(fast, X[0]) == ["int8", "int8"]
    assert 1e-3 < error(jax.vmap(mlp), jax.vmap(fast), X) < 0.06


@needs_nncf
def test_a_few_rows_of_calibration_data_are_not_taken_for_the_whole_range(monkeypatch):
    widened = error(mlp, in_int8(mlp, [(DATA[0][0][:4],)]), X)
    monkeypatch.setattr(quantise, "_ENOUGH_ROWS", 1)
    assert widened < 0.6 * error(mlp, in_int8(mlp, [(DATA[0][0][:4],)]), X)


@needs_nncf
@pytest.mark.parametrize("scale", [10, 1e-3])
def test_inputs_that_are_unlike_the_calibration_data_get_one_warning(scale, caplog):
    fast = in_int8(mlp)
    for x in (X, X * 0, X):
        fast(x).block_until_ready()
    assert not caplog.text
    for _ in range(5):
        fast(X * scale).block_until_ready()
    assert caplog.text.count("does not fit the calibrated range") == 1


@needs_nncf
def test_a_length_whose_pooled_values_outgrow_the_range_gets_the_warning(caplog):
    first, last = normal(64, 64, seed=1) / 8, normal(64, 10, seed=2) / 8
    data = [(normal(64, length, 64, seed=length),) for length in (16, 48)]
    fast = in_int8(lambda x: (x @ first).mean(1) @ last, data)
    fast(normal(8, 30, 64)).block_until_ready()
    assert not caplog.text
    fast(normal(8, 2, 64)).block_until_ready()
    assert "does not fit the calibrated range" in caplog.text


@needs_nncf
def test_threads_that_start_at_once_calibrate_once():
    fast, stdout = jax.jit(in_int8(mlp)), sys.stdout
    with (
        mock.patch.object(calibration, "quantise", wraps=calibration.quantise) as calls,
        ThreadPoolExecutor(3) as threads,
    ):
        errors = list(threads.map(lambda rows: error(mlp, fast, X[:rows]), (4, 5, 6)))
    assert calls.call_count == 1 and sys.stdout is stdout and max(errors) < 0.06


@needs_nncf
def test_scanned_layers_in_bfloat16():
    stacked = (normal(2, 64, 64) / 8).astype(jnp.bfloat16)

    def fn(x):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, stacked)[0]

    x = X.astype(jnp.bfloat16)
    fast = in_int8(fn, [(DATA[0][0].astype(jnp.bfloat16),)])
    assert share(fast, x) > 90 and fast(x).dtype == jnp.bfloat16 and error(fn, fast, x) < 0.06


@needs_nncf
def test_the_self_check_catches_a_wrong_int8_layer(monkeypatch):
    dequantised = int8_ops._dequantised
    monkeypatch.setattr(int8_ops, "_dequantised", lambda w, s, n: dequantised(w, s * 1.1, n))
    fast = in_int8(mlp)
    assert "disagrees with XLA" in notes(fast, X) and share(fast, X) == 0
    jg.verify(mlp, fast, X)


@needs_nncf
def test_a_restart_needs_no_calibration_unless_the_data_is_new(tmp_path, monkeypatch):
    with cache_in(tmp_path):
        expected = (first := in_int8(mlp))(X)
        monkeypatch.setattr(calibration, "quantise", None)
        again = cloudpickle.loads(cloudpickle.dumps(first))
        np.testing.assert_array_equal(again(X), expected)
        assert notes(again, X) == notes(first, X)
        with pytest.raises(TypeError, match="not callable"):
            in_int8(mlp, DATA[:1])(X)


@needs_nncf
def test_notes_say_when_nothing_can_be_rounded(monkeypatch):
    assert "frozen weights" in notes(in_int8(jnp.matmul, [(X, UP)]), X, UP)
    assert "only zeros" in notes(in_int8(lambda x: x @ UP, [(X * 0,)]), X)
    monkeypatch.setattr(_openvino, "has_int8", lambda: False)
    fast = in_int8(mlp)
    assert "gains nothing from int8" in notes(fast, X)
    jg.verify(mlp, fast, X)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "needs data for precision='int8'"),
        ([], "no calibration data"),
        (X, "as calibration. Give"),
        ([X], r"an array as calibration\[0\]"),
        ([(X,), (X * np.nan,)], r"a NaN or an infinity in calibration\[1\]"),
        *(
            pytest.param(*case, marks=needs_nncf)
            for case in [
                ([(X[:, :5],)], r"calibration\[0\], which holds \(float32\[16,5\]\)"),
                ([(X, X)], "cannot call the function"),
                ([(X[None],)], "numbers of axes"),
                ([(X.astype(int),)], r"int32\[16,64\]"),
                ([(X[:0],)], "an empty array"),
            ]
        ),
    ],
)
def test_bad_calibration_data(data, message):
    with pytest.raises(jg.GraphError, match=f"test_int8.py.*{message}"):
        in_int8(mlp, data)(X)


@needs_nncf
def test_a_pass_without_its_function_needs_the_shapes_of_the_call():
    fast = jg.transform(mlp, jg.partition.split("openvino", precision="int8", calibration=DATA))
    with pytest.raises(jg.GraphError, match=r"use jg\.optimize_for"):
        fast(X)
    assert share(fast, *DATA[0]) > 90


def test_calibration_without_int8_and_int8_without_nncf(monkeypatch):
    with pytest.raises(jg.GraphError, match="Add precision='int8'"):
        jg.optimize_for(mlp, "openvino", calibration=DATA)
    monkeypatch.setitem(sys.modules, "nncf", None)
    with pytest.raises(jg.GraphError, match='pip install "nncf'):
        in_int8(mlp)


def test_telemetry_is_off_before_nncf_is_imported(monkeypatch):
    class Spy:
        def find_spec(self, name, *_):
            raise ImportError(os.environ["NNCF_CI"] + os.environ["OPENVINO_TELEMETRY_OPTOUT"])

    monkeypatch.delenv("NNCF_CI", raising=False)
    monkeypatch.delitem(sys.modules, "nncf", raising=False)
    with monkeypatch.context() as patch, pytest.raises(ImportError, match=r"^11$"):
        patch.setattr(sys, "meta_path", [Spy()])
        library.import_nncf()
