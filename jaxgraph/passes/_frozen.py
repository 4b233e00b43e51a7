"""Closed-over arrays, which a pass may rearrange or round once, while planning."""

from collections.abc import Iterable
from typing import Any

import jax
from jax.extend.core import Literal, Var

from jaxgraph._core import Graph, Node, Region
from jaxgraph._jax.interpreter import rebind
from jaxgraph._primitives import VIEWS


def frozen_views(graph: Graph, users: Iterable[Node]) -> set[Node]:
    """The nodes that only rearrange a closed-over array on its way to one of `users`."""
    views = {n.outputs[0]: n for n in graph.walk() if n.op in VIEWS and len(n.inputs) == 1}
    found: set[Node] = set()
    for value in (value for user in users for value in user.inputs):
        chain = []
        while not isinstance(value, Literal) and value in views:
            chain.append(views[value])
            value = chain[-1].inputs[0]
        if chain and graph.region(chain[-1:]).constants:
            found.update(chain)
    return found


def frozen_values(region: Region) -> dict[Var, Any]:
    """The region's closed-over arrays, and its views of them, computed now."""
    values = dict(region.constants)
    for node in region.nodes:
        source = node.inputs[0] if node.op in VIEWS and len(node.inputs) == 1 else None
        if isinstance(source, Var) and source in values:
            with jax.ensure_compile_time_eval():
                (values[node.outputs[0]],) = rebind(node, [values[source]])
    return values
