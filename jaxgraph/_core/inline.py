"""Turning a jaxpr into nodes, with every plain `jit` inlined."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.core import Tracer
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.extend.source_info_util import SourceInfo

from jaxgraph._jax.calls import donated_inputs, is_plain_jit, without_donation
from jaxgraph._jax.equations import rewire
from jaxgraph._jax.source import is_from_jax, nested, without_first_caller
from jaxgraph._jax.subjaxprs import Body, bodies_of, with_bodies
from jaxgraph._jax.types import Value, is_ref

from .node import Node, Region
from .view import GraphView


def fixed_values(constants: Mapping[Var, Any]) -> dict[Var, Any]:
    """The constants that are plain arrays. A closed-over tracer or Ref has no fixed value."""
    return {v: x for v, x in constants.items() if not (isinstance(x, Tracer) or is_ref(v))}


def calls_within(region: Region | None) -> dict[str | None, Node]:
    """The regions that are among the nodes of this one, by name."""
    nodes = list(region.nodes) if region else []
    for node in nodes:
        nodes += () if node.region else [inner for body in node.bodies for inner in body.nodes]
    return {node.region.name: node for node in nodes if node.region}


class Inliner:
    """Collects the nodes and constants of one graph or body."""

    def __init__(
        self,
        graph_type: type[GraphView],
        fixed: Mapping[Var, Any],
        enclosing: tuple[SourceInfo, ...] = (),
        calls: Mapping[str | None, Node] | None = None,
    ) -> None:
        """`calls` has, by name, regions that were traced again and are to stay regions."""
        self.calls = calls or {}
        self.nodes: list[Node] = []
        self.constants: dict[Var, Any] = {}
        self._graph_type = graph_type
        self._fixed = dict(fixed)
        self.enclosing = enclosing
        self._constant_vars: dict[tuple[int, object], Var] = {}

    def graph(self, closed: ClosedJaxpr, inputs: Sequence[Var]) -> Any:
        outputs = self.inline(closed, inputs)
        return self._graph_type(
            nodes=tuple(self.nodes),
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            _closed_over=self.constants,
            _fixed=self._fixed,
            _is_high=closed.jaxpr.is_high,
        )

    def inline(
        self,
        closed: ClosedJaxpr,
        operands: Sequence[Value],
        call: SourceInfo | None = None,
        is_placed: Callable[[SourceInfo], bool] = lambda _: False,
    ) -> list[Value]:
        """Append a copy of `closed` applied to `operands`, and return its results.

        The copy has fresh variables, because JAX shares one body between many calls. Its
        equations come under the line and the scopes of `call`, unless one `is_placed` already.
        """
        jaxpr = closed.jaxpr
        renamed: dict[Var, Value] = dict(zip(jaxpr.invars, operands, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            renamed[var] = self._constant(var, value)
        is_shared = call is not None and is_from_jax(jaxpr)
        for eqn in jaxpr.eqns:
            inputs = [v if isinstance(v, Literal) else renamed[v] for v in eqn.invars]
            source = without_first_caller(eqn.source_info) if is_shared else eqn.source_info
            source = nested(call, source) if call and not is_placed(source) else source
            results: Sequence[Value]
            region_call = self._region_call(eqn)
            if is_plain_jit(eqn) and not region_call:
                results = self.inline(eqn.params["jaxpr"], inputs, source, is_placed)
            else:
                results = outputs = [Var(var.aval) for var in eqn.outvars]
                copy = rewire(eqn, inputs, outputs, source)
                if call and donated_inputs(eqn):
                    copy = without_donation(copy)  # JAX ignored it inside the outer jit
                self.nodes.append(
                    self._again(region_call, copy) if region_call else self._node(copy)
                )
            renamed.update(zip(eqn.outvars, results, strict=True))
        return [v if isinstance(v, Literal) else renamed[v] for v in jaxpr.outvars]

    def repeat(self, node: Node, operands: list[Value], source: SourceInfo) -> list[Var]:
        """Append a node that does the same as this one on other operands. Returns its results."""
        eqn = rewire(node.eqn, operands, [Var(value.aval) for value in node.outputs], source)
        if node.region:
            self.nodes.append(
                Node(eqn, (), dataclasses.replace(node.region), self.enclosing, _maker=node._maker)
            )
        elif node.bodies:
            regions = {x.region.name: x for body in node.bodies for x in body.walk() if x.region}
            self.nodes.append(
                Inliner(self._graph_type, self._fixed, self.enclosing, regions)._node(eqn)
            )
        else:
            self.nodes.append(Node(eqn, (), None, self.enclosing))
        return list(eqn.outvars)

    def _region_call(self, eqn: JaxprEqn) -> Node | None:
        call = self.calls.get(eqn.params["name"]) if eqn.primitive.name == "jit" else None
        sizes = len(eqn.invars), len(eqn.outvars)
        return call if call and sizes == (len(call.inputs), len(call.outputs)) else None

    def _again(self, call: Node, eqn: JaxprEqn) -> Node:
        inside = call.bodies[0] if call.bodies else call._inside
        return dataclasses.replace(
            call, eqn=eqn, bodies=(), _enclosing=self.enclosing, _inside=inside
        )

    def _constant(self, var: Var, value: Any) -> Var:
        key = (id(value), var.aval)
        if key not in self._constant_vars:
            fresh = self._constant_vars[key] = Var(var.aval)
            self.constants[fresh] = value
            self._fixed |= fixed_values({fresh: value})
        return self._constant_vars[key]

    def _node(self, eqn: JaxprEqn) -> Node:
        bodies = tuple(self.body(body, eqn.source_info) for body in bodies_of(eqn))
        if bodies:
            eqn = with_bodies(eqn, [body.jaxpr for body in bodies])
        return Node(eqn, bodies, None, self.enclosing)

    def body(self, body: Body, source: SourceInfo) -> GraphView:
        inputs = [Var(var.aval) for var in body.jaxpr.jaxpr.invars]
        fixed = {
            inner: self._fixed[outer]
            for inner, outer in zip(inputs, body.invariants, strict=False)
            if not isinstance(outer, Literal) and outer in self._fixed
        }
        inliner = Inliner(self._graph_type, fixed, (source, *self.enclosing), self.calls)
        return inliner.graph(body.jaxpr, inputs)
