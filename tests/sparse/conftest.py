import jax
import pytest


@pytest.fixture
def float64():
    """In float64 a right answer agrees to ten digits, so no fault can hide in rounding."""
    with jax.enable_x64():
        yield
