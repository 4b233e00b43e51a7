import collections
import gc
import inspect
import itertools
import os
import traceback
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

from benchmarks import absent_gpu

XLA_FLAGS = os.environ.get("XLA_FLAGS", "")

os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_compilation_cache", False)  # or JAX hashes every program for it
# Tracing makes millions of objects that JAX's caches keep, and a full collection visits them all.
gc.set_threshold(50_000, 20, 50)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def compile_quickly(quickly):
    """Spare most of LLVM's work but keep XLA's own passes, here and in the processes we start."""
    jax.config.update("jax_disable_most_optimizations", quickly)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(quickly)
    if jax.__version_info__ < (0, 11):
        # It still has XLA's older code generator, which compiles three times as fast.
        generator = f"--xla_cpu_use_fusion_emitters={str(not quickly).lower()}"
        os.environ["XLA_FLAGS"] = f"{XLA_FLAGS} --xla_flags_reset=true {generator}"
    jax.clear_caches()


def is_optimized(item):
    return item.get_closest_marker("optimized") is not None


def pytest_configure(config):
    config.addinivalue_line("markers", "optimized: compile with XLA's defaults, as users do")
    config.addinivalue_line("markers", "gpu_compiler: compile for an absent card; see .ci/gpu")
    compile_quickly(True)


def pytest_addoption(parser):
    parser.addoption("--half", type=int, choices=[0, 1], help="run one of CI's two shares")


def is_in_half(item, half, turns):
    """The two versions of JAX take the tests of a file in turns, so each runs once."""
    body = inspect.getsource(item.function).partition("def test_")[2]
    if "nnx" in item.nodeid + body or item.path.name == "test_buffers.py":
        return True  # The newest JAX may have to skip it.
    return next(turns[item.path]) % 2 == half


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if (half := config.getoption("half")) is not None:
        turns = collections.defaultdict(lambda: itertools.count(len(turns)))
        items[:] = [item for item in items if is_in_half(item, half, turns)]
    items.sort(key=is_optimized)  # They go last, since a switch discards all that was compiled.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu_compiler") and not absent_gpu.has_compiler():
        pytest.skip("JAX's CUDA plugin is not installed; .ci/gpu runs this test")
    quickly = not is_optimized(item)
    if jax.config.read("jax_disable_most_optimizations") != quickly:
        compile_quickly(quickly)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Flax uses private parts of JAX, so a new JAX can break it. Import nnx inside the test."""
    try:
        return (yield)
    except ImportError as error:
        *_, (importer, _) = traceback.walk_tb(error.__traceback__)
        if importer.f_globals["__name__"].startswith("flax."):
            pytest.skip(f"Flax does not import on JAX {jax.__version__}: {error}")
        raise


@pytest.fixture
def outside_case():
    """Find a file of outside test data beside the checkout, or skip the test."""

    def find(name):
        path = Path(__file__).parents[2] / "shared" / "cases" / name
        if not path.exists():
            pytest.skip(f"{name} is not beside this checkout")
        return path

    return find
