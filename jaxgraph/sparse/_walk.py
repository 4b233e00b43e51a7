"""Helpers for reading and re-running graphs."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal, Var

from jaxgraph._core import Graph, Node
from jaxgraph._jax.equations import is_ordered
from jaxgraph._jax.meshes import as_automatic, replay_as_typed
from jaxgraph._jax.types import Value, as_array, aval_of


class Unproved(Exception):
    """A table must be dense. Carries the reason and the cure, and the node that is the cause."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.reason, self.node = reason, node


class Values:
    """The values of one run of a graph. One that was not computed reads as None."""

    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        given = constants_of(graph) | dict(zip(graph.inputs, inputs, strict=True))
        self._known = {var: as_automatic(x) for var, x in given.items()}

    def __getitem__(self, value: Value) -> Any:
        return value.val if isinstance(value, Literal) else self._known.get(value)

    def read(self, values: Iterable[Value]) -> list[Any]:
        return [self[value] for value in values]

    def arrays(self, values: Iterable[Value]) -> list[Any]:
        """Like `read`, with literals and constants as arrays of their exact type."""
        return [None if (x := self[v]) is None else as_array(x, v.aval) for v in values]

    def write(self, node: Node, results: Sequence[Any]) -> None:
        self._known.update(zip(node.outputs, results, strict=True))

    def run(self, node: Node) -> None:
        self.write(node, replay_as_typed(node.eqn, self.read(node.inputs)))


def constants_of(graph: Graph) -> dict[Var, Any]:
    return dict(zip(graph.jaxpr.jaxpr.constvars, graph.jaxpr.consts, strict=True))


def variables(values: Iterable[Value]) -> list[Var]:
    return [value for value in values if not isinstance(value, Literal)]


def shape_of(value: Value) -> tuple[int, ...]:
    return tuple(getattr(value.aval, "shape", ()))


def dtype_of(value: Value) -> Any:
    return aval_of(value).dtype


def live_nodes(graph: Graph) -> list[Node]:
    """The nodes that have an effect or feed a result, in order."""
    needed = set(variables(graph.outputs))
    live = []
    for node in reversed(graph.nodes):
        if is_ordered(node.eqn) or not needed.isdisjoint(node.outputs):
            needed.update(variables(node.inputs))
            live.append(node)
    return live[::-1]


def split_like(array: Array, parts: Sequence[Array]) -> list[Array]:
    """Cut `array` into runs as long as the `parts`."""
    return list(jnp.split(array, list(itertools.accumulate(map(len, parts[:-1])))))
