"""Proving that a value is read only by the row, so that it need never exist whole."""

from __future__ import annotations

from dataclasses import dataclass, field

from jax.extend.core import Var

from jaxgraph._analysis import index
from jaxgraph._core import Graph, Node
from jaxgraph._jax.subjaxprs import is_plain_cond, scan_counts
from jaxgraph._jax.types import shape_of

from .addresses import TAKES_SUBARRAYS, IndexedWindows, subarrays_of
from .by_row import regrouped_rank, row_count, row_operands


@dataclass
class Reads:
    """How some nodes read a table. A view's rows are made from the table's on demand."""

    readers: dict[Node, dict[int, int]] = field(default_factory=dict)
    """For each node that takes the table or a view: the rank of the rows, by operand."""
    views: dict[Var, int] = field(default_factory=dict)
    fetched: dict[Var, int] = field(default_factory=dict)
    """The results of gathers, and the slices that are used whole: each is made from some rows."""
    count: int = 0
    """The rows read in a step, repeats included."""
    nested: int = 0
    """How many of those are read inside a loop, a branch or a call."""

    def include(self, other: Reads) -> None:
        for node, ranks in other.readers.items():
            self.readers.setdefault(node, {}).update(ranks)
        self.views |= other.views
        self.fetched |= other.fetched
        self.count += other.count
        self.nested += other.nested


def is_holder(node: Node) -> bool:
    """Whether its bodies can be run with rows in place of tables."""
    if node.op == "cond":
        return is_plain_cond(node.eqn)
    return bool(node.bodies) and node.op != "while"


def follow_all(graph: Graph, var: Var, rank: int) -> Reads | None:
    """How all users of `var` read its rows. None if any needs it whole."""
    facts, found = index(graph), Reads()
    if var in facts.returned:
        return None
    for node in facts.live_users(var):
        if (reads := follow(graph, node, var, rank)) is None:
            return None
        found.include(reads)
    return found


def follow(graph: Graph, node: Node, var: Var, rank: int) -> Reads | None:
    """How `node`, and what comes after it, reads the rows of `var`. None if it needs it whole."""
    places = [place for place, value in enumerate(node.inputs) if value is var]
    found = Reads({node: dict.fromkeys(places, rank)})

    def as_view(graph: Graph, view: Var, rank: int | None, runs: int = 0) -> bool:
        if rank is None or (inner := follow_all(graph, view, rank)) is None:
            return False
        if runs:
            inner.count = inner.nested = runs * inner.count
        found.include(inner)
        found.views[view] = rank
        return True

    if is_holder(node):
        first = len(node.inputs) - len(node.bodies[0].inputs)
        fixed, carried = scan_counts(node.eqn) if node.op == "scan" else (len(node.inputs), 0)
        if any(place < first or fixed <= place < fixed + carried for place in places):
            return None
        runs = max(node.params["length"], 1) if node.op == "scan" else 1
        is_followed = all(
            (place < fixed or rank > 0)
            and as_view(body, body.inputs[place - first], rank - (place >= fixed), runs)
            for body in node.bodies
            for place in places
        )
        return found if is_followed else None
    if node.op == "gather" and places == [0] and IndexedWindows.handles(node):
        found.fetched[node.outputs[0]], found.count = rank, IndexedWindows(node, rank).count
        return found
    if node.op in TAKES_SUBARRAYS and places == [0]:
        for subarray, part in zip(subarrays_of(node) or (), node.outputs, strict=True):
            if not as_view(graph, part, subarray.part_rank(rank)):
                found.fetched[part] = subarray.part_rank(rank)
                found.count += row_count(part, subarray.part_rank(rank))
        # Slices that add up to all the rows are no saving.
        return found if len(found.views) or found.count < row_count(var, rank) else None
    if len(node.outputs) != 1:
        return None
    (result,) = node.outputs
    if (regrouped := regrouped_rank(node, var, rank, result)) is not None:
        return found if as_view(graph, result, regrouped) else None
    is_by_row = rank > 0 and set(row_operands(node, shape_of(var)[:rank]) or ()) == {var}
    return found if is_by_row and as_view(graph, result, rank) else None
