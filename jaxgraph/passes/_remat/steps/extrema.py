"""Keeping a maximum together with the values that its gradient compares it with.

The gradient of `max(x)` goes to where `x == max(x)`. If the maximum is kept and `x` runs again, one
bit of difference loses the gradient, or divides by a count of zero. So `x == max(x, y)` becomes
`x >= y`, and any other such comparison gets a maximum of its own, which is never kept.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jax import lax
from jax.extend.core import Var

from jaxgraph._analysis import Index, index
from jaxgraph._analysis.sameness import SameValues
from jaxgraph._core import Graph, Node
from jaxgraph._jax.equations import rewire
from jaxgraph._jax.types import Value, is_float, variables
from jaxgraph._primitives import EXTREMA, LOOKUPS, MOVES

_ORDERS = {"max": lax.ge_p, "min": lax.le_p}


class OwnExtrema(NamedTuple):
    graph: Graph
    comparisons: dict[Node, Node]
    """For each new node, the comparison that it stands for or serves."""
    unkept: set[Var]
    compared: set[Var]
    """The operands of those extrema. Fused into two kernels, one might be rounded in two ways."""


def with_own_extrema(graph: Graph) -> OwnExtrema:
    facts, nodes, origins = index(graph), [], {}
    unkept, compared = set[Var](), set[Var]()
    for node in graph.nodes:
        is_candidate = node.op == "eq" and is_float(node.inputs[0])
        if not (copied := _between(facts, node) if is_candidate else []):
            nodes.append(node)
            continue
        if len(copied) == 1 and copied[0].op in _ORDERS:
            nodes.append(new := _as_order(facts, node, copied[0]))
            origins[new] = node
            continue
        compared.update(filter(is_float, variables(copied[0].inputs)))
        renamed: dict[Var, Var] = {}
        for old in (*copied, node):
            inputs = [renamed.get(x, x) if isinstance(x, Var) else x for x in old.inputs]
            outputs = list(node.outputs) if old is node else [Var(x.aval) for x in old.outputs]
            eqn = rewire(old.eqn, inputs, outputs, node.eqn.source_info)
            nodes.append(new := dataclasses.replace(old, eqn=eqn))
            origins[new] = node
            renamed.update(zip(old.outputs, outputs, strict=True) if old is not node else ())
        unkept.update(renamed.values(), _counts(facts, node))
    edited = dataclasses.replace(graph, nodes=tuple(nodes)) if origins else graph
    return OwnExtrema(edited, origins, unkept, compared)


def _as_order(facts: Index, comparison: Node, extremum: Node) -> Node:
    (operand,) = (x for x in comparison.inputs if x is not extremum.outputs[0])
    first, second = extremum.inputs
    pair = [first, second] if SameValues(facts)(operand, first) else [second, first]
    eqn = rewire(comparison.eqn, pair).replace(primitive=_ORDERS[extremum.op])
    return dataclasses.replace(comparison, eqn=eqn)


def _between(facts: Index, comparison: Node) -> list[Node]:
    """The extremum on one side, and the nodes that bring it and its operand to the comparison."""
    is_same = SameValues(facts)
    for one, other in (comparison.inputs, comparison.inputs[::-1]):
        *to_result, (_, extremum) = _back_from(facts, one)
        if extremum and extremum.op in EXTREMA:
            way = [extremum, *(node for _, node in reversed(to_result) if node)]
            to_operand: list[Node] = []
            for value, node in _back_from(facts, other):
                if any(is_same(value, operand) for operand in extremum.inputs):
                    return [*way, *reversed(to_operand)]
                to_operand += [node] if node else []
    return []


def _back_from(facts: Index, value: Value) -> Iterator[tuple[Value, Node | None]]:
    """The value and those that its numbers were copied from, each with its producer."""
    while (node := facts.producer(value)) and node.op in MOVES | LOOKUPS and len(node.outputs) == 1:
        yield value, node
        value = node.inputs[0]
    yield value, node


def _counts(facts: Index, comparison: Node) -> list[Var]:
    """How many tie for the extremum, by which the gradient is divided."""
    casts = [x for x in facts.users(comparison.outputs[0]) if x.op == "convert_element_type"]
    sums = [x for cast in casts for x in facts.users(cast.outputs[0]) if x.op == "reduce_sum"]
    return [node.outputs[0] for node in sums]
