"""Which nodes the engine can run."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgraph._core import Graph, Node, Region
from jaxgraph._jax.interpreter import evaluate
from jaxgraph._jax.subjaxprs import bodies_of, equations, is_checkpoint, primal_of

from ... import Decline
from .rules import RULES

# More would end the process.
MAX_RANK = 12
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


def computes_in_bfloat16(nodes: Iterable[Node]) -> bool:
    """Whether any of them rounds to it. Moving and widening such numbers is exact."""
    return any(
        getattr(eqn.outvars[0].aval, "dtype", None) == jnp.bfloat16
        for node in nodes
        for eqn in equations(node.eqn)
        if (rule := RULES.get(eqn.primitive.name))
        and (rule.kinds or eqn.primitive.name == "convert_element_type")
    )


def without_wrappers(graph: Graph) -> Graph:
    """The same values, with the bodies of wrappers inlined. Its derivatives may differ."""

    def unwrapped(region: Region, *inputs: Any) -> list[Any]:
        return region._run(inputs, lambda node, operands: evaluate(_wrapped(node), *operands))

    while regions := [graph.region([node]) for node in graph.nodes if node.op not in RULES]:
        graph = graph.replace({region: partial(unwrapped, region) for region in regions})
    return graph


def _wrapped(node: Node) -> Any:
    """The jaxpr in a node that only adds a derivative rule or a hint to it, or else None."""
    if is_checkpoint(node.eqn):
        return bodies_of(node.eqn)[0].jaxpr
    return node.params["call_jaxpr"] if node.op == "closed_call" else primal_of(node.eqn)


def _obstacle(node: Node) -> str | None:
    wrapped = _wrapped(node)
    if node.op not in RULES and not wrapped:
        return "the engine has no rule for it" + (" as a whole" if node.bodies else "")
    for value in (*node.inputs, *node.outputs):
        if obstacle := _type_obstacle(value.aval):
            return obstacle
    if wrapped:
        found = ((inner.op, _obstacle(inner)) for inner in Graph.from_jaxpr(wrapped).nodes)
        return next((f"it holds {op}, and {obstacle}" for op, obstacle in found if obstacle), None)
    rule = RULES[node.op]
    avals: list[Any] = [value.aval for value in node.inputs or node.outputs]
    dtype = avals[-1 if node.op == "select_n" else 0].dtype
    held = ENGINE_TYPES[dtype]
    if rule.kinds is not None and (
        dtype not in (held, jnp.bfloat16) or held.kind not in rule.kinds
    ):
        return f"the engine does not compute it exactly in {dtype}"
    return rule.obstacle(node) if rule.obstacle else None


def _type_obstacle(aval: Any) -> str | None:
    if not isinstance(aval, jax.core.ShapedArray) or aval.dtype not in ENGINE_TYPES:
        return f"the engine has no type for {aval.str_short()}"
    if not all(isinstance(size, int) and size > 0 for size in aval.shape):
        return f"the engine needs fixed sizes above zero, not {aval.str_short()}"
    if aval.ndim > MAX_RANK:
        return f"the engine takes at most {MAX_RANK} axes, not {aval.ndim}"
    if any(axis is not None for axis in aval.sharding.spec):
        return "its array is sharded (use jax.shard_map to run an engine on each shard)"
    return None
