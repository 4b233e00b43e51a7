"""Guessing which inputs of a graph are tables. This decides only what is tried and noted."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgraph._core import Graph
from jaxgraph._jax.subjaxprs import is_call, operand_flows
from jaxgraph._jax.types import Value, is_float, shape_of, size_of
from jaxgraph._primitives import ELEMENTWISE, LOOKUPS, MOVES, AxisUse, Fate, axis_map

from .addresses import writes_rows


class _Lineage(NamedTuple):
    position: int
    is_product: bool = False
    """It is the table times a matrix, whose columns are logits as often as they are features."""


class Candidates:
    """Those of the inputs at `positions` that are looked up by id, however deep inside."""

    def __init__(self, graph: Graph, positions: Iterable[int]) -> None:
        self.lookups: dict[int, list[JaxprEqn]] = {}
        """The lookups in each of them, or in an array that is made from all of it."""
        inputs = ((graph.inputs[position], _Lineage(position)) for position in positions)
        origins = {x: origin for x, origin in inputs if is_float(x) and shape_of(x) and size_of(x)}
        self._visit([node.eqn for node in graph.nodes], origins)
        self.positions = sorted(self.lookups)
        self.shapes = {shape_of(graph.inputs[position]) for position in self.positions}
        self.shapes.update(shape_of(x.invars[0]) for eqns in self.lookups.values() for x in eqns)

    def _visit(self, eqns: Sequence[JaxprEqn], origins: dict[Var, _Lineage]) -> None:
        for eqn in eqns:
            seen = [(i, x) for i, v in enumerate(eqn.invars) if (x := _lineage_of(v, origins))]
            if not seen:
                continue
            name, (place, origin) = eqn.primitive.name, seen[0]
            if name in LOOKUPS and place == 0 and (not origin.is_product or _takes_rows(eqn)):
                self.lookups.setdefault(origin.position, []).append(eqn)
            if origin.is_product:
                continue
            if name == "dot_general":
                uses = (axis_map(eqn) or ())[place]
                if uses[0] == AxisUse(Fate.KEPT, 0):
                    origins[eqn.outvars[0]] = origin._replace(is_product=True)
            elif name in MOVES | ELEMENTWISE or (place == 0 and writes_rows(name)):
                is_stretched = size_of(eqn.outvars[0]) > size_of(eqn.invars[place])
                if not is_stretched or name in ("concatenate", "pad", "stack"):
                    origins.update(dict.fromkeys(eqn.outvars, origin))
            for body, operands in operand_flows(eqn):
                pairs = zip(body.invars, operands, strict=True)
                inner = {var: x for var, value in pairs if (x := _lineage_of(value, origins))}
                self._visit(body.eqns, inner)
                if is_call(eqn):
                    pairs = zip(eqn.outvars, body.outvars, strict=True)
                    origins.update({var: x for var, y in pairs if (x := _lineage_of(y, inner))})


def _lineage_of(value: Value, origins: Mapping[Var, _Lineage]) -> _Lineage | None:
    return origins.get(value) if isinstance(value, Var) else None


def _takes_rows(eqn: JaxprEqn) -> bool:
    return tuple(eqn.params["slice_sizes"]) == (1, *shape_of(eqn.invars[0])[1:])
