"""Which nodes the engine can run."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxgraph._core import Graph, Node, Region

from ... import Decline
from .rules import RULES

# Primitives that only add a derivative rule or a hint to a body, and the parameter that holds it.
_WRAPPERS = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "remat2": "jaxpr",
}

# The engine computes in three types. It holds the narrower ones in a type that loses nothing.
ENGINE_TYPES: dict[Any, Any] = {
    np.dtype(narrow): np.dtype(wide)
    for wide, held in {
        np.float32: (np.float32, np.float16, jnp.bfloat16),
        np.int32: (np.int32, np.int16, np.uint16, np.int8, np.uint8),
        np.bool_: (np.bool_,),
    }.items()
    for narrow in held
}


def select(node: Node) -> bool | Decline:
    obstacle = _obstacle(node)
    return Decline(obstacle) if obstacle else True


def without_wrappers(graph: Graph) -> Graph:
    """The same values, with the bodies of wrappers inlined. Its derivatives may differ."""
    while wrappers := [node for node in graph.nodes if node.op in _WRAPPERS]:
        regions = [graph.region([node]) for node in wrappers]
        graph = graph.replace({region: partial(_run_body, region) for region in regions})
    return graph


def _run_body(region: Region, *inputs: Any) -> list[Any]:
    (node,) = region.nodes
    given = dict(zip(region.inputs, inputs, strict=True))
    results = _body(node)(*(v.val if isinstance(v, Literal) else given[v] for v in node.inputs))
    return [results[node.outputs.index(value)] for value in region.outputs]


def _body(node: Node) -> Graph:
    return Graph.from_jaxpr(node.params[_WRAPPERS[node.op]])


def _obstacle(node: Node) -> str | None:
    if node.op not in RULES and node.op not in _WRAPPERS:
        return "the engine has no rule for it" + (" as a whole" if node.bodies else "")
    for value in (*node.inputs, *node.outputs):
        if obstacle := _type_obstacle(value.aval):
            return obstacle
    if node.op in _WRAPPERS:
        inner = next((n for n in _body(node).nodes if _obstacle(n)), None)
        return inner and f"it holds {inner.op}, and {_obstacle(inner)}"
    rule = RULES[node.op]
    avals: list[Any] = [value.aval for value in node.inputs or node.outputs]
    dtype = avals[-1 if node.op == "select_n" else 0].dtype
    if rule.kinds is not None and (ENGINE_TYPES[dtype] != dtype or dtype.kind not in rule.kinds):
        return f"the engine does not compute it exactly in {dtype}"
    return rule.obstacle(node) if rule.obstacle else None


def _type_obstacle(aval: Any) -> str | None:
    if not isinstance(aval, jax.core.ShapedArray) or aval.dtype not in ENGINE_TYPES:
        return f"the engine has no type for {aval.str_short()}"
    if not all(isinstance(size, int) and size > 0 for size in aval.shape):
        return f"the engine needs fixed sizes above zero, not {aval.str_short()}"
    if any(axis is not None for axis in aval.sharding.spec):
        return "its array is sharded (use jax.shard_map to run an engine on each shard)"
    return None
