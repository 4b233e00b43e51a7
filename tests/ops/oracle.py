"""Corner pooling as a plain NumPy loop, and inputs to compare it on."""

import jax
import numpy as np
from jax import export

from jaxgraph import ops

DIRECTIONS = ("top", "bottom", "left", "right")
LAYOUTS = ("NHWC", "NCHW", "HWC", "CHW", "HW")
METHODS = ("sequential", "tiled", "associative")
TIES = ("first", "last")


def pooled_axis(direction, layout):
    return layout.index("H" if direction in ("top", "bottom") else "W")


def sources(x, direction, layout, ties):
    """An index into `x` that gives, for each output, the element it copies."""
    axis = pooled_axis(direction, layout)
    lines = np.moveaxis(np.asarray(x), axis, -1)
    positions = np.zeros(lines.shape, int)
    order = range(lines.shape[-1])[:: -1 if direction in ("top", "left") else 1]
    for line in np.ndindex(lines.shape[:-1]):
        ranks = [(1, 0) if v != v else (0, v) for v in lines[line].tolist()]
        best = None
        for i in order:
            if (
                best is None
                or ranks[i] > ranks[best]
                or (ties == "last" and ranks[i] == ranks[best])
            ):
                best = i
            positions[line][i] = best
    index = list(np.indices(x.shape))
    index[axis] = np.moveaxis(positions, -1, axis)
    return tuple(index)


def expected(x, weights, direction, layout="NHWC", ties="first"):
    """The output, and the derivatives with `weights` as the tangent and as the cotangent."""
    x, weights = np.asarray(x), np.asarray(weights)
    index = sources(x, direction, layout, ties)
    gradient = np.zeros(x.shape)
    with np.errstate(invalid="ignore"):
        np.add.at(gradient, index, weights.astype(float))
    return x[index], weights[index], gradient.astype(x.dtype)


def derivatives(fn, x, weights):
    """What `expected` gives, from JAX."""
    y, tangent = jax.jvp(fn, (x,), (weights,))
    return y, tangent, jax.vjp(fn, x)[1](weights)[0]


def assert_same(actual, wanted):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_array_equal(np.asarray(got, float), np.asarray(want, float))


def check(x, weights, direction, layout="NHWC", ties="first", method="auto"):
    def pool(x):
        return ops.corner_pool(x, direction, layout, ties, method=method)

    actual = jax.jit(derivatives, static_argnums=0)(pool, x, weights)
    assert_same(actual, expected(x, weights, direction, layout, ties))


def lowered_for(platform, fn):
    """`fn` as it is lowered for `platform`, to be run on the CPU."""

    def run(*args):
        anywhere = [export.DisabledSafetyCheck.platform()]
        exported = export.export(jax.jit(fn), platforms=[platform], disabled_checks=anywhere)
        return exported(*args).call(*args)

    return run


def tied(shape, dtype=np.float32, seed=0):
    """Whole numbers after a ReLU, so that ties abound, and weights whose sums are exact."""
    random = np.random.default_rng(seed)
    x = np.maximum(np.round(random.normal(size=shape) * 3), 0)
    return x.astype(dtype), random.integers(-3, 4, shape).astype(dtype)
