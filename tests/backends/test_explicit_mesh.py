"""Products whose shardings are part of their types."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgraph as jg

from .checks import agree, named, normal, notes

MESH = jax.make_mesh((2,), ("i",), (AxisType.Explicit,))


def arguments():
    return jax.device_put(normal(4, 32, 32), NamedSharding(MESH, P("i"))), normal(32, 32)


def trained(fn):
    return jax.value_and_grad(lambda *args: (fn(*args) ** 2).sum(), (0, 1))


USES = {
    "sharded batch": (jnp.matmul, trained),
    "outer vmap": (jnp.matmul, lambda fn: trained(jax.vmap(fn, (0, None)))),
    "sharded result": (lambda x, w: jnp.dot(w, w, out_sharding=P("i")), trained),
}


@pytest.mark.parametrize("name", USES)
def test_bfloat16_trains(name):
    fn, use = USES[name]
    fast = jg.optimize_for(fn, "bfloat16")
    with jax.set_mesh(MESH):
        assert len(named("jaxgraph_call", use(fast), *arguments())) == 3
        agree(fn, fast, *arguments(), use=use, rtol=2e-2)


def test_bfloat16_needs_no_mesh_context():
    fast = jg.optimize_for(jnp.matmul, "bfloat16")
    assert agree(jnp.matmul, fast, *arguments(), rtol=2e-2) > 1e-4


def test_bfloat16_leaves_an_unreduced_product():
    def fn(x, w):
        parts = jnp.einsum("bij,bik->jk", x, x, out_sharding=P(unreduced={"i"}))
        return jax.reshard(parts, P()) + w

    fast = jg.optimize_for(fn, "bfloat16")
    with jax.set_mesh(MESH):
        assert "puts off a sum" in notes(fast.graph(*arguments()))
        agree(fn, fast, *arguments(), use=trained)
