"""Where the runs of one search begin."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Var

from jaxgraph._analysis.tree import NestedNode, NodeTree
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.types import byte_size, is_ref


class SearchStart:
    """At first at the arguments. The first run moves it up to the fault, to spare the others."""

    def __init__(self, tree: NodeTree, arrays: Sequence[Any]) -> None:
        self.tree = tree
        given = dict(zip(tree.graph.inputs, arrays, strict=True))
        self.sources = {**given, **tree.graph._closed_over}
        self.number = 0
        """That of the first node to run."""
        self.values: dict[Var, Any] = {}
        """What the earlier nodes have made for the later ones."""

    def move_to(self, nested: NestedNode, values: Values) -> None:
        """All that is alive before this node must be finite. It then stays in memory for the rest
        of the search, so it may be at most half the size of the arguments."""
        earlier = (v for x in self.tree.top if x.number < nested.number for v in x.node.outputs)
        alive = {v: values[v] for v in earlier if values[v] is not None}
        is_small = 2 * sum(map(byte_size, alive)) <= sum(map(byte_size, self.sources))
        if is_small and not any(map(is_ref, (*alive, *self.sources))):
            self.number, self.values = nested.number, alive
