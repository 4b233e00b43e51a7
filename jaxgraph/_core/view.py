"""What can be read from a graph. `Graph` adds the edits and the reports, which build on this."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self

from jax.extend.core import ClosedJaxpr, Var

from jaxgraph._errors import GraphError
from jaxgraph._jax.equations import assemble, ends_or_starts_ref
from jaxgraph._jax.jitted import CallSite
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.types import Value, is_ref, variables

from . import order
from .node import Node, Note, Region
from .signature import Template


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GraphView:
    nodes: tuple[Node, ...]
    """The top-level nodes in the order that they run. `walk` also visits those in bodies."""
    inputs: tuple[Var, ...]
    outputs: tuple[Value, ...]
    notes: tuple[Note, ...] = ()
    _closed_over: Mapping[Var, Any]
    # Values that are known while planning: closed-over arrays, here or outside this body.
    _fixed: Mapping[Var, Any]
    _is_high: bool
    # The pytrees of (args, kwargs) and of the result; None for flat lists.
    _templates: tuple[Template, Template] | None = None
    # Why it cannot run under jit, if it cannot.
    _not_traceable: str = ""
    # The bundled passes that led to it, so that a later one can run ahead of them.
    _history: tuple[Any, ...] = ()
    # Where its arguments are and how it is jitted, if a pass has asked for that.
    _site: CallSite | None = None

    @cached_property
    def jaxpr(self) -> ClosedJaxpr:
        """The closed jaxpr that this graph runs, with one equation for each of `nodes`."""
        eqns = (node.eqn for node in self.nodes)
        return assemble(self._closed_over, self.inputs, eqns, self.outputs, is_high=self._is_high)

    @cached_property
    def regions(self) -> tuple[Region, ...]:
        """The regions that run as calls, those in bodies included, in order."""
        return tuple(node.region for node in self.walk() if node.region)

    def walk(self) -> Iterator[Node]:
        """Every node, each followed by the nodes in its bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def region(
        self,
        nodes: Iterable[Node],
        *,
        name: str | None = None,
        backend: str | None = None,
        dedup_subgraph: bool = True,
    ) -> Region:
        """These nodes as a region, to hand to `replace`. They may all lie in one body.

        With `dedup_subgraph`, each distinct value on the boundary has one slot. Without it,
        each edge has one. `backend` is a label for reports and errors.
        """
        if dedup_subgraph not in (True, False):
            raise GraphError(
                f"dedup_subgraph is {dedup_subgraph!r} at {short(current_line())}. "
                "Give True or False."
            )
        places = {node: self._place_of(node) for node in nodes}
        subjaxprs = {subjaxpr for subjaxpr, _ in places.values()}
        if len(subjaxprs) != 1:
            raise GraphError(
                "A region needs at least one node, and all its nodes in the same body; got "
                f"{list(places)[:5]}. Make a region for each loop body or branch."
            )
        in_order = tuple(sorted(places, key=lambda node: places[node][1]))
        return _build_region(subjaxprs.pop(), in_order, name, backend, dedup_subgraph)

    def _place_of(self, node: Node) -> tuple[Self, int]:
        """The graph or body that holds the node, and its position there."""
        if not isinstance(node, Node) or node not in self._places:
            raise GraphError(
                f"{node!r} is not a node of this graph. An edit returns a new graph: "
                "take nodes and regions from the graph that you are editing."
            )
        subjaxpr, position = self._places[node]
        return subjaxpr or self, position

    @cached_property
    def _places(self) -> dict[Node, tuple[Self | None, int]]:
        # None stands for this graph, which would otherwise be in a reference cycle.
        places: dict[Node, tuple[Self | None, int]] = {}
        for position, node in enumerate(self.nodes):
            places[node] = (None, position)
            for body in node.bodies:
                places |= {n: (subjaxpr or body, i) for n, (subjaxpr, i) in body._places.items()}
        return places

    @cached_property
    def _predecessors(self) -> list[list[int]]:
        return order.predecessors(self.nodes)

    @cached_property
    def _use_counts(self) -> Counter[Var]:
        reads = [*self.outputs, *(value for node in self.nodes for value in node.eqn.invars)]
        return Counter(variables(reads))


def _build_region(
    subjaxpr: GraphView, nodes: tuple[Node, ...], name: str | None, backend: str | None, dedup: bool
) -> Region:
    """`nodes` are distinct, in order, and directly in `subjaxpr`."""
    defined = dict.fromkeys(value for node in nodes for value in node.eqn.outvars)
    reads = variables(value for node in nodes for value in node.eqn.invars)
    inside = Counter(reads)
    inputs = [value for value in reads if value not in defined]
    uses = subjaxpr._use_counts
    outputs = [value for value in defined for _ in range(uses[value] - inside[value])]
    if dedup:
        inputs, outputs = list(dict.fromkeys(inputs)), list(dict.fromkeys(outputs))
    else:
        # JAX forbids passing one Ref twice.
        first_use = {value: slot for slot, value in reversed(list(enumerate(inputs)))}
        inputs = [v for slot, v in enumerate(inputs) if not is_ref(v) or first_use[v] == slot]
    for node in nodes:
        if ends_or_starts_ref(node.eqn):
            _check_ref_stays_inside(node, inputs, outputs)
    fixed = subjaxpr._fixed
    constants = MappingProxyType({value: fixed[value] for value in inputs if value in fixed})
    return Region(nodes, tuple(inputs), tuple(outputs), constants, name, backend, subjaxpr._is_high)


def _check_ref_stays_inside(node: Node, inputs: list[Var], outputs: list[Var]) -> None:
    for value in (*node.inputs, *node.outputs):
        if is_ref(value) and (value in inputs or value in outputs):
            raise GraphError(
                f"A region cannot hold {node}: a call can neither return a Ref nor end one that "
                "it was given. Leave that node out, or take in every use of the Ref."
            )
