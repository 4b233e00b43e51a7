"""The bytes that each node moves, and those that it saves for the backward pass."""

from collections import Counter
from collections.abc import Iterator, Sequence

from jax.extend.core import Var

from jaxgraph._analysis import index
from jaxgraph._analysis.memory import is_stored
from jaxgraph._analysis.tree import NestedNode, NodeTree
from jaxgraph._core import Graph
from jaxgraph._jax.subjaxprs import CALL, carried_inputs, is_checkpoint
from jaxgraph._jax.types import byte_size, variables
from jaxgraph._primitives import LOOKUPS


def moved_bytes(tree: NodeTree) -> dict[NestedNode, int]:
    """What one run of each node reads from memory and writes to it. A fused value does neither."""
    moved = {}
    stored = {*tree.graph.inputs, *variables(tree.graph.outputs)}
    for graph, body, is_one_kernel in _bodies(tree.graph, tree.top):
        facts = index(graph)
        stored.update(graph._closed_over)
        for nested in body:
            node = nested.node
            if not is_one_kernel and is_stored(facts, node):
                stored.update(value for value in node.outputs if value not in facts.returned)
            # What a body takes and gives is in memory if it is so outside.
            stored.update(y for x, y in nested.flows() if isinstance(x, Var) and x in stored)
            for inner in nested.bodies:
                ends = zip(node.outputs, inner.outputs, strict=False)
                stored.update(variables(y for x, y in ends if x in stored))
                stored.update(carried_inputs(node.eqn, inner.jaxpr.jaxpr))
            moved[nested] = 0 if nested.children else _traffic(nested, stored)
    return moved


def _traffic(nested: NestedNode, stored: set[Var]) -> int:
    node = nested.node
    reads = [x for x in dict.fromkeys(variables(node.inputs)) if x in stored]
    written = sum(byte_size(x) for x in node.outputs if x in stored)
    if node.op in (*LOOKUPS, "slice"):
        return sum(min(byte_size(x), byte_size(node.outputs[0])) for x in reads) + written
    if node.op == "dynamic_update_slice" or node.op.startswith("scatter"):
        # It works in place, and touches only what it updates.
        return 2 * sum(map(byte_size, node.inputs[1:]))
    return sum(map(byte_size, reads)) + written


def saved_bytes(tree: NodeTree) -> Counter[NestedNode]:
    """The forward results that stay in memory because a backward pass reads them."""
    saved: Counter[NestedNode] = Counter()
    for graph, body, is_one_kernel in _bodies(tree.graph, tree.top):
        facts, by_node = index(graph), {nested.node: nested for nested in body}
        readers = [] if is_one_kernel else [x.node for x in body if x.phase == "backward"]
        pending = [value for node in readers for value in variables(node.inputs)]
        seen = set()
        while pending:
            value = pending.pop()
            node = facts.producer(value)
            if value in seen or node is None or by_node[node].phase != "forward":
                continue
            seen.add(value)
            if is_stored(facts, node):
                saved[by_node[node].maker_of(value, or_reader=True)] += byte_size(value)
            else:
                pending += variables(node.inputs)
    return saved


def _bodies(
    graph: Graph, body: Sequence[NestedNode], is_one_kernel: bool = False
) -> Iterator[tuple[Graph, Sequence[NestedNode], bool]]:
    """Each graph with its nodes, and whether a pass has made one kernel of it."""
    yield graph, body, is_one_kernel
    for nested in body:
        callee = nested.node.params["callee"] if nested.node.op == CALL else None
        is_kernel = callee is not None and not (callee.is_wrapper or is_checkpoint(nested.node.eqn))
        for inner, children in zip(nested.bodies, nested.children, strict=True):
            yield from _bodies(inner, children, is_one_kernel or is_kernel)
