"""A gradient finds its maximum even if what runs again is one bit off."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgraph as jg
from jaxgraph import _primitives
from jaxgraph._analysis.memory import DeviceModel
from jaxgraph._jax.equations import replay
from jaxgraph._jax.interpreter import Values
from jaxgraph.passes._remat.steps.emit import with_repeats
from jaxgraph.passes._remat.steps.phases import is_repeated
from jaxgraph.passes._remat.steps.schedules import Residuals
from tests.backends.checks import normal

EXTREMA = {
    "max": lambda h: h.max(0),
    "pool by reshaping": lambda h: h.reshape(-1, 2, 6).min(1),
    "maximum": lambda h: jnp.maximum(h, 0),
    "minimum of two": lambda h: jnp.minimum(h, h[::-1] / 2),
    "clip": lambda h: jnp.clip(h, -0.5, 0.5),
    "segment_max": lambda h: jax.ops.segment_max(h, jnp.arange(40) % 5, 5),
    "cummax": lambda h: lax.cummax(h[:4]),
}


def one_bit_off(node, operands):
    """As another fusion might compute it."""
    results = replay(node.eqn, operands)
    if is_repeated(node) and node.op == "sin":
        return [jnp.asarray(np.nextafter(x, 2, dtype=x.dtype)) for x in results]
    return results


@pytest.mark.parametrize("name", EXTREMA)
def test_whatever_is_kept(name):
    step = jax.grad(lambda x: jnp.tanh(EXTREMA[name](jnp.sin(x))).sum())
    graph = jg.trace(step, x := normal(40, 6))
    residuals, repeats = Residuals(graph, DeviceModel("gpu")), 0
    makers = {value: residuals.nodes[residuals.makers[value]].op for value in residuals.early}
    for ops in itertools.combinations(["sin", "eq", "tanh", "convert_element_type", ""], 2):
        is_wanted = {*ops, *_primitives.EXTREMA}.__contains__
        kept = [v for v, op in makers.items() if is_wanted(op) and v not in residuals.unkept]
        edited = with_repeats(residuals, residuals.schedule(kept), "gpu")
        repeats += any(is_repeated(node) and node.op == "sin" for node in edited.nodes)
        (found,) = Values.of(edited.jaxpr, [x]).run(edited.nodes, one_bit_off).read(edited.outputs)
        np.testing.assert_allclose(found, step(x), atol=1e-5, err_msg=str(ops))
    assert repeats
