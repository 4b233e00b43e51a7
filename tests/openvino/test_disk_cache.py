"""Engines in the folder of JAX's persistent cache."""

import contextlib
import subprocess
import sys
from unittest import mock
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgraph as jg
from jaxgraph.partition.backends._openvino import disk_cache, pool, processor

from .checks import cache_in, normal, spy

W, X = normal(512, 512) / 20, normal(4, 512)


def model(x, w=W, shift=1.0):
    return jax.nn.relu(x @ w + shift).mean(0), jnp.arange(3, dtype=jnp.bfloat16)


@pytest.fixture
def folder(tmp_path):
    with cache_in(tmp_path):
        yield tmp_path / "jaxgraph-openvino"


def compiles_after_restart(fn=model, inputs=(X,), **options):
    with (
        mock.patch.object(pool, "_by_key", WeakValueDictionary()),
        spy("_compile") as compiles,
        spy("outputs") as checks,
        spy("_run") as runs,
    ):
        fast = jg.optimize_for(fn, "openvino", **options)
        for x in inputs:
            jg.verify(fn, fast, x)
    assert runs.called and checks.called == (compiles.called and options.get("check", True))
    return compiles.call_count


def test_a_restart_compiles_and_checks_nothing(folder):
    inputs = [X, X[:3], X[:2].at[0, 0].set(np.nan)]
    assert compiles_after_restart(inputs=inputs) == 2
    assert compiles_after_restart(inputs=inputs) == 0
    assert compiles_after_restart(inputs=inputs[::-1]) == 0


def test_the_key_has_the_graph_the_weights_the_options_the_versions_and_the_cpu(folder):
    assert compiles_after_restart(check=False) == 1
    assert compiles_after_restart() == 1
    assert compiles_after_restart(lambda x: model(x, W.at[7, 7].add(1)), check=False) == 1
    assert compiles_after_restart(lambda x: model(x, shift=2.0), check=False) == 1
    for patch in (
        mock.patch.object(disk_cache.ov, "get_version", lambda: "another"),
        mock.patch.object(processor, "features", frozenset),
    ):
        with (
            patch,
            mock.patch.object(disk_cache, "_installation", disk_cache._installation.__wrapped__),
        ):
            assert compiles_after_restart(check=False) == 1
    assert compiles_after_restart(check=False) == 0


DAMAGE = {
    "empty": lambda own, other: b"",
    "cut short": lambda own, other: own[: len(own) // 2],
    "one bit": lambda own, other: own[:-70] + bytes([own[-70] ^ 1]) + own[-69:],
    "another entry": lambda own, other: other,
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_or_foreign_entry_is_rebuilt(kind, folder, caplog):
    compiles_after_restart(check=False)
    contents = {path: path.read_bytes() for path in folder.iterdir()}
    for (path, own), other in zip(contents.items(), reversed(contents.values()), strict=True):
        path.write_bytes(DAMAGE[kind](own, other))
    assert compiles_after_restart(check=False) == 1 and "built again" in caplog.text
    assert compiles_after_restart(check=False) == 0


def test_a_folder_that_cannot_be_written_costs_only_time(folder, caplog):
    folder.write_text("a file is in the way")
    assert compiles_after_restart(check=False) == 1
    assert "cannot be kept" in caplog.text


def test_the_size_limit_of_the_cache_is_kept(tmp_path):
    entries = disk_cache.DiskCache(tmp_path, "cpu", max_bytes=2500)
    for key in range(4):
        entries.save(key, np.zeros(1000, np.uint8))
    assert sum(map(entries.has, range(4))) == 2


def test_nothing_is_written_when_the_cache_is_off(folder):
    jax.config.update("jax_enable_compilation_cache", False)
    compiles_after_restart(check=False)
    assert not folder.exists()


PROCESS = """
import sys, jax, jaxgraph as jg
from tests.openvino.checks import spy
from tests.openvino.test_disk_cache import X, model
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
with spy("_compile") as compiles:
    jg.verify(model, jg.optimize_for(model, "openvino"), X)
print(compiles.call_count)
"""


@pytest.mark.parametrize("writers", [1, pytest.param(3, marks=pytest.mark.thorough)])
def test_processes_share_the_folder(writers, folder):
    command = [sys.executable, "-c", PROCESS, folder.parent]
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(subprocess.Popen(command)) for _ in range(writers)]
    assert [process.returncode for process in started] == [0] * writers
    assert compiles_after_restart() == 0
