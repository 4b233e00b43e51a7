import jax
import pytest

from jaxgraph.sparse import _cost


@pytest.fixture
def float64():
    """In float64 a right answer agrees to ten digits, so no fault can hide in rounding."""
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True)
def small_tables_are_sparse(request, monkeypatch):
    """Tests use tables so small that dense would be faster. `by_cost` lets the trainer choose."""
    if "by_cost" not in request.fixturenames:
        monkeypatch.setattr(_cost, "dense_time", lambda table: 1e18)


@pytest.fixture
def by_cost():
    return
