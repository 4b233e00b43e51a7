"""Matmuls and convolutions in the one form that XLA's bfloat16 kernel for the CPU takes.

XLA's matmuls use bfloat16 instructions and its convolutions do not, so those go through im2col.
The kernel needs the left operand's summed axes last. Older JAX chooses it first, then folds
neighbouring transposes into the matmul, and fails when that runs. It drops a barrier too early for
one to help.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_FOLDS_TOO_LATE = jax.__version_info__ < (0, 12, 2)


def cpu_dot(left: Any, right: Any, numbers: Any, left_is_joined: bool) -> Any:
    """No transpose crosses a join of arrays, so patches are spared the mask, which slows them."""
    if not _FOLDS_TOO_LATE:
        return lax.dot_general(left, right, numbers, preferred_element_type=jnp.float32)
    (summed, right_summed), (batch, right_batch) = numbers
    axes = tuple(range(left.ndim))
    free = [axis for axis in axes if axis not in (*summed, *batch)]
    if (order := (*batch, *free, *summed)) != axes or not left_is_joined:
        left = _held_in_order(lax.transpose(left, order))
    numbers = (axes[len(batch) + len(free) :], right_summed), (axes[: len(batch)], right_batch)
    return _unchanged(lax.dot_general(left, right, numbers, preferred_element_type=jnp.float32))


def _unchanged(x: Any) -> Any:
    """The same numbers, through an operation that a later transpose does not cross."""
    kind = jnp.finfo(x.dtype)
    return lax.reduce_precision(x, exponent_bits=kind.nexp, mantissa_bits=kind.nmant)


def _held_in_order(x: Any) -> Any:
    """The same numbers, through a mask that an earlier transpose does not cross.

    It would cross one that varies along a single axis. An update of `x` stops it too, but keeps
    the loop that makes `x` from being vectorized.
    """
    places = sum(lax.broadcasted_iota(jnp.uint32, x.shape, axis) for axis in range(x.ndim))
    return jnp.where(jnp.uint32(2**32 - 1) != places, x, 0)


def im2col_convolution(params: Mapping[str, Any], images: Any, kernel: Any) -> Any:
    """`conv_general_dilated` with these parameters."""
    (batch, channels, *spatial), (filters, depth, *taps), result = params["dimension_numbers"]
    rank = len(spatial)
    images = lax.transpose(images, (batch, *spatial, channels))
    kernel = lax.transpose(kernel, (*taps, depth, filters))
    margins = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(0, 0, 0), *((low, high, gap - 1) for (low, high), gap in margins), (0, 0, 0)]
    if any(map(any, padding)):
        images = lax.pad(images, jnp.zeros((), images.dtype), padding)
    # One axis at a time takes a slice for each row and column of the kernel, not for each tap.
    for axis in reversed(range(rank)):
        stride, gap = params["window_strides"][axis], params["rhs_dilation"][axis]
        images = _windows(images, 1 + axis, 1 + rank, kernel.shape[axis], stride, gap)
    output = _multiply(images, kernel, params["feature_group_count"], params["batch_group_count"])
    axes = (result[0], *result[2:], result[1])
    return lax.transpose(output, [axes.index(axis) for axis in range(rank + 2)])


def _windows(x: Any, axis: int, new_axis: int, taps: int, stride: int, gap: int) -> Any:
    """`x` with a window at each place along `axis`, and the taps of each along `new_axis`."""
    count = (x.shape[axis] - (taps - 1) * gap - 1) // stride + 1

    def every(step: int, start: int, length: int) -> Any:
        return lax.slice_in_dim(x, start, start + (length - 1) * step + 1, step, axis)

    if gap == 1 and stride == taps:
        shape = (*x.shape[:axis], count, taps, *x.shape[axis + 1 :])
        return jnp.moveaxis(every(1, 0, count * taps).reshape(shape), axis + 1, new_axis)
    if taps <= count:
        return jnp.stack([every(stride, tap * gap, count) for tap in range(taps)], new_axis)
    # The gradient of a kernel has a few large windows.
    windows = [jnp.moveaxis(every(gap, i * stride, taps), axis, new_axis - 1) for i in range(count)]
    return jnp.stack(windows, axis)


def _multiply(patches: Any, kernel: Any, channel_groups: int, batch_groups: int) -> Any:
    """(batch, *places, *taps, channels) by (*taps, depth, filters)."""
    rank, groups = kernel.ndim - 2, channel_groups * batch_groups
    if groups == 1:
        return jnp.tensordot(patches, kernel, rank + 1)
    kernel = kernel.reshape(*kernel.shape[:-1], groups, -1)
    if channel_groups > 1:
        patches = jnp.moveaxis(patches.reshape(*patches.shape[:-1], groups, -1), -2, 0)
    else:
        patches = patches.reshape(groups, -1, *patches.shape[1:])
    summed = (tuple(range(rank + 2, patches.ndim)), tuple(range(rank + 1)))
    output = jnp.moveaxis(lax.dot_general(patches, kernel, (summed, ((0,), (rank + 1,)))), 0, -2)
    return output.reshape(*output.shape[:-2], -1)
