"""The names of a graph's inputs and outputs, and which of them get a box."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxgraph._analysis.weights import array_paths
from jaxgraph._core import Graph
from jaxgraph._core.signature import argument_name

# A pytree with more arrays than this is taken for weights, whose edges would bury the picture.
_MOST_IN_ARGUMENT = 3
_MOST_BOXES = 12


class Terminal(NamedTuple):
    name: str
    has_box: bool


def inputs_of(graph: Graph) -> list[Terminal]:
    if graph._templates is None:
        return _numbered("input", len(graph.inputs))
    paths = array_paths(graph._templates[0], len(graph.inputs))
    return _choose([argument_name(path) for path in paths], [path[:2] for path in paths])


def outputs_of(graph: Graph) -> list[Terminal]:
    if graph._templates is None:
        return _numbered("output", len(graph.outputs))
    paths = array_paths(graph._templates[1], len(graph.outputs))
    names = ["output" + jax.tree_util.keystr(path) for path in paths]
    return _choose(names, [path[:1] for path in paths])


def _numbered(noun: str, number: int) -> list[Terminal]:
    return _choose([f"{noun} {index}" for index in range(number)], range(number))


def _choose(names: list[str], arguments: Sequence[object]) -> list[Terminal]:
    sizes = Counter(arguments)
    for most in (_MOST_IN_ARGUMENT, 1):
        if sum(size for size in sizes.values() if size <= most) <= _MOST_BOXES:
            break
    else:
        most = 0
    return [
        Terminal(name, sizes[part] <= most) for name, part in zip(names, arguments, strict=True)
    ]
