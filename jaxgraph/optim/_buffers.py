"""Telling a model's buffers, such as batch statistics, from its parameters."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax


def find_buffers(tree: Any, is_leaf: Callable[[Any], bool]) -> list[bool]:
    """For each leaf, whether Flax nnx takes it for something other than a parameter.

    No other library marks this in the tree: their own gradients cover every floating array.
    """
    nnx: Any = sys.modules.get("flax.nnx")  # A tree of its types means that it has been imported.
    if nnx is None:
        return [False] * len(jax.tree.leaves(tree, is_leaf=is_leaf))

    def parts(node: Any, kinds: Any) -> list[Any]:
        return jax.tree.leaves(node, is_leaf=lambda x: isinstance(x, kinds) or is_leaf(x))

    def holds(node: Any, kinds: Any) -> bool:
        return any(isinstance(part, kinds) for part in parts(node, kinds))

    def flags(node: Any) -> Iterator[bool]:
        # A State of bare arrays has lost its types, so it is an ordinary container.
        is_model = isinstance(node, nnx.Pytree) or holds(node, nnx.Variable)
        for part in parts(node, nnx.Variable):
            count = len(jax.tree.leaves(part, is_leaf=is_leaf))
            yield from [is_model and not isinstance(part, nnx.Param)] * count

    found = [flag for x in parts(tree, (nnx.Pytree, nnx.State, nnx.Variable)) for flag in flags(x)]
    # Variables that were split off with no parameter beside them were chosen to be trained.
    if all(found) and not holds(tree, (nnx.Pytree, nnx.Param)):
        return [False] * len(found)
    return found
