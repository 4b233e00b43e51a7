"""`python -m benchmarks.gpu`, rehearsed on the CPU."""

import dataclasses
import os
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

from benchmarks import decoder
from benchmarks.gpu import pooling, steps
from benchmarks.gpu.rows import WrongValues, check
from benchmarks.gpu.supervisor import ROOT, Part, supervise
from tests.ops import oracle

FLAGS = ["--platform", "cpu", "--size", "tiny"]


def run_command(*options, environment=None):
    """The text of each row by its label, and all that was printed."""
    command = [sys.executable, "-m", "benchmarks.gpu", "--minutes", "60", *options]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | (environment or {})
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return rows_in(done.stdout), done.stdout


def rows_in(text):
    return {line[:66].strip(): line[66:].strip() for line in text.splitlines() if ": " in line[:66]}


def test_every_row_passes_with_no_optional_package(tmp_path):
    hidden = ["openvino", "nncf", "pygraphviz", "torch", "flax", "matplotlib", "huggingface_hub"]
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules |= dict.fromkeys({hidden})"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    rows, text = run_command(environment={"PYTHONPATH": path})
    assert "at the tiny size" in text and "torch is not installed" in text
    assert all(" ms " in row for row in rows.values())
    for name, reference in [
        ("with gradient: corner_pool", "NumPy"),
        ("sparse.Trainer", "dense optax"),
        ('data: "attention"', "plain"),
        ("step: jg.optimize", "plain"),
        ("step: tuned", "plain"),
        ("memory=1 MiB", "plain"),
    ]:
        (row,) = (row for label, row in rows.items() if label.endswith(name))
        assert row.endswith(f"against {reference}")


@pytest.mark.thorough
def test_torch_is_checked_against_jax():
    pytest.importorskip("torch")
    rows, _ = run_command("--parts", "sparse", "steps", "billion")
    references = [row.split("against ")[1] for label, row in rows.items() if "torch" in label]
    assert references == ["optim.lazy", "plain", "plain"]


def test_rows_that_fail_are_named_and_the_rest_still_run(capfd):
    part = Part("faults", "tests.gpu_benchmark.faulty_rows", share=1)
    failed = supervise([part], FLAGS, deadline=time.monotonic() + 3600)
    assert failed == [f"Faults: {name}" for name in ("not a number", "raises", "wrong", "crashes")]
    rows = rows_in(capfd.readouterr().out)
    assert rows["Faults: first"].endswith("the reference")
    assert rows["Faults: raises"] == "FAILED: MemoryError('the card is full')"
    assert rows["Faults: wrong"] == "FAILED: answer is off by 0.5, and 0.01 is allowed"
    assert rows["Faults: crashes"] == "FAILED: its process ended with status 7"
    assert rows["Faults: last"].endswith("error 0.001 against first")


def test_the_deadline_stops_a_part_that_hangs(capfd):
    part = Part("endless", "tests.gpu_benchmark.endless_rows", share=1)
    assert supervise([part], FLAGS, deadline=time.monotonic() + 0.3) == [part.module]
    assert "FAILED: out of time" in capfd.readouterr().out


@pytest.mark.parametrize("found", [{"a": np.ones(3)}, {"b": np.ones(2)}, {"a": [1, np.inf]}])
def test_values_of_another_shape_name_or_size_are_wrong(found):
    with pytest.raises(WrongValues):
        check(found, {"a": np.ones(2)}, tolerance=0.5)


@pytest.mark.parametrize("direction", ["top", "right"])
def test_the_reference_for_pooling_follows_the_rule_for_ties(direction):
    x, weights = oracle.tied((2, 9, 7, 3))
    found = pooling.by_numpy(x, weights, *pooling.flow(direction, "NHWC"))
    oracle.assert_same(list(found.values()), oracle.expected(x, weights, direction)[::2])


def test_the_torch_decoder_has_the_loss_and_gradients_of_the_jax_one():
    torch = pytest.importorskip("torch")
    from benchmarks.gpu import torch_steps

    model = dataclasses.replace(steps.TINY, layers=2, batch=2, length=8, dtype="float32")
    random = np.random.default_rng(0)
    # Weights this large make attention and GELU far from linear, so a wrong variant would show.
    params = jax.tree.map(
        lambda x: random.standard_normal(x.shape, np.float32) / 2, decoder.shapes(model)[0][0]
    )
    tokens = random.integers(0, model.vocabulary, (model.batch, model.length + 1))
    twin = jax.tree.map(lambda x: torch.tensor(x, requires_grad=True), params)
    loss = torch_steps.loss(model, twin, torch.tensor(tokens))
    loss.backward()
    found = loss.item(), jax.tree.map(lambda x: x.grad.numpy(), twin)
    expected = jax.jit(jax.value_and_grad(lambda p: decoder.loss(model, p, tokens)))(params)
    assert check(steps.named_leaves(found), steps.named_leaves(expected), tolerance=1) < 2e-5
