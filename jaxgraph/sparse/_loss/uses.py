"""Finding which inputs of a graph are only ever looked up."""

import math
from collections.abc import Iterable, Iterator, Sequence

from jax.extend.core import Var

from jaxgraph._core import Graph, Node
from jaxgraph._jax.subjaxprs import is_checkpoint, is_plain_cond, nested_equations, scan_counts
from jaxgraph._jax.types import Value

from .._walk import Unproved, live_nodes, shape_of, variables
from .lookup import Lookup, View

_BY_ID = ("gather", "dynamic_slice")
_PRODUCTS = ("dot_general", "conv_general_dilated")


class Uses:
    """How a graph and its bodies use the inputs at the positions `tables`."""

    def __init__(self, graph: Graph, tables: Iterable[int]) -> None:
        self.views: dict[Var, View] = {graph.inputs[table]: View(table) for table in tables}
        self.lookups: dict[Node, Lookup] = {}
        self.holders: dict[Node, Sequence[Graph]] = {}
        """The scans, conds and checkpoints whose bodies see a table, with those bodies."""
        self.obstacles: dict[int, Unproved] = {}
        """The first use of each table that is not a lookup."""
        self.indexed: set[int] = set()
        """The tables that are read by id in some way, and so deserve a note if they stay dense."""
        self._copies: dict[Var, set[int]] = {}
        self._visit(graph, None)

    def inside(self, holder: Node) -> Iterator[Node]:
        """The lookups in the bodies of `holder`, at any depth."""
        for node in (node for body in self.holders[holder] for node in body.nodes):
            if node in self.lookups:
                yield node
            elif node in self.holders:
                yield from self.inside(node)

    def _visit(self, graph: Graph, holder: Node | None) -> None:
        for node in live_nodes(graph):
            self._follow_copies(node)
            seen = [(i, view) for i, v in enumerate(node.inputs) if (view := self._view_of(v))]
            if seen and _lends_operands(node):
                self._enter(node, seen)
            elif len(seen) == 1 and (view := seen[0][1].through(node)):
                self.views[node.outputs[0]] = view
            elif seen and Lookup.handles(node):
                lookup = self.lookups[node] = Lookup(node, seen[0][1])
                if lookup.is_by_id:
                    self.indexed.add(lookup.view.table)
            else:
                for position, view in seen:
                    self._obstruct(view, node, position)
        for view in filter(None, map(self._view_of, graph.outputs)):
            place = f"this {holder.op}" if holder else "the loss, in its auxiliary data,"
            reason = f"{place} returns the whole table. Return only the rows that are needed."
            self.obstacles.setdefault(view.table, Unproved(reason, holder))

    def _view_of(self, value: Value) -> View | None:
        return self.views.get(value) if isinstance(value, Var) else None

    def _enter(self, node: Node, seen: Sequence[tuple[int, View]]) -> None:
        bodies = self.holders[node] = node.bodies
        first = len(node.inputs) - len(bodies[0].inputs)
        for position, view in seen:
            if node.op == "scan" and position >= scan_counts(node.eqn)[0]:
                self._obstruct(view, node, position)
                continue
            for body in bodies:
                self.views[body.inputs[position - first]] = view
        for body in bodies:
            self._visit(body, node)

    def _obstruct(self, view: View, node: Node, position: int) -> None:
        shape = shape_of(node.inputs[position])
        is_hidden = any(
            eqn.primitive.name in _BY_ID and shape_of(eqn.invars[0]) == shape
            for eqn in nested_equations(node.eqn)
        )
        if is_hidden or node.op in _BY_ID:
            self.indexed.add(view.table)
        self.obstacles.setdefault(view.table, Unproved(_reason(node, is_hidden), node))
        for output in node.outputs:
            if _resembles(output, node.inputs[position]) and node.op not in _PRODUCTS:
                self._copies.setdefault(output, set()).add(view.table)

    def _follow_copies(self, node: Node) -> None:
        """Notice a lookup in something computed from the whole table, such as its transpose."""
        for value in variables(node.inputs):
            tables = self._copies.get(value)
            if tables and node.op in _BY_ID and value is node.inputs[0]:
                self.indexed |= tables
            elif tables and node.op in _PRODUCTS:
                for table in tables:
                    if (first := self.obstacles[table].node) and first.op == "transpose":
                        self.obstacles[table] = Unproved(_reason(node, False), node)
            elif tables:
                for output in node.outputs:
                    if _resembles(output, value):
                        self._copies.setdefault(output, set()).update(tables)


def _lends_operands(node: Node) -> bool:
    return node.op == "scan" or is_plain_cond(node.eqn) or is_checkpoint(node.eqn)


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
    if is_hidden:
        return (
            f"it is looked up inside this {node.op}, where the lookup cannot be followed. "
            "Look the rows up outside, and pass those in."
        )
    if node.op in _BY_ID:
        return (
            f"this {node.op} does not pick single rows along the first axis. "
            "Store the table with its ids on the first axis, and write table[ids]."
        )
    if node.op in _PRODUCTS:
        return (
            f"it is also used in this {node.op}, as in a tied output layer, and every row gets a "
            "gradient there. Untie the weights or sample the softmax to train it sparsely."
        )
    return (
        f"this {node.op} reads the whole table, as a penalty or a normalization does. "
        "Apply it to the rows after the lookup, or use the optimizer's weight decay."
    )
