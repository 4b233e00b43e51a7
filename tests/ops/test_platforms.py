"""Lowering for other platforms, and running on several devices."""

import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxgraph import ops

from .oracle import assert_same, derivatives, expected, tied

COLLECTIVE = re.compile("all-gather|all-reduce|all-to-all|collective-permute")


def with_derivatives(direction="top", layout="HW", method="auto"):
    pool = partial(ops.corner_pool, direction=direction, layout=layout, method=method)
    return jax.jit(partial(derivatives, pool))


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("d",), axis_types=(axis_type,))


@pytest.mark.parametrize(
    ("platform", "method", "loops"),
    [
        ("cpu", "auto", True),
        ("cuda", "auto", False),
        ("tpu", "auto", False),
        ("cpu", "associative", False),
        ("cpu", "tiled", False),
        ("cuda", "sequential", True),
    ],
)
def test_the_platform_or_the_method_picks_the_scan(platform, method, loops):
    x = jax.ShapeDtypeStruct((128, 64), jnp.bfloat16)
    module = export.export(with_derivatives(method=method), platforms=[platform])(
        x, x
    ).mlir_module()
    assert ("stablehlo.while" in module) == loops
    assert "stablehlo.maximum" in module
    assert "custom_call" not in module


@pytest.mark.parametrize(
    ("platform", "method", "is_used"),
    [("cuda", "auto", False), ("rocm", "auto", False), ("tpu", "auto", True)]
    + [(platform, "associative", True) for platform in ("cpu", "cuda", "tpu")],
)
def test_the_associative_scan_can_be_chosen_on_any_platform(platform, method, is_used):
    pool = jax.jit(partial(ops.corner_pool, direction="top", layout="HW", method=method))
    with mock.patch.object(jax.lax, "associative_scan", wraps=jax.lax.associative_scan) as scan:
        export.export(pool, platforms=[platform])(jax.ShapeDtypeStruct((18, 2), jnp.float32))
    assert scan.called == is_used


def test_one_export_serves_several_platforms():
    x, weights = tied((18, 3))
    exported = export.export(with_derivatives(), platforms=["cuda", "cpu", "tpu"])(x, weights)
    assert_same(exported.call(x, weights), expected(x, weights, "top", "HW"))


def test_export_with_symbolic_sizes():
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("h, w"), jnp.float32)
    exported = export.export(with_derivatives(), platforms=["cpu", "cuda"])(spec, spec)
    for shape in [(1, 2), (19, 3)]:
        x, weights = tied(shape)
        assert_same(exported.call(x, weights), expected(x, weights, "top", "HW"))


@pytest.mark.parametrize("method", ["tiled", "associative"])
def test_an_unrolled_scan_refuses_a_symbolic_length(method):
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("h, 3"), jnp.float32)
    with pytest.raises(ValueError, match=r"test_platforms.py.*must know the length.*'sequential'"):
        export.export(jax.jit(lambda x: ops.corner_pool(x, "top", "HW", method=method)))(spec)


def test_the_gpu_lowering_with_a_symbolic_batch():
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("19, w"), jnp.float32)
    anywhere = [export.DisabledSafetyCheck.platform()]
    exported = export.export(with_derivatives(), platforms=["cuda"], disabled_checks=anywhere)
    x, weights = tied((19, 3))
    assert_same(exported(spec, spec).call(x, weights), expected(x, weights, "top", "HW"))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    ("spec", "direction", "shape", "method"),
    [
        (P("d"), "left", (4, 4, 16, 19), "sequential"),
        (P(None, "d"), "bottom", (4, 4, 19, 16), "sequential"),
        (P(None, "d"), "top", (4, 4, 5, 3), "sequential"),
        (P("d"), "right", (4, 4, 3, 5), "associative"),
        (P("d"), "top", (4, 4, 19, 3), "tiled"),
        (P(None, "d"), "top", (4, 4, 5, 3), "associative"),
    ],
)
def test_batch_and_channel_sharding_move_no_data(axis_type, spec, direction, shape, method):
    x, weights = tied(shape)
    sharding = NamedSharding(mesh_of(axis_type), spec)
    args = jax.device_put((x, weights), sharding)
    compiled = with_derivatives(direction, "NCHW", method).lower(*args).compile()
    assert not COLLECTIVE.search(compiled.as_text())
    actual = compiled(*args)
    assert all(a.sharding.is_equivalent_to(sharding, 4) for a in actual)
    assert_same(actual, expected(x, weights, direction, "NCHW"))


@pytest.mark.parametrize(
    ("width", "method"), [(3, "auto"), (120, "auto"), (3, "associative"), (3, "tiled")]
)
def test_inside_shard_map(width, method):
    x, weights = tied((4, 19, width))
    pool = partial(ops.corner_pool, direction="top", layout="CHW", method=method)
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        sharded = jax.shard_map(pool, in_specs=P("d"), out_specs=P("d"))
        actual = jax.jit(partial(derivatives, sharded))(x, weights)
    assert_same(actual, expected(x, weights, "top", "CHW"))


def test_vmap_over_an_explicitly_sharded_axis():
    x, weights = tied((4, 19, 30))
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        actual = jax.vmap(with_derivatives(), (None, 0))(x[0], jax.device_put(weights, P("d")))
    assert_same(actual, expected(x[[0] * 4], weights, "top", "CHW"))


def test_automatic_sharding_of_the_pooled_axis_is_correct():
    x, weights = tied((40, 110))
    args = jax.device_put((x, weights), NamedSharding(mesh_of(AxisType.Auto), P("d")))
    assert_same(with_derivatives()(*args), expected(x, weights, "top", "HW"))


def test_explicit_sharding_of_the_pooled_axis_is_refused():
    x = jax.device_put(jnp.ones((4, 3)), NamedSharding(mesh_of(AxisType.Explicit), P("d")))
    with pytest.raises(ValueError, match=r"axis 0, which is sharded.*reshard"):
        ops.corner_pool(x, "top", "HW")


def test_partial_sums_are_refused():
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        x = jax.device_put(jnp.ones((4, 3)), P("d"))
        partial_sums = jnp.dot(x.T, x, out_sharding=P(unreduced={"d"}))
        with pytest.raises(ValueError, match=r"partial sum.*reshard"):
            ops.corner_pool(partial_sums, "top", "HW")
