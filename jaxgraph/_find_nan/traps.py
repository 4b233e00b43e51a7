"""Where a backward pass may multiply the zero that a `where` gave it by a NaN or an infinity."""

from typing import NamedTuple

from jax.extend.core import Var

from jaxgraph._analysis.tree import NestedNode, NodeTree
from jaxgraph._jax.types import is_inexact, variables
from jaxgraph._primitives import ELEMENTWISE, MOVES


class Trap(NamedTuple):
    number: int
    """From one."""
    product: NestedNode
    cotangent: int
    """The position of that operand."""
    where: NestedNode


def find_traps(tree: NodeTree, most: int) -> list[Trap]:
    traps: list[Trap] = []
    masked: dict[Var, NestedNode] = {}
    for nested in tree.nodes:
        node = nested.node
        if nested.phase != "backward":
            continue
        masked |= {
            inner: masked[x] for x, inner in nested.flows() if isinstance(x, Var) and x in masked
        }
        reads = [x for x in variables(node.inputs) if x in masked]
        if node.op == "select_n" and is_inexact(node.outputs[0]):
            masked[node.outputs[0]] = nested
        elif reads and node.op in (*ELEMENTWISE, *MOVES):
            masked |= dict.fromkeys(node.outputs, masked[reads[0]])
            position = next(i for i, x in enumerate(node.inputs) if x is reads[0])
            if node.op == "mul" or (node.op, position) == ("div", 0):
                traps.append(Trap(len(traps) + 1, nested, position, masked[reads[0]]))
    return traps[:most]
