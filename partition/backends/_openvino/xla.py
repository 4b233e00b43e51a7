"""Running nodes on XLA from anywhere: while JAX is tracing, or inside one of its callbacks."""

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import Literal, Var
from jaxlib import xla_client

from jaxgraph._core import Graph, Node

from .rules import IDENTITIES

T = TypeVar("T")


def apart(work: Callable[[], T]) -> T:
    """Call `work` in a new thread, which is outside every trace and mesh, on a device of its own.

    The caller's device is busy during a callback, so work queued on it would never start.
    """
    return start(work).result()


def start(work: Callable[[], T]) -> Future[T]:
    """Like `apart`, without waiting."""
    device = _own_device()

    def on_own_device() -> T:
        with (
            jax.default_device(device),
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


def apply(node: Node, operands: Sequence[Any]) -> Sequence[Any]:
    """The node's results for one device's arrays."""
    if node.op in IDENTITIES:
        return operands
    params = {key: None if key.endswith("sharding") else v for key, v in node.params.items()}
    result = node.eqn.primitive.bind(*operands, **params)
    return result if node.eqn.primitive.multiple_results else [result]


def evaluate(graph: Graph, inputs: Mapping[Var, Any]) -> list[Any]:
    """The graph's outputs, skipping the nodes that would need an input that is not given."""
    values = dict(inputs)

    def read(value: Var | Literal) -> Any:
        if isinstance(value, Literal):
            return np.asarray(value.val).astype(value.aval.dtype)  # type: ignore[attr-defined]
        return values.get(value)

    for node in graph.nodes:
        operands = [read(value) for value in node.inputs]
        if all(operand is not None for operand in operands):
            values.update(zip(node.outputs, apply(node, operands), strict=True))
    return [read(value) for value in graph.outputs]
