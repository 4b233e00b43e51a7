"""Runs regions on the CPU with OpenVINO."""

import logging
from collections.abc import Callable
from typing import Any, Literal

from jax import lax
from jax.extend.core import Var

from jaxgraph._analysis import constant_values
from jaxgraph._analysis.precision import Float32Needs
from jaxgraph._compose import engine_reach
from jaxgraph._core import Graph, Node, Note, Region
from jaxgraph._errors import MismatchError
from jaxgraph._jax.subjaxprs import equations
from jaxgraph._primitives import multiplies

from ... import Backend, Decline, split
from . import advice
from .check import checked_engine
from .engine import Engine, has_bfloat16
from .support import select

_NAME = "openvino"
_log = logging.getLogger("jaxgraph")


@engine_reach(_NAME)
def _openvino(
    graph: Graph,
    *,
    dedup_subgraph: bool,
    precision: Literal["f32", "bf16"] = "f32",
    min_size: int = 1,
    check: bool = True,
) -> Graph:
    engines, constants = _Engines(dedup_subgraph, min_size, check), constant_values(graph)
    if precision == "f32":
        graph = engines.take(graph, "f32", select)
    elif has_bfloat16():
        graph = _in_bfloat16(graph, constants, engines)
    else:
        graph = engines.take(graph, "f32", select).with_notes(advice.NO_BFLOAT16)
    return advice.advise(graph.with_notes(*engines.notes), constants)


def _in_bfloat16(graph: Graph, constants: set[Var], engines: "_Engines") -> Graph:
    """An engine has one precision, so what must stay in float32 gets regions of its own."""
    needs = Float32Needs.of(graph, exact=constants)
    reasons = {node: needs.reason(node) for node in needs.nodes}
    for node in graph.walk():
        if _asks_for_highest(node) and node.outputs[0] not in constants:
            reasons[node] = "it asks for precision='highest'"
    if not reasons:
        return engines.take(graph, "bf16", select)
    products = [n for n in graph.walk() if multiplies(n.eqn) and not n.bodies and select(n)]
    kept = [node for node in products if node in reasons]
    note = advice.kept_in_float32([(node, reasons[node]) for node in kept], len(products))
    if len(kept) == len(products):
        return engines.take(graph, "f32", select).with_notes(note)
    graph = engines.take(
        graph, "bf16", lambda n: Decline(reasons[n]) if n in reasons else select(n)
    )
    if kept:
        graph = engines.take(graph, "f32", lambda n: bool(select(n)), only_products=True)
    return graph.with_notes(note)


def _asks_for_highest(node: Node) -> bool:
    precisions = (eqn.params.get("precision") for eqn in equations(node.eqn))
    return any(isinstance(p, tuple) and lax.Precision.HIGHEST in p for p in precisions)


class _Engines:
    """Hands regions to the engine, with the caller's options."""

    def __init__(self, dedup_subgraph: bool, min_size: int, check: bool) -> None:
        self.notes: list[Note] = []
        self._dedup_subgraph, self._min_size, self._check = dedup_subgraph, min_size, check

    def take(
        self,
        graph: Graph,
        precision: str,
        select: Callable[[Node], object],
        only_products: bool = False,
    ) -> Graph:
        def review(region: Region) -> bool | Decline:
            if only_products and not any(multiplies(n.eqn) for n in region.nodes):
                return False
            return self._review(region)

        backend = Backend(
            _NAME,
            select,
            review=review,
            lower=lambda region: self._lower(region, precision),
            platforms=["cpu"],
            quiet=True,
        )
        return split(backend, self._dedup_subgraph)(graph)

    def _review(self, region: Region) -> bool | Decline:
        if len(region.nodes) < self._min_size:
            return Decline(f"its region has {len(region.nodes)} of min_size={self._min_size} nodes")
        types: list[Any] = [value.aval for value in (*region.inputs, *region.outputs)]
        if all(aval.shape == () and aval.dtype.kind in "ib" for aval in types):
            return Decline("its region only counts, which takes less time than calling the engine")
        return True

    def _lower(self, region: Region, precision: str) -> Callable[..., Any] | Decline:
        try:
            if not self._check:
                return Engine(region, precision)
            engine, was_compared = checked_engine(region, precision)
        except MismatchError as error:
            _log.warning("OpenVINO disagrees with XLA on %s, which stays in XLA: %s", region, error)
            return Decline(f"OpenVINO disagrees with XLA on made-up inputs ({error})")
        except RuntimeError as error:  # how OpenVINO refuses a model
            return Decline(
                f"OpenVINO could not compile its region ({' '.join(str(error).split())})"
            )
        if not was_compared:
            self.notes.append(advice.unchecked(region))
        return engine


BACKEND = Backend(_NAME, passes=[_openvino], platforms=["cpu"])
