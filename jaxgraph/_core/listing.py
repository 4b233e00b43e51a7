"""A graph as a table with a row for each node, and the short names that pictures share."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jax.extend.core import Literal, Var

from jaxgraph._display import abridge, clip, html_table, text_table
from jaxgraph._jax.names import function_name
from jaxgraph._jax.source import short
from jaxgraph._jax.subjaxprs import is_checkpoint
from jaxgraph._jax.types import Value

from .node import Node
from .report import count
from .view import GraphView

_HEADER = ("value", "op", "operands", "type", "source")
_BODY_NAMES = {"while": ("condition", "body")}


def summary(graph: GraphView) -> str:
    sizes = {"node": len(graph.nodes), "region": len(graph.regions), "note": len(graph.notes)}
    return ", ".join(count(size, noun) for noun, size in sizes.items())


def as_text(graph: GraphView) -> str:
    return f"Graph: {summary(graph)}\n" + text_table([_HEADER, *_rows(graph, 40)])


def as_html(graph: GraphView) -> str:
    return html_table(f"Graph: {summary(graph)}", _HEADER, _rows(graph, 200))


def title_of(node: Node) -> str:
    """What a user calls the node: `relu` says more than `custom_jvp_call`."""
    if node.region:
        return str(node.region.name)
    return "checkpoint" if is_checkpoint(node.eqn) else function_name(node.eqn) or node.op


def body_name(node: Node, position: int) -> str:
    return _BODY_NAMES[node.op][position] if node.op in _BODY_NAMES else f"branch {position}"


def type_of(value: Value) -> str:
    """The dtype and shape, as a printed jaxpr has them."""
    return str(value.aval.str_short(short_dtypes=True))


def literal_text(value: Literal) -> str:
    array = np.asarray(value.val)
    return str(array[()]) if array.ndim == 0 else type_of(value)


def attr_texts(node: Node) -> list[str]:
    attrs = node.attrs.items()
    return [f'{key}="{x}"' if isinstance(x, str) else f"{key}={x}" for key, x in attrs]


def _rows(graph: GraphView, limit: int) -> list[Sequence[str]]:
    names: dict[Var, str] = {}
    entries = abridge(list(_entries(graph, 0, names)), limit, lambda n: (0, n))
    return [_row(depth, entry, names) for depth, entry in entries]


_Entry = Node | tuple[str, Sequence[Value], Sequence[Var]] | int


def _entries(graph: GraphView, depth: int, names: dict[Var, str]) -> Iterator[tuple[int, _Entry]]:
    """Names every value, and leaves the costly formatting to the rows that are shown."""

    def name(values: Sequence[Var]) -> None:
        names.update({value: f"%{len(names) + i}" for i, value in enumerate(values)})

    for label, values in (("input", graph.inputs), ("constant", list(graph._closed_over))):
        name(values)
        if values:
            yield depth, (label, (), values)
    for node in graph.nodes:
        name(node.outputs)
        yield depth, node
        for body in node.bodies:
            yield from _entries(body, depth + 1, names)
    yield depth, ("output", graph.outputs, ())


def _row(depth: int, entry: _Entry, names: Mapping[Var, str]) -> Sequence[str]:
    if isinstance(entry, int):
        return (f"... {entry:,} more rows; jg.draw(graph) shows everything",)
    source = ""
    if isinstance(entry, Node):
        source = " ".join([short(entry.source), *attr_texts(entry)])
        entry = title_of(entry), entry.inputs, entry.outputs
    title, reads, writes = entry
    operands = [literal_text(v) if isinstance(v, Literal) else names[v] for v in reads]
    defined = [names[value] for value in writes]
    return (
        f"{defined[0]}..{defined[-1]}" if len(defined) > 2 else " ".join(defined),
        "  " * min(depth, 8) + clip(title, 28),
        " ".join(abridge(operands, 3, lambda _: "...")),
        clip(" ".join(abridge([type_of(value) for value in writes], 2, lambda _: "...")), 44),
        clip(source, 60),
    )
