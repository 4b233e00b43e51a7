"""Tries the other backends on this machine, and keeps the fastest that gives the same results.

Its regions hold only what is safe to run on made-up inputs, so effects are never measured. Each
is decided alone, and again for each batch size under vmap and for its derivative.
"""

import logging
from collections.abc import Callable
from typing import Any, Literal

import jax

from jaxgraph._core import Graph, Note, Region

from ... import Backend, split
from .._nodes import PRODUCTS, closed_graph, equations, stand_in
from .safety import select
from .trial import Choice, choose

_NAME = "auto"
_log = logging.getLogger("jaxgraph")


def _auto(
    graph: Graph, *, dedup_subgraph: bool, precision: Literal["f32", "bf16"] = "f32"
) -> Graph:
    if jax.process_count() > 1:
        why = "processes that chose differently would run different programs"
        return graph.with_notes(Note(f"Backend 'auto' keeps XLA alone: {why}. Name a backend."))
    judge = _Judge(allow_bf16=precision == "bf16")
    backend = Backend(
        _NAME,
        select,
        review=judge.review,
        lower=judge.lower,
        lower_for_grad=judge.lower_for_grad,
        quiet=True,
    )
    result = split(backend, dedup_subgraph)(graph)
    idle = Note("Backend 'auto' keeps XLA alone: no other backend has anything to take.")
    return result.with_notes(*(judge.notes or [idle]))


class _Judge:
    def __init__(self, allow_bf16: bool) -> None:
        self.notes: list[Note] = []
        self._allow_bf16 = allow_bf16
        self._winners: dict[Region, Graph] = {}

    def review(self, region: Region) -> bool:
        if not region.outputs:
            return False
        choice = self._choose(region, None)
        multiplies = any(
            eqn.primitive.name in PRODUCTS for node in region.nodes for eqn in equations(node.eqn)
        )
        if choice.graph:
            self._winners[region] = choice.graph
        if multiplies or choice.had_rivals:
            self.notes.append(Note(_sentence(region, "", choice)))
            self.notes += choice.graph.notes if choice.graph else []
        # Where XLA wins, the region is kept only if another may yet win under grad or vmap.
        return choice.graph is not None or (multiplies and choice.had_rivals)

    def lower(self, region: Region) -> Callable[..., Any]:
        winner = self._winners.pop(region, None)
        return stand_in(region, winner) if winner else region

    def lower_for_grad(self, region: Region, varying: list[bool]) -> Callable[..., Any]:
        pairs = zip(region.inputs, varying, strict=True)
        choice = self._choose(region, [flag for v, flag in pairs if v not in region.constants])
        return stand_in(region, choice.graph) if choice.graph else region

    def _choose(self, region: Region, varying: list[bool] | None) -> Choice:
        choice = choose(closed_graph(region, region), self._allow_bf16, varying)
        _log.info("%s", _sentence(region, "" if varying is None else "the gradient of ", choice))
        return choice


def _sentence(region: Region, part: str, choice: Choice) -> str:
    size = f"{len(region.nodes):,} node{'s' * (len(region.nodes) > 1)}"
    return f"For {part}the {size} from {region.nodes[0]}, backend 'auto' {choice.why}"


BACKEND = Backend(_NAME, passes=[_auto])
