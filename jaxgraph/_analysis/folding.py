"""Computing with real arrays from anywhere: while JAX is tracing, or inside a callback."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jaxlib import xla_client
from numpy.typing import NDArray

from jaxgraph._core import Node
from jaxgraph._jax.types import dtype_of, shape_of
from jaxgraph._primitives import ELEMENTWISE, IDENTITIES

T = TypeVar("T")

# On one device these return their operands.
UNCHANGING = IDENTITIES | {"device_put", "optimization_barrier"}
# XLA would compile each of these for each shape, which takes longer than all else in a large model.
_FLOAT32_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: (1 / np.sqrt(x.astype(np.float64))).astype(np.float32),
}


def apart(work: Callable[[], T]) -> T:
    """Call `work` in a new thread, which is outside every trace and mesh, on a device of its own.

    The caller's device is busy during a callback, so work queued on it would never start.
    """
    return start(work).result()


def start(work: Callable[[], T]) -> Future[T]:
    """Like `apart`, without waiting."""
    device, x64 = _own_device(), jax.enable_x64.value

    def on_own_device() -> T:
        with (
            jax.default_device(device),
            jax.enable_x64(x64),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.disable_jit(False),
            jax.transfer_guard("allow"),
        ):
            return work()

    thread = ThreadPoolExecutor(1)
    result = thread.submit(on_own_device)
    thread.shutdown(wait=False)
    return result


@functools.cache
def _own_device() -> Any:
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]


def on_one_device(node: Node, operands: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """Like `rebind`, but off whatever mesh the node was traced on. Call it under `apart`."""
    if node.op in UNCHANGING:
        return operands
    # A literal may be a Python number, which would take its dtype from this thread's settings.
    pairs = zip(operands, node.inputs, strict=True)
    typed = [
        np.asarray(x).astype(dtype_of(v)) if x is getattr(v, "val", None) else x for x, v in pairs
    ]
    params = {key: None if key.endswith("sharding") else v for key, v in node.params.items()}
    result = node.eqn.primitive.bind(*typed, **(params | changes))
    return result if node.eqn.primitive.multiple_results else [result]


def fold(node: Node, arrays: Sequence[NDArray[Any]]) -> Sequence[Any]:
    """The results of a node whose operands are all constants. Call it under `apart`.

    An array may have size one along an axis where it only repeats, and a result may too.
    """
    params, result = node.params, shape_of(node.outputs[0])
    if node.op == "broadcast_in_dim":
        sizes = dict(zip(params["broadcast_dimensions"], arrays[0].shape, strict=True))
        return [arrays[0].reshape([sizes.get(axis, 1) for axis in range(len(result))])]
    types: list[Any] = [value.aval for value in (*node.inputs, *node.outputs)]
    if node.op in _FLOAT32_ARITHMETIC and all(aval.dtype == np.float32 for aval in types):
        with np.errstate(all="ignore"):
            return [_FLOAT32_ARITHMETIC[node.op](*arrays)]
    if node.op in ELEMENTWISE and node.op not in UNCHANGING:
        if node.op == "convert_element_type" and arrays[0].dtype == params["new_dtype"]:
            return arrays
        return on_one_device(node, np.broadcast_arrays(*arrays))
    whole = [np.broadcast_to(x, shape_of(v)) for x, v in zip(arrays, node.inputs, strict=True)]
    if node.op == "transpose":
        return [whole[0].transpose(params["permutation"])]
    if node.op == "squeeze" or (node.op == "reshape" and params.get("dimensions") is None):
        return [whole[0].reshape(result)]
    if node.op == "slice":
        steps = params["strides"] or [1] * len(result)
        return [whole[0][*map(slice, params["start_indices"], params["limit_indices"], steps)]]
    return on_one_device(node, whole)
