"""The place in a pytree that each input, result and weight has."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import Var

from jaxgraph._core.signature import Template
from jaxgraph._jax.types import variables
from jaxgraph._primitives import MOVES

from .tree import NodeTree

KeyPath: TypeAlias = tuple[Any, ...]
Steps: TypeAlias = tuple[str, ...]
"""A path in which each step is a name and the indices after it, as `("blocks[0]", "up")`."""


def array_paths(template: Template, arrays: int) -> list[KeyPath]:
    mark = object()
    found, _ = jax.tree.flatten_with_path(template.fill([mark] * arrays))
    return [path for path, leaf in found if leaf is mark]


def steps_of(root: str, keys: Sequence[Any]) -> Steps:
    steps = [root]
    for key in keys:
        name = jax.tree_util.keystr((key,), simple=True)
        if name.isdecimal():
            steps[-1] += f"[{name}]"
        else:
            steps.append(name)
    # Flax nnx keeps each array in a box.
    is_boxed = len(steps) > 2 and str(keys[-1]) in (".value", ".raw_value")
    return tuple(steps[:-1] if is_boxed else steps)


def weight_paths(
    tree: NodeTree, closed_over: Mapping[Var, tuple[str, KeyPath]]
) -> dict[Var, Steps]:
    """The path of each input, and of each value at any depth that is a view or a slice of one.

    `closed_over` has a Python variable and a path in it for arrays that the function closes over.
    """
    graph = tree.graph
    paths = {value: steps_of(*place) for value, place in closed_over.items()}
    if graph._templates:
        found = array_paths(graph._templates[0], len(graph.inputs))
        for value, (kind, *keys) in zip(graph.inputs, found, strict=True):
            paths[value] = steps_of(("args", "kwargs")[kind.idx], keys)
    for nested in tree.nodes:
        node = nested.node
        for operand, inner in nested.flows():
            if isinstance(operand, Var) and operand in paths:
                paths[inner] = paths[operand]
        if node.op in MOVES and len(reads := variables(node.inputs)) == 1 and reads[0] in paths:
            paths |= dict.fromkeys(node.outputs, paths[reads[0]])
    return paths
