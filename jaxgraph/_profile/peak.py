"""What is in memory when the most is, and what `jg.optimize` would make of that."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from jaxgraph._analysis.memory import peak, temporary_bytes
from jaxgraph._analysis.module_paths import ModulePath
from jaxgraph._analysis.tree import NestedNode, NodeTree
from jaxgraph._core import Graph
from jaxgraph._core.listing import title_of, type_of
from jaxgraph._display import in_bytes
from jaxgraph._jax.types import byte_size
from jaxgraph._optimize import _optimized


class HeldAtPeak(NamedTuple):
    """Values of one type that one operation has made, such as in each layer."""

    name: str
    op: str
    type: str
    arrays: int
    bytes: int
    source: str


def bytes_at_peak(tree: NodeTree, platform: str) -> tuple[int, dict[NestedNode, int]]:
    """In all, and by node."""
    nested_of, found = {nested.node: nested for nested in tree.top}, peak(tree.graph, platform)
    return found.bytes, {nested_of[node]: size for node, size in found.values}


def held_at_peak(
    sizes: Mapping[NestedNode, int], paths: Mapping[NestedNode, ModulePath]
) -> list[HeldAtPeak]:
    """The largest first."""
    groups: dict[tuple[str, str, str, str], list[int]] = defaultdict(list)
    for nested, size in sizes.items():
        node = nested.node
        fitting = [value for value in node.outputs if byte_size(value) <= size]
        kind = "its temporaries"
        if largest := max(fitting, key=byte_size, default=None):
            kind = type_of(largest) + " and more" * (byte_size(largest) < size)
        groups[str(paths[nested]), title_of(node), kind, node.source].append(size)
    held = [HeldAtPeak(*key[:3], len(x), sum(x), key[3]) for key, x in groups.items()]
    return sorted(held, key=lambda x: -x.bytes)


def describe_memory(
    graph: Graph, estimate: int, platform: str, compiled: int | None, is_sharded: bool
) -> str:
    """`compiled` is XLA's own figure."""
    arguments = in_bytes(sum(map(byte_size, graph.inputs)))
    text = f"Beside {arguments} of arguments, temporary memory peaks at an estimated "
    text += in_bytes(estimate)
    text += "." if compiled is None else f"; XLA reserves {in_bytes(compiled)}."
    if is_sharded:
        text += " The estimates are for all devices together, and XLA's figure is for each."
    optimized = _optimized(graph, platform, memory=None, precision=None)
    left = estimate if optimized.nodes == graph.nodes else temporary_bytes(optimized, platform)
    if left >= estimate:
        return f"{text}\njg.optimize would save none of it."
    saving = f"an estimated {in_bytes(estimate - left)}, and leave {in_bytes(left)}"
    return f"{text}\njg.optimize would save {saving}."
