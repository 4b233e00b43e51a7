"""Runs regions on the CPU with OpenVINO."""

import logging
from collections.abc import Callable
from typing import Any, Literal

import jax
from jax import lax

from jaxgraph._analysis import constant_values
from jaxgraph._analysis.precision import Float32Needs, is_exempt
from jaxgraph._compose import engine_reach
from jaxgraph._core import Graph, Node, Note, Region
from jaxgraph._errors import GraphError, MismatchError
from jaxgraph._jax.subjaxprs import equations
from jaxgraph._primitives import multiplies

from ... import Backend, Decline, split
from ..._options import prepared_by
from . import advice
from .calibration import Calibration
from .engine import Engine, Settings, has_bfloat16, has_int8
from .freezing import freeze_weights
from .kv_cache import IN_PLACE, updates_in_place
from .support import computes_in_bfloat16, select

_NAME = "openvino"
_log = logging.getLogger("jaxgraph")


def _prepare(options: dict[str, Any], function: Any, where: str) -> dict[str, Any]:
    data = options.get("calibration")
    if options.get("max_copies") == 0:
        raise GraphError(f"{where} cannot use max_copies=0. Give 1 or more.")
    if options.get("precision") == "int8":
        return {**options, "calibration": Calibration(data, function, where)}
    if data is not None:
        raise GraphError(f"{where} uses calibration only for int8. Add precision='int8'.")
    return options


@prepared_by(_prepare)
@engine_reach(_NAME)
def _openvino(
    graph: Graph,
    *,
    dedup_subgraph: bool,
    precision: Literal["f32", "bf16", "int8"] = "f32",
    calibration: Any = None,
    min_size: int = 1,
    check: bool = True,
    max_copies: int = 4,
) -> Graph:
    settings = Settings("f32", check, max_copies)
    engines, original = _Engines(dedup_subgraph, min_size), graph
    graph = freeze_weights(graph)
    constants = constant_values(graph)
    if precision == "bf16" and has_bfloat16():
        result = _in_bfloat16(graph, settings, engines)
    elif precision == "int8" and has_int8():
        result = _in_int8(graph, original, settings, engines, calibration)
    else:
        result = engines.take(graph, settings, select)
        result = result.with_notes(*advice.NO_INSTRUCTIONS.get(precision, ()))
    engines.made.clear()  # JAX keeps the maker of each call, which must not keep the graph.
    return advice.advise(result.with_notes(*engines.notes), constants)


def _in_bfloat16(graph: Graph, settings: Settings, engines: "_Engines") -> Graph:
    """An engine has one precision, so what must stay in float32 gets regions of its own."""
    rounded, reasons = settings._replace(precision="bf16"), _kept_in_float32(graph)
    if not reasons:
        return engines.take(graph, rounded, select)
    products = [n for n in graph.walk() if multiplies(n.eqn) and not n.bodies and select(n)]
    kept = [node for node in products if node in reasons]
    note = advice.kept_in_float32([(node, reasons[node]) for node in kept], len(products), "bf16")
    if len(kept) == len(products):
        return engines.take(graph, settings, select).with_notes(note)
    graph = engines.take(
        graph, rounded, lambda n: Decline(reasons[n]) if n in reasons else select(n)
    )
    if kept:
        graph = engines.take(graph, settings, lambda n: bool(select(n)), only_products=True)
    return graph.with_notes(note)


def _in_int8(
    graph: Graph, original: Graph, settings: Settings, engines: "_Engines", data: Calibration
) -> Graph:
    """Only layers are rounded, so what must stay in float32 shares their regions."""
    if any(isinstance(x, jax.core.Tracer) for x in graph._closed_over.values()):
        return engines.take(graph, settings, select).with_notes(advice.TRACED_WEIGHTS)

    def marked(graph: Graph) -> Graph:
        exempt = [node for node in _kept_in_float32(graph) if not node.bodies]
        return graph.with_attrs({node: {"precision": "f32"} for node in exempt})

    def partition(graph: Graph, settings: Settings) -> tuple[Graph, list[Engine]]:
        own = engines.fresh()
        result = own.take(marked(freeze_weights(graph)), settings, select)
        return result, list(own.made.values())

    outcome = data.outcome(original, partition, engines.min_size)
    settings = settings._replace(precision="int8", layers=outcome.layers)
    result = engines.take(marked(graph), settings, select)
    reasons = _kept_in_float32(graph)
    products = [node for node in graph.walk() if multiplies(node.eqn) and not node.bodies]
    if kept := [(node, reasons[node]) for node in products if node in reasons]:
        result = result.with_notes(advice.kept_in_float32(kept, len(products), "int8"))
    flops = {region: engine.blueprint.int8_flops for region, engine in engines.made.items()}
    return result.with_notes(*advice.on_int8(graph, result, flops, outcome))


