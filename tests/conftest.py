import os
import traceback
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_num_cpu_devices", 4)
# The tests compile far longer than they run. This spares LLVM's work, and keeps XLA's own passes.
jax.config.update("jax_disable_most_optimizations", True)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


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
