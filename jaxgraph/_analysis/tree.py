"""Every node that a graph runs, at any depth, with the phase of a train step that it is in."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, cast

from jax.extend.core import Var

from jaxgraph._core import Graph, Node
from jaxgraph._core.inline import Inliner
from jaxgraph._jax.names import is_backward, is_differentiated
from jaxgraph._jax.subjaxprs import CALL, Body, close, is_call, operand_flows
from jaxgraph._jax.types import Value

from .index import index

Phase: TypeAlias = Literal["forward", "backward", "update"]
PHASES: tuple[Phase, ...] = ("forward", "backward", "update")


@dataclass(eq=False, repr=False)
class NestedNode:
    node: Node
    number: int
    """Its place in the program. The nodes inside it have the next numbers."""
    parent: NestedNode | None
    phase: Phase
    """What is not differentiated is "forward" until a backward pass has run, and then "update"."""
    is_differentiated: bool
    bodies: Sequence[Graph] = ()
    """Also those that a pass may not edit: of a custom derivative, a call or a `shard_map`."""
    children: list[list[NestedNode]] = field(default_factory=list)
    """The nodes of each body. A region has no body, and its original nodes here."""

    def walk(self) -> Iterator[NestedNode]:
        yield self
        for body in self.children:
            for child in body:
                yield from child.walk()

    def enclosing(self) -> list[NestedNode]:
        """The loops, branches and calls around it, outermost first."""
        return [*self.parent.enclosing(), self.parent] if self.parent else []

    def maker_of(self, result: Value, *, or_reader: bool = False) -> NestedNode:
        """The innermost node behind one of its results. A loop stacks its own state itself, and
        `or_reader` then gives the first node that reads it."""
        if not self.bodies:
            return self
        graph, body = self.bodies[-1], self.children[-1]
        inner = graph.outputs[self.node.outputs.index(result)]
        if producer := index(graph).producer(inner):
            return next(x for x in body if x.node is producer).maker_of(inner, or_reader=or_reader)
        readers = (x for x in body if any(v is inner for v in x.node.inputs))
        return next(readers, self) if or_reader else self

    def flows(self) -> Iterator[tuple[Value, Var]]:
        """Each operand, with an input of a body that it feeds."""
        if region := self.node.region:
            yield from zip(self.node.inputs, region.inputs, strict=False)
        for body, (_, operands) in zip(self.bodies, operand_flows(self.node.eqn), strict=False):
            yield from zip(operands, body.inputs, strict=True)


class NodeTree:
    def __init__(self, graph: Graph, *, with_dead_nodes: bool = False) -> None:
        self.graph = graph
        self.nodes: list[NestedNode] = []
        """All of them, by number."""
        self.has_backward = False
        self._with_dead_nodes = with_dead_nodes
        self.top = self._add_body(graph, None)

    def _add_body(self, body: Graph, parent: NestedNode | None) -> list[NestedNode]:
        nodes = body.nodes if self._with_dead_nodes else index(body).live
        return [self._add(node, parent) for node in nodes]

    def _add(self, node: Node, parent: NestedNode | None) -> NestedNode:
        under_grad = is_differentiated(node.eqn) or bool(parent and parent.is_differentiated)
        phase: Phase = "forward" if under_grad or not self.has_backward else "update"
        if is_backward(node.eqn) or (parent and parent.phase == "backward"):
            phase, under_grad, self.has_backward = "backward", True, True
        nested = NestedNode(node, len(self.nodes), parent, phase, under_grad)
        self.nodes.append(nested)
        if node.region:
            nested.children = [[self._add(inner, nested) for inner in node.region.nodes]]
        else:
            nested.bodies = node.bodies or _sealed_body(node)
            nested.children = [self._add_body(body, nested) for body in nested.bodies]
        # A pass made this call, so only the nodes inside say what it is.
        if (node.region or node.op == CALL) and (inside := self.nodes[nested.number + 1 :]):
            nested.phase = max((x.phase for x in inside), key=PHASES.index)
            nested.is_differentiated = any(x.is_differentiated for x in inside)
        return nested


def _sealed_body(node: Node) -> list[Graph]:
    if not (is_call(node.eqn) or node.op in (CALL, "shard_map")):
        return []
    held = next(node.params[k] for k in ("reference", "call_jaxpr", "jaxpr") if k in node.params)
    inliner = Inliner(Graph, {}, node._enclosing)
    return [cast(Graph, inliner.body(Body(close(held), ()), node.eqn.source_info))]
