"""The comparison with XLA that a region must pass. Rules are broken here on purpose."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph as jg
from jaxgraph.partition.backends._openvino.library import op
from jaxgraph.partition.backends._openvino.rules import RULES, EngineRule

from .checks import normal, on_engine, spy

TABLE, WEIGHTS = normal(500, 8), normal(8, 8)
X, IDS = normal(16, 8), np.arange(16)


@pytest.fixture
def break_tanh(monkeypatch):
    def install(build):
        monkeypatch.setitem(RULES, "tanh", EngineRule(lambda _, x: build(x), elementwise=True))

    return install


BROKEN = {
    "another function": op.sigmoid,
    "a tenth of a percent": lambda x: op.multiply(op.tanh(x), np.float32(1.001)),
    "below zero only": lambda x: op.tanh(op.relu(x)),
    "NaN below zero": lambda x: op.add(op.tanh(x), op.multiply(op.sqrt(x), np.float32(0))),
    "one column": lambda x: op.multiply(op.tanh(x), np.float32([1] * 7 + [2])),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_wrong_region_stays_in_xla_with_a_note_and_a_warning(fault, break_tanh, caplog):
    break_tanh(BROKEN[fault])

    def fn(x):
        return x * 1e6, jnp.tanh(x)

    fast = jg.optimize_for(fn, "openvino")
    assert not fast.graph(X).regions
    assert "disagrees with XLA on made-up inputs (output 1" in fast.graph(X).report()
    assert "test_check.py" in caplog.text and "stays in XLA" in caplog.text
    jg.verify(fn, fast, X)


@pytest.mark.parametrize(
    ("fn", "x", "options"),
    [
        (lambda ids: jnp.tanh(jnp.take(TABLE, ids, 0)) @ WEIGHTS, IDS, {}),
        (lambda ids: jnp.tanh(jnp.maximum(ids - 300, 0) * TABLE[ids][:, 0]), IDS, {}),
        (lambda x: jnp.tanh(jnp.log(x - x / 2)), X, {}),
        (lambda x: jnp.tanh(jnp.sqrt(x - 18) / 30), X, {}),
        (lambda x: jnp.tanh(x) > 0.1, X, {}),
        (lambda x: jnp.tanh(x @ WEIGHTS) @ WEIGHTS, X, {"precision": "bf16"}),
    ],
    ids=["lookup", "high ids", "positive", "large", "boolean", "bf16"],
)
def test_inputs_are_found_that_show_the_fault(fn, x, options, break_tanh):
    assert jg.optimize_for(fn, "openvino", **options).graph(x).regions
    break_tanh(lambda x: op.multiply(op.tanh(x), np.float32(0.5)))
    assert "disagrees" in jg.optimize_for(fn, "openvino", **options).graph(x).report()


def test_each_batch_size_is_checked(break_tanh, caplog):
    break_tanh(lambda x: op.tanh(x) if len(x.shape) == 1 else op.sigmoid(x))
    fast = jg.optimize_for(jnp.tanh, "openvino")
    assert fast.graph(X[0]).regions
    jg.verify(jnp.tanh, jax.vmap(fast), X)
    assert "disagrees" in caplog.text


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.floor(x @ WEIGHTS * 1e3),
        lambda x: 1 / (x @ WEIGHTS),
        lambda x: jnp.sin(x @ WEIGHTS * 1e3),
        lambda x: jnp.take(TABLE, (abs(x @ WEIGHTS) * 1e3).astype(int) % 500, 0) @ WEIGHTS,
        lambda x: jax.nn.standardize(x).mean(),
    ],
)
def test_rounding_beside_a_step_or_a_pole_is_no_fault(fn):
    graph = jg.optimize_for(fn, "openvino").graph(normal(2048, 8))
    assert len(graph.regions) == 1 and not graph.notes


def test_a_region_that_no_inputs_suit_says_so():
    def fn(x):
        return jax.nn.relu(jnp.log(x - 1e6))

    fast = on_engine(fn, X + 2e6, check=True)
    assert "was not compared with XLA" in fast.graph(X).report()


def test_the_check_can_be_skipped():
    with spy("outputs") as compared:
        assert jg.optimize_for(jnp.tanh, "openvino", check=False).graph(X).regions
    assert not compared.called
    with pytest.raises(jg.GraphError, match="check='no'"):
        jg.optimize_for(jnp.tanh, "openvino", check="no")


FIRST_CALL = """
import jax, numpy as np, jaxgraph as jg
fast = jg.optimize_for(lambda p, x: jax.numpy.where(p, 1, x), "openvino", check=False)
args = np.array([True, False] * 8), np.full(16, 5, "int32")
print(len(fast.graph(*args).regions), *jax.jit(fast)(*args)[:2])
"""


def test_masks_are_read_right_if_the_first_inference_of_a_process_comes_from_xla():
    output = subprocess.check_output([sys.executable, "-c", FIRST_CALL], text=True)
    assert output.split() == ["1", "1", "5"]