def _kept_in_float32(graph: Graph) -> dict[Node, str]:
    """The nodes that no lower precision may touch, each with the reason."""
    constants = constant_values(graph)
    needs = Float32Needs.of(graph, exact=constants)
    reasons = {node: needs.reason(node) for node in needs.nodes}
    for node in graph.walk():
        if not node.outputs or node.outputs[0] in constants:
            continue
        if is_exempt(node):
            reasons[node] = f"it is marked with precision={node.attrs['precision']!r}"
        elif _asks_for_highest(node):
            reasons[node] = "it asks for precision='highest'"
    return reasons


def _asks_for_highest(node: Node) -> bool:
    precisions = (eqn.params.get("precision") for eqn in equations(node.eqn))
    return any(isinstance(p, tuple) and lax.Precision.HIGHEST in p for p in precisions)


class _Engines:
    """Hands regions to the engine, with the caller's options."""

    def __init__(self, dedup_subgraph: bool, min_size: int) -> None:
        self.notes: list[Note] = []
        self.made: dict[Region, Engine] = {}
        self._dedup_subgraph, self.min_size = dedup_subgraph, min_size
        self._plan, self._is_planning = object(), False

    def fresh(self) -> "_Engines":
        return _Engines(self._dedup_subgraph, self.min_size)

    def take(
        self,
        graph: Graph,
        settings: Settings,
        select: Callable[[Node], object],
        only_products: bool = False,
    ) -> Graph:
        def review(region: Region) -> bool | Decline:
            if only_products and not any(multiplies(n.eqn) for n in region.nodes):
                return False
            return self._review(region)

        updates = set(updates_in_place(graph))
        backend = Backend(
            _NAME,
            lambda node: Decline(IN_PLACE) if node in updates else select(node),
            review=review,
            lower=lambda region: self._lower(region, settings),
            platforms=["cpu"],
            quiet=True,
        )
        self._is_planning = True
        try:
            return split(backend, self._dedup_subgraph)(graph)
        finally:
            self._is_planning = False
            updates.clear()

    def _review(self, region: Region) -> bool | Decline:
        if len(region.nodes) < self.min_size:
            return Decline(f"its region has {len(region.nodes)} of min_size={self.min_size} nodes")
        types: list[Any] = [value.aval for value in (*region.inputs, *region.outputs)]
        if all(aval.shape == () and aval.dtype.kind in "ib" for aval in types):
            return Decline("its region only counts, which takes less time than calling the engine")
        if computes_in_bfloat16(region.nodes) and not any(multiplies(n.eqn) for n in region.nodes):
            return Decline("its region rounds to bfloat16, and has no matmul to pay for that")
        return True

    def _lower(self, region: Region, settings: Settings) -> Callable[..., Any] | Decline:
        try:
            # Once the graph is planned, a region comes here again for each batch size of a vmap.
            engine = Engine(region, settings, self._plan if self._is_planning else object())
        except MismatchError as error:
            _log.warning("OpenVINO disagrees with XLA on %s, which stays in XLA: %s", region, error)
            return Decline(f"OpenVINO disagrees with XLA on made-up inputs ({error})")
        except RuntimeError as error:  # how OpenVINO refuses a model
            return Decline(
                f"OpenVINO could not compile its region ({' '.join(str(error).split())})"
            )
        if self._is_planning:
            self.made[region] = engine
            if settings.check and not engine.was_compared:
                self.notes.append(advice.unchecked(region))
        return engine


BACKEND = Backend(_NAME, passes=[_openvino], platforms=["cpu"])
