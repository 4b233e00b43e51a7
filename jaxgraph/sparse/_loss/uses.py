"""Finding which inputs of a graph are only ever looked up."""

import math
from collections.abc import Iterable, Iterator, Sequence

from jax.extend.core import Var

from jaxgraph._analysis import index
from jaxgraph._core import Graph, Node
from jaxgraph._core.edit import open_calls
from jaxgraph._jax.subjaxprs import CALL, equations, is_plain_cond, nested_equations, scan_counts
from jaxgraph._jax.types import Value, shape_of, variables
from jaxgraph._primitives import CONTRACTIONS, LOOKUPS

from .._report import Unproved
from .lookup import Lookup, TableView


def with_open_calls(graph: Graph) -> Graph:
    """Give a body to each call whose gradient is kept when its reference is edited."""
    return open_calls(graph, lambda n: n.op == CALL and n.params["callee"].derives_from_reference)


class Uses:
    """How a graph and its bodies use the inputs at the positions `tables`."""

    def __init__(self, graph: Graph, tables: Iterable[int]) -> None:
        self.views: dict[Var, TableView] = {
            graph.inputs[table]: TableView(table) for table in tables
        }
        self.lookups: dict[Node, Lookup] = {}
        self.holders: set[Node] = set()
        """The scans, conds and calls whose bodies see a table."""
        self.obstacles: dict[int, Unproved] = {}
        """The first use of each table that is not a lookup."""
        self.indexed: set[int] = set()
        """The tables that are read by id in some way, and so deserve a note if they stay dense."""
        self._copies: dict[Var, set[int]] = {}
        self._visit(graph, None)

    def inside(self, holder: Node) -> Iterator[Lookup]:
        """The lookups in the bodies of `holder`, at any depth."""
        for node in (node for body in holder.bodies for node in body.nodes):
            if node in self.lookups:
                yield self.lookups[node]
            elif node in self.holders:
                yield from self.inside(node)

    def _visit(self, graph: Graph, holder: Node | None) -> None:
        for node in index(graph).live:
            self._follow_copies(node)
            seen = [(i, view) for i, v in enumerate(node.inputs) if (view := self._view_of(v))]
            if seen and _lends_operands(node):
                self._enter(node, seen)
            elif len(seen) == 1 and (view := seen[0][1].through(node)):
                self.views[node.outputs[0]] = view
            elif seen and Lookup.handles(node):
                lookup = self.lookups[node] = Lookup(node, seen[0][1], len(self.lookups))
                if lookup.is_by_id:
                    self.indexed.add(lookup.view.table)
            else:
                for position, view in seen:
                    self._obstruct(view, node, position)
        for position, value in enumerate(graph.outputs):
            if (view := self._view_of(value)) is None:
                continue
            if holder and holder.op not in ("scan", "cond"):  # A region may end at a cast.
                self.views[holder.outputs[position]] = view
                continue
            place = f"this {holder.op}" if holder else "the loss, in its auxiliary data,"
            reason = f"{place} returns the whole table. Return only the rows that are needed."
            self.obstacles.setdefault(view.table, Unproved(reason, holder))

    def _view_of(self, value: Value) -> TableView | None:
        return self.views.get(value) if isinstance(value, Var) else None

    def _enter(self, node: Node, seen: Sequence[tuple[int, TableView]]) -> None:
        self.holders.add(node)
        bodies = node.bodies
        first = len(node.inputs) - len(bodies[0].inputs)
        for position, view in seen:
            if node.op == "scan" and position >= scan_counts(node.eqn)[0]:
                self._obstruct(view, node, position)
                continue
            for body in bodies:
                self.views[body.inputs[position - first]] = view
        for body in bodies:
            self._visit(body, node)

    def _obstruct(self, view: TableView, node: Node, position: int) -> None:
        shape = shape_of(node.inputs[position])
        is_hidden = any(
            eqn.primitive.name in LOOKUPS and shape_of(eqn.invars[0]) == shape
            for eqn in nested_equations(node.eqn)
        )
        if is_hidden or node.op in LOOKUPS:
            self.indexed.add(view.table)
        self.obstacles.setdefault(view.table, Unproved(_reason(node, is_hidden), node))
        for output in node.outputs:
            if _resembles(output, node.inputs[position]) and not _contraction(node):
                self._copies.setdefault(output, set()).add(view.table)

    def _follow_copies(self, node: Node) -> None:
        """Notice a lookup in something computed from the whole table, such as its transpose."""
        for value in variables(node.inputs):
            tables = self._copies.get(value)
            if tables and node.op in LOOKUPS and value is node.inputs[0]:
                self.indexed |= tables
            elif tables and _contraction(node):
                for table in tables:
                    if (first := self.obstacles[table].node) and first.op == "transpose":
                        self.obstacles[table] = Unproved(_reason(node, False), node)
            elif tables:
                for output in node.outputs:
                    if _resembles(output, value):
                        self._copies.setdefault(output, set()).update(tables)


def _lends_operands(node: Node) -> bool:
    if node.op == "cond":
        return is_plain_cond(node.eqn)
    return bool(node.bodies) and node.op != "while"


def _contraction(node: Node) -> str | None:
    """The matmul or convolution that the node is, or that it stands for, as a rounded one does."""
    eqns = equations(node.eqn) if node.op == CALL else [node.eqn]
    return next((x.primitive.name for x in eqns if x.primitive.name in CONTRACTIONS), None)


def _resembles(output: Value, table: Value) -> bool:
    made, source = shape_of(output), shape_of(table)
    if len(made) == len(source):
        return all(a >= b for a, b in zip(sorted(made), sorted(source), strict=True))
    return math.prod(made) == math.prod(source)


def _reason(node: Node, is_hidden: bool) -> str:
    if is_hidden and node.op == "scan":
        return (
            "this scan carries it or loops over it, which hides the lookups inside. "
            "Let the body close over the table."
        )
    if node.op == CALL and (is_hidden or not _contraction(node)):
        return (
            f"it is passed to a part that {node.params['callee'].maker!r} gave derivatives of its "
            "own, which may reach every row. Keep the table and its lookups out of that part."
        )
    if is_hidden:
        return (
            f"it is looked up inside this {node.op}, where the lookup cannot be followed. "
            "Look the rows up outside, and pass those in."
        )
    if node.op in LOOKUPS:
        return (
            f"this {node.op} does not pick single rows along the first axis. "
            "Store the table with its ids on the first axis, and write table[ids]."
        )
    if op := _contraction(node):
        return (
            f"it is also used in this {op}, as in a tied output layer, and every row gets a "
            "gradient there. Untie the weights or sample the softmax to train it sparsely."
        )
    return (
        f"this {node.op} reads the whole table, as a penalty or a normalization does. "
        "Apply it to the rows after the lookup, or use the optimizer's weight decay."
    )
