"""Bad arguments get an error that lists what is accepted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgraph import ops

MAP = np.ones((1, 2, 3, 4), np.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"direction": "up"},
            "direction must be one of 'top', 'bottom', 'left', 'right'; got 'up'",
        ),
        ({"direction": 1}, "direction must be one of .*; got 1"),
        ({"direction": ["top"]}, "direction must be one of .*; got a list"),
        (
            {"layout": "nhwc"},
            "layout must be one of 'NHWC', 'NCHW', 'HWC', 'CHW', 'HW'; got 'nhwc'",
        ),
        (
            {"layout": "HW"},
            r"needs an array of rank 2; got shape \(1, 2, 3, 4\).*'NCHW' \(rank 4\)",
        ),
        ({"ties": "split"}, "ties must be one of 'first', 'last'; got 'split'"),
        ({"method": "fast"}, "method must be one of 'auto', 'sequential', 'associative', 'tiled'"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ValueError, match=message):
        ops.corner_pool(MAP, **{"direction": "top", **options})


@pytest.mark.parametrize("dtype", [bool, np.complex64, jnp.float8_e4m3fn, jnp.int4, object, "U1"])
def test_wrong_dtypes(dtype):
    with pytest.raises(TypeError, match=r"float16, bfloat16, float32, float64, int8.*astype"):
        ops.corner_pool(np.zeros(MAP.shape, dtype), "top")


def test_things_that_are_not_maps():
    with pytest.raises(TypeError, match=r"got list\. Convert it with jnp\.asarray"):
        ops.corner_pool([[1.0]], "top", "HW")
    with pytest.raises(TypeError, match="got key"):
        ops.corner_pool(jax.random.key(0), "top")


@pytest.mark.parametrize("pool", [ops.top_left_pool, ops.bottom_right_pool, ops.center_pool])
def test_two_maps_must_fit_each_other_and_the_layout(pool):
    with pytest.raises(ValueError, match=r"same shape; got \(1, 2, 3, 4\) and \(1, 2, 3, 1\)"):
        pool(MAP, MAP[..., :1])
    with pytest.raises(ValueError, match="layout must be one of"):
        pool(MAP, MAP, "NC")
