"""The text that says what the passes did to a graph."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from jax.extend.core import Var

from jaxgraph._display import abridge, html_text, printable
from jaxgraph._jax.source import short
from jaxgraph._jax.types import byte_size, describe

from .node import Note, Region
from .view import GraphView


class Report(str):
    """Text that shows as itself at a prompt, without quotes and escapes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return self._abridged(80)

    def _repr_html_(self) -> str:
        return html_text(self._abridged(2000))

    def _abridged(self, limit: int) -> str:
        gap = "  ... {:,} more lines; print the report to see them all".format
        return "\n".join(map(printable, abridge(self.split("\n"), limit, gap)))


def write_report(graph: GraphView) -> Report:
    inside = sum(len(region.nodes) for region in graph.regions)
    outside = sum(node.region is None for node in graph.walk())
    regions = count(len(graph.regions), "region")
    lines = [f"{regions} with {inside:,} of {count(inside + outside, 'node')}"]
    lines += _regions_lines(graph)
    if graph.notes:
        lines += ["", "Notes", *_note_lines(graph.notes)]
    return Report("\n".join(lines))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _regions_lines(graph: GraphView) -> Iterator[str]:
    """A region that a later pass has entered is followed by the regions inside it."""
    for node in graph.walk():
        if node.region:
            yield from ("", *_region_lines(node.region))
            yield from (
                f"    {x}".rstrip() for x in (node._inside and _regions_lines(node._inside)) or ()
            )


def _region_lines(region: Region) -> Iterator[str]:
    backend = f" (backend {region.backend})" if region.backend else ""
    start = short(region.nodes[0].source)
    yield f"{region.name}{backend}: {count(len(region.nodes), 'node')} from {start}"
    ops = Counter(node.op for node in region.nodes).most_common()
    listed = ", ".join(op if n == 1 else f"{op} x{n}" for op, n in ops)
    yield from textwrap.wrap(
        listed, 100, initial_indent="  ops:       ", subsequent_indent=" " * 13
    )
    yield f"  in:        {_slots([v for v in region.inputs if v not in region.constants])}"
    if region.constants:
        yield f"  constants: {_slots([v for v in region.inputs if v in region.constants])}"
    yield f"  out:       {_slots(region.outputs)}"


def _slots(values: Sequence[Var]) -> str:
    types = [describe(value.aval) for value in values[:3]] + ["..."] * (len(values) > 3)
    size = count(sum(map(byte_size, values)), "byte")
    return f"{count(len(values), 'slot')}, {size}" + (f": {', '.join(types)}" if types else "")


def _note_lines(notes: Sequence[Note]) -> Iterator[str]:
    """A loop in Python makes many nodes from one line; their notes are folded into one."""
    for text, repeats in Counter(map(str, notes)).items():
        yield f"  {text}" + (f" ({repeats:,} times)" if repeats > 1 else "")
