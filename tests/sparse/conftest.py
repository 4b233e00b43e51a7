import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiles():
    """These tests compile far longer than they run, so leave the machine code unoptimized."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def float64():
    """In float64 a right answer agrees to ten digits, so no fault can hide in rounding."""
    with jax.enable_x64():
        yield
