"""A set of nodes, and the values that cross its boundary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import jax
from jax.extend.core import ClosedJaxpr, Literal, Var

from jaxgraph._errors import GraphError
from jaxgraph._jax.equations import assemble, ends_or_starts_ref, evaluate, rewire
from jaxgraph._jax.source import short
from jaxgraph._jax.types import Value, is_ref

from .node import Node
from .signature import check_arrays

if TYPE_CHECKING:
    from .graph import Graph


@dataclass(frozen=True, eq=False, repr=False)
class Region:
    """Nodes that can run as one call. Made by `Graph.region` or `partition.split`.

    Calling a region runs its original nodes: one argument for each of `inputs`, and a tuple
    with one result for each of `outputs`.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[Var, ...]
    """The input slots, in order of first use. Literals stay inside and take no slot."""
    outputs: tuple[Var, ...]
    """The output slots, in order of definition."""
    constants: Mapping[Var, Any]
    """The value of each input that is a closed-over array."""
    name: str | None
    backend: str | None
    _is_high: bool

    @cached_property
    def jaxpr(self) -> ClosedJaxpr:
        """The original nodes as a jaxpr, with one input and one output for each slot."""
        eqns = [node.eqn for node in self.nodes]
        inputs = self.inputs
        if len(set(inputs)) < len(inputs):
            inputs = tuple(value if is_ref(value) else Var(value.aval) for value in inputs)
            outside, slots = set(self.inputs), (slot for slot in inputs if not is_ref(slot))

            def slot_for(value: Value) -> Value:
                crosses = not isinstance(value, Literal) and value in outside
                return next(slots) if crosses and not is_ref(value) else value

            eqns = [rewire(eqn, [slot_for(value) for value in eqn.invars]) for eqn in eqns]
        return assemble({}, inputs, eqns, self.outputs, is_high=self._is_high)

    def __call__(self, *inputs: Any) -> tuple[jax.Array, ...]:
        return tuple(evaluate(self.jaxpr, *check_arrays(inputs, self.inputs, str(self))))

    def __str__(self) -> str:
        name = f"region {self.name!r}" if self.name else "the region"
        backend = f" of backend {self.backend!r}" if self.backend else ""
        return f"{name}{backend} at {short(self.nodes[0].source)}"

    def __repr__(self) -> str:
        slots = f"{len(self.inputs)} inputs, {len(self.outputs)} outputs"
        return f"<Region {self.name or '(unnamed)'}: {len(self.nodes)} nodes, {slots}>"


def build_region(
    level: Graph, nodes: tuple[Node, ...], name: str | None, backend: str | None, dedup: bool
) -> Region:
    """`nodes` are distinct, in order, and directly in `level`."""
    defined = dict.fromkeys(value for node in nodes for value in node.eqn.outvars)
    reads = [v for node in nodes for v in node.eqn.invars if not isinstance(v, Literal)]
    inside = Counter(reads)
    inputs = [value for value in reads if value not in defined]
    uses = level._use_counts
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
    fixed = level._fixed
    constants = MappingProxyType({value: fixed[value] for value in inputs if value in fixed})
    return Region(nodes, tuple(inputs), tuple(outputs), constants, name, backend, level._is_high)


def _check_ref_stays_inside(node: Node, inputs: list[Var], outputs: list[Var]) -> None:
    for value in (*node.inputs, *node.outputs):
        if is_ref(value) and (value in inputs or value in outputs):
            raise GraphError(
                f"A region cannot hold {node}: a call can neither return a Ref nor end one that "
                "it was given. Leave that node out, or take in every use of the Ref."
            )
