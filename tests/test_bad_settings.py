"""A bad number, flag or name is refused at the user's line, before it can do harm."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive

import jaxgraph as jg
from jaxgraph import ops, partition, passes

X = np.ones((2, 2), np.float32)
SINES = partition.by_op("sin")
HERE = r"test_bad_settings\.py:\d+"


def graph():
    return jg.trace(jnp.sin, X)


NUMBERS = {
    "rtol": lambda n: jg.verify(jnp.sin, jnp.cos, X, rtol=n),
    "atol": lambda n: jg.verify(jnp.sin, jnp.cos, X, atol=n),
    "min_size option": lambda n: jg.optimize_for(jnp.sin, "openvino", min_size=n),
    "min_size field": lambda n: partition.Backend("b", SINES, min_size=n),
    "block_size": lambda n: partition.split("attention", block_size=n),
    "budget": passes.rematerialize,
    "depth": lambda n: jg.draw(graph(), depth=n),
    "argnum": lambda n: graph().multipliers("lr_mult", n),
    "lr_mult": lambda n: jg.annotate(lr_mult=n),
}
CHOICES = {
    "precision": lambda x: partition.split("openvino", precision=x),
    "cudnn": lambda x: partition.split("attention", cudnn=x),
    "connected": lambda x: partition.Backend("b", SINES, connected=x),
    "platforms": lambda x: partition.Backend("b", SINES, platforms=x),
    "dedup_subgraph": lambda x: (g := graph()).region(g.nodes, dedup_subgraph=x),
    "key": lambda x: graph().multipliers(x),
    "direction": lambda x: ops.corner_pool(X, x, "HW"),
    "map": lambda x: ops.corner_pool(x, "top", "HW"),
    "function": lambda x: jg.verify(jnp.sin, x, X),
    "graph to recompute": passes.rematerialize(),
    "graph to place": passes.place({}),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_bad_numbers(name):
    for value in (float("nan"), -1, "3", True, [1], np.ones(2)):
        with pytest.raises(jg.GraphError, match=HERE):
            NUMBERS[name](value)


@pytest.mark.parametrize("name", CHOICES)
def test_bad_choices(name):
    for value in (float("nan"), -1, "no", [1]):
        with pytest.raises(jg.GraphError, match=HERE):
            CHOICES[name](value)


def test_numbers_may_come_from_numpy_and_jax():
    assert jg.verify(jnp.sin, jnp.cos, X, rtol=jnp.asarray(1.0), atol=np.float32(0)) > 0
    for size in (np.int64(2), 2.0):
        assert "min_size=2 " in partition.split("openvino", min_size=size)(graph()).report()


def test_a_users_option_is_not_held_to_a_plain_annotation():
    given = []

    def lower(region, *, shift: int = 0, fast: bool = False, other: "np.missing" = None):
        given.append((shift, fast, other))
        return region

    backend = partition.Backend("b", SINES, lower=lower)
    partition.split(backend, shift=-0.5, fast="yes", other=1)(graph())
    assert given == [(-0.5, "yes", 1)]


@pytest.mark.parametrize(("name", "advice"), [("tahn", "'tanh'"), ("softmax", "by_pattern")])
def test_by_op_warns_of_a_name_that_is_no_primitive(name, advice):
    with pytest.warns(UserWarning, match=f"{HERE}.*no primitive.*{advice}") as caught:
        select = partition.by_op(name, "sin")
    assert [warning.filename for warning in caught] == [__file__]
    assert len(partition.split(partition.Backend("b", select))(graph()).regions) == 1


def test_by_op_knows_primitives_that_jax_does_not_export():
    own = Primitive("my_own")
    with warnings.catch_warnings(action="error"):
        select = partition.by_op(own.name, "remat2", "shard_map", "debug_print", "pallas_call")
    assert not select(graph().nodes[0])
