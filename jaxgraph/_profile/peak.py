"""What is in memory when the most is, and what `jg.optimize` would make of that."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxgraph._analysis import index
from jaxgraph._analysis.memory import DeviceModel, peak, temporary_bytes
from jaxgraph._analysis.module_paths import ModulePath
from jaxgraph._analysis.tree import NestedNode, NodeTree
from jaxgraph._core import Graph
from jaxgraph._core.listing import title_of, type_of
from jaxgraph._display import in_bytes
from jaxgraph._jax.subjaxprs import CALL
from jaxgraph._jax.types import byte_size, variables
from jaxgraph._optimize import _optimized


class HeldAtPeak(NamedTuple):
    """Values of one type that one operation has made, such as in each layer."""

    name: str
    op: str
    type: str
    arrays: int
    bytes: int
    source: str


class Alive(NamedTuple):
    maker: NestedNode
    type: str
    bytes: int


def alive_at_peak(tree: NodeTree, platform: str) -> list[Alive]:
    """Also within loops and checkpoints. They add up to the estimate."""
    return [x for x in _alive(tree.graph, tree.top, DeviceModel(platform)) if x.bytes]


def _alive(graph: Graph, body: Sequence[NestedNode], device: DeviceModel) -> Iterator[Alive]:
    found, nested_of = peak(graph, device), {nested.node: nested for nested in body}
    if found.node is None:
        return
    # A result that takes an operand's place adds nothing.
    reused = sum(size for _, size in found.values) - found.bytes
    for value, size in found.arrays:
        node = index(graph).producers[value]
        saved = min(size, reused) if node is found.node else 0
        reused -= saved
        yield Alive(nested_of[node].maker_of(value), type_of(value), size - saved)
    running = nested_of[found.node]
    scratch = sum(size for _, size in found.values) - sum(size for _, size in found.arrays)
    if running.bodies:
        bodies = zip(running.bodies, running.children, strict=True)
        inner, children = max(bodies, key=lambda pair: device.estimate(pair[0]))
        # A call that runs a kernel of its own does not hold the values of its reference.
        if (size := device.estimate(inner)) == scratch or (
            size < scratch and running.node.op != CALL
        ):
            yield from _alive(inner, children, device)
            scratch -= size
    yield Alive(running, "its temporaries", scratch)


def held_at_peak(
    alive: Iterable[Alive], paths: Mapping[NestedNode, ModulePath]
) -> list[HeldAtPeak]:
    """The largest first."""
    groups: dict[tuple[str, str, str, str], list[int]] = defaultdict(list)
    for maker, kind, size in alive:
        groups[str(paths[maker]), title_of(maker.node), kind, maker.node.source].append(size)
    held = [HeldAtPeak(*key[:3], len(x), sum(x), key[3]) for key, x in groups.items()]
    return sorted(held, key=lambda x: -x.bytes)


def describe_memory(
    graph: Graph, donated: Sequence[bool], platform: str, compiled: int | None, is_sharded: bool
) -> str:
    """`compiled` is XLA's own figure."""
    estimate, arguments = temporary_bytes(graph, platform), sum(map(byte_size, graph.inputs))
    results = sum(map(byte_size, variables(graph.outputs)))
    results -= sum(byte_size(x) for x, gives in zip(graph.inputs, donated, strict=False) if gives)
    text = f"Beside {in_bytes(arguments)} of arguments and {in_bytes(max(results, 0))} "
    text += f"{'more for' if any(donated) else 'of'} results, "
    text += f"temporary memory peaks at an estimated {in_bytes(estimate)}"
    text += "." if compiled is None else f"; XLA reserves {in_bytes(compiled)}."
    if is_sharded:
        text += " The estimates are for all devices together, and XLA's figure is for each."
    optimized = _optimized(graph, platform, memory=None, precision=None)
    left = estimate if optimized.nodes == graph.nodes else temporary_bytes(optimized, platform)
    if left >= estimate:
        return f"{text}\njg.optimize would save none of it."
    saving = f"an estimated {in_bytes(estimate - left)}, and leave {in_bytes(left)}"
    return f"{text}\njg.optimize would save {saving}."
