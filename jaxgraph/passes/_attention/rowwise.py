"""Recognising the functions that work on a whole row of scores at a time."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgraph._core import Graph, Node
from jaxgraph._core.interpreter import rebind

_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_or", "reduce_and")


class RowFunction(NamedTuple):
    name: str
    # Takes the axes to work along, and then the operands. A reduction drops those axes.
    apply: Callable[..., Any]


_WITH_CUSTOM_DERIVATIVES = (
    RowFunction("softmax", lambda axes, x, where=None: jax.nn.softmax(x, axes, where)),
    RowFunction("logsumexp", lambda axes, x, where=None: jax.nn.logsumexp(x, axes, where=where)),
)


def row_function(node: Node) -> RowFunction | None:
    if node.op in _REDUCTIONS:
        return RowFunction(node.op, lambda axes, x: rebind(node, [x], axes=axes)[0])
    if node.op != "custom_jvp_call" or len(node.outputs) != 1:
        return None
    # A custom derivative is traced for one shape, so a block must call the function again. That
    # is right only if this node is JAX's own function, and no other with the same values.
    masks: list[Any] = [value.aval for value in node.inputs[1:]]
    if any(mask.dtype != bool for mask in masks):
        return None
    known = _definitions(jax.config.jax_softmax_custom_jvp)  # type: ignore[attr-defined]
    return known.get(_definition(node))


def _definition(node: Node) -> str:
    """The function's name, file and line."""
    return node.params["call_jaxpr"].jaxpr.debug_info.func_src_info


@cache
def _definitions(_setting: bool) -> dict[str, RowFunction]:
    scores = np.ones(2, np.float32)
    return {
        _definition(node): row
        for row in _WITH_CUSTOM_DERIVATIVES
        for node in Graph.from_jaxpr(jax.make_jaxpr(partial(row.apply, (0,)))(scores)).nodes
        if node.op == "custom_jvp_call"
    }
