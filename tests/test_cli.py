import re
import sys

import pytest

from jaxgraph.__main__ import main

MODEL = """
import jax.numpy as jnp
from jaxgraph import partition

def build():
    return lambda x, repeat: jnp.sort(jnp.sin(x)) * repeat, (jnp.arange(4.0), 2)

def bare():
    return jnp.sin

wrong = partition.Backend("wrong", partition.by_op("sin"), lower=lambda region: jnp.cos)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "model.py").write_text(MODEL, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda line: (main(line.split()), *capsys.readouterr())


@pytest.mark.thorough
@pytest.mark.optimized
def test_the_bare_command_shows_a_train_step_and_a_network(run):
    status, out, _ = run("")
    assert status == 0
    before, after = re.search(r"falls from (\d+) to (\d+) MiB", out).groups()
    assert int(after) < int(before) / 4
    assert "openvino_0" in out and out.count("matches plain JAX") == 2


def test_built_in_network(run):
    status, out, err = run("--option precision=bf16")
    assert status == 0 and "train step" not in out
    assert "openvino_0" in out and "matches plain JAX" in out and "x the speed" in out
    assert "Compiling and checking ..." in err


def test_a_users_function(run):
    status, out, _ = run("model.py:build --backend openvino")
    assert status == 0
    assert "sort at model.py:6" in out


@pytest.mark.parametrize("backend", ["", "--backend model.py:wrong"])
def test_a_profile(run, backend):
    status, out, _ = run(f"model.py:build --profile {backend}")
    assert status == 0
    assert "measured on the CPU" in out and "model.py:6" in out
    assert ("'wrong' made" in out) == bool(backend)


def test_a_mismatch_fails(run):
    status, _, err = run("model.py:build --backend model.py:wrong")
    assert status == 1
    assert "MISMATCH: output differs" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model.py", "FILE.py:NAME"),
        ("other.py:build", "no file other.py"),
        ("model.py:biuld", "Did you mean 'build'"),
        ("model.py:bare", "returns (fn, args)"),
        ("model.py:wrong", "cannot be called"),
        ("--backend openvin", "Did you mean 'openvino'"),
        ("--option precision=f16", "Choose from"),
        ("--option min_size=three", "Give a whole number"),
        ("--option backend=auto", "--backend NAME"),
        ("--rtol nan", "0 or more"),
        ("--rtol=-1", "0 or more"),
    ],
)
def test_bad_input(run, line, message):
    status, _, err = run(line)
    assert status == 2
    assert message in err
