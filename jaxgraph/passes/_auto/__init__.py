"""Tries the other backends on this machine, and keeps the fastest that gives the same results.

Its regions hold only what is safe to run on made-up inputs, so effects are never measured. Each
is decided alone, and again for each batch size under vmap and for its derivative.
"""

import logging
from collections.abc import Callable
from typing import Any, Literal

import jax

from jaxgraph._compose import engine_reach
from jaxgraph._core import Graph, Node, Note, Region
from jaxgraph._jax.equations import bind_inputs, unusual_shapes
from jaxgraph._primitives import multiplies
from jaxgraph.partition import Backend, Decline, split

from .trial import Choice, choose, hazard

_NAME = "auto"
_log = logging.getLogger("jaxgraph")


@engine_reach(_NAME)
def _auto(
    graph: Graph, *, dedup_subgraph: bool, precision: Literal["f32", "bf16"] = "f32"
) -> Graph:
    if jax.process_count() > 1:
        why = "processes that chose differently would run different programs"
        return graph.with_notes(Note(f"Backend 'auto' keeps XLA alone: {why}. Name a backend."))
    judge = _Judge(allow_bf16=precision == "bf16")
    backend = Backend(
        _NAME,
        _select,
        review=judge.review,
        lower=judge.lower,
        lower_for_grad=judge.lower_for_grad,
        quiet=True,
    )
    result = split(backend, dedup_subgraph)(graph)
    idle = Note("Backend 'auto' keeps XLA alone: no other backend has anything to take.")
    return result.with_notes(*(judge.notes or [idle]))


def _select(node: Node) -> bool | Decline:
    """A loop or branch that is declined has its bodies searched, and each is timed alone."""
    reason = unusual_shapes(node.eqn) or hazard(node.eqn)
    return Decline(reason) if reason else True


class _Judge:
    def __init__(self, allow_bf16: bool) -> None:
        self.notes: list[Note] = []
        self._allow_bf16 = allow_bf16
        self._winners: dict[Region, Graph] = {}

    def review(self, region: Region) -> bool:
        if not region.outputs:
            return False
        choice = self._choose(region, None)
        has_matmul = any(multiplies(node.eqn) for node in region.nodes)
        if choice.graph:
            self._winners[region] = choice.graph
        if has_matmul or choice.had_rivals:
            self.notes.append(Note(_sentence(region, "", choice)))
            self.notes += choice.graph.notes if choice.graph else []
        # Where XLA wins, the region is kept only if another may yet win under grad or vmap.
        return choice.graph is not None or (has_matmul and choice.had_rivals)

    def lower(self, region: Region) -> Callable[..., Any]:
        winner = self._winners.pop(region, None)
        return _stand_in(region, winner) if winner else region

    def lower_for_grad(self, region: Region, varying: list[bool]) -> Callable[..., Any]:
        pairs = zip(region.inputs, varying, strict=True)
        choice = self._choose(region, [flag for v, flag in pairs if v not in region.constants])
        return _stand_in(region, choice.graph) if choice.graph else region

    def _choose(self, region: Region, varying: list[bool] | None) -> Choice:
        choice = choose(_closed_graph(region), self._allow_bf16, varying)
        _log.info("%s", _sentence(region, "" if varying is None else "the gradient of ", choice))
        return choice


def _closed_graph(region: Region) -> Graph:
    """The region's graph, with its frozen inputs closed over."""
    frozen = {i: region.constants[v] for i, v in enumerate(region.inputs) if v in region.constants}
    return Graph.from_jaxpr(bind_inputs(region.jaxpr, frozen))


def _stand_in(region: Region, graph: Graph) -> Callable[..., Any]:
    """A replacement for the region that runs a graph from `_closed_graph`."""

    def run(*inputs: Any) -> Any:
        pairs = zip(region.inputs, inputs, strict=True)
        return graph(*(array for value, array in pairs if value not in region.constants))

    return run


def _sentence(region: Region, part: str, choice: Choice) -> str:
    size = f"{len(region.nodes):,} node{'s' * (len(region.nodes) > 1)}"
    return f"For {part}the {size} from {region.nodes[0]}, backend 'auto' {choice.why}"


BACKEND = Backend(_NAME, passes=[_auto])
