"""The words on a box, the room that they take, and the longer account behind them."""

import functools
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxgraph._core import Node
from jaxgraph._core.listing import attr_texts
from jaxgraph._core.report import count
from jaxgraph._display import abridge, clip, columns, printable
from jaxgraph._jax.source import short

from .boxes import Box, Wire

# All text is in a fixed-width font, so its width is known without measuring it.
TITLE_CELL, CELL, LINE = 7.3, 6.1, 13
_WIDEST = 40


class Line(NamedTuple):
    style: str
    text: str


class Card(NamedTuple):
    title: str
    lines: list[Line]

    @property
    def width(self) -> int:
        widths = [columns(line.text) * CELL for line in self.lines]
        return round(max([columns(self.title) * TITLE_CELL, *widths])) + 20

    @property
    def height(self) -> int:
        return 27 + LINE * len(self.lines)


def card_of(box: Box) -> Card:
    """What a closed box says."""
    lines = _scope_and_cost(box)
    if box.kind == "region":
        lines.append(Line("dim", f"{_backend(box)}{_slot_counts(box)}"))
    if box.is_group:
        size = count(box.ops.total(), "op")
        lines.append(Line("dim", f"{size} from {short(box.source)}" if box.source else size))
    else:
        lines += [Line("dim", short(box.source))] if box.source else []
        named = [_brief(w.name) + f" {w.type}" * (not w.is_literal) for w in box.reads if w.name]
        lines += _few("operand", [f"← {text}" for text in named])
        results = [f"→ {_brief(name)} {w.type}" for w in box.writes for name in w.results]
        lines += _few("operand", results)
        if box.kind == "input" and box.writes[0].last_read < 0:
            lines.append(Line("dim", f"{box.writes[0].type}, unused"))
    lines += remarks_of(box)
    if box.notes_inside:
        lines.append(Line("note", f"{count(box.notes_inside, 'note')} inside"))
    title = ("+ " if box.is_group else "") + clip(_title(box), _WIDEST - 4)
    return Card(title, [Line(style, clip(text, _WIDEST + 6)) for style, text in lines])


def heading_of(group: Box) -> Card:
    """What an open group says in its corner."""
    lines = _scope_and_cost(group)
    if group.kind == "region":
        lines.append(Line("dim", _slot_counts(group)))
    if group.kind == "loop" and group.source:
        lines.append(Line("dim", short(group.source)))
    lines += remarks_of(group)
    title = "\N{MINUS SIGN} " + clip(_title(group), _WIDEST - 4)
    return Card(title, [Line(style, clip(text, _WIDEST)) for style, text in lines])


def _scope_and_cost(box: Box) -> list[Line]:
    return [line for line in (Line("scoped", box.own_scope), Line("cost", box.cost)) if line.text]


def remarks_of(box: Box) -> list[Line]:
    lines = _few("attr", attr_texts(box.node)) if box.node else []
    wrapped = [Line("note", line) for note in box.notes[:2] for line in wrap(note, _WIDEST - 4, 4)]
    return lines + wrapped + [Line("note", "…")] * (len(box.notes) > 2)


def details_of(box: Box) -> str:
    """Everything about a box, for its tooltip and the side panel."""
    lines = [_title(box), box.source, box.cost]
    if box.scopes:
        lines.append("scope: " + "/".join(box.scopes))
    if box.backend:
        lines.append(f"backend: {box.backend}")
    lines += box.notes
    if box.node:
        lines += attr_texts(box.node)
    if box.is_group:
        ops: Counter[str] = Counter()
        for (title, _), number in box.ops.items():
            ops[title] += number
        lines.append("holds: " + ", ".join(f"{op} x{n}" for op, n in ops.most_common(12)))
    lines += slot_lines("in", box.reads, range(len(box.reads)))
    lines += slot_lines("out", box.writes, range(len(box.writes)))
    if box.node and box.kind == "op":
        lines += _parameters(box.node)
    return "\n".join(clip(line, 2000) for line in lines if line)


def slot_lines(side: str, wires: list[Wire], slots: Sequence[int]) -> list[str]:
    return [
        " → ".join([f"{side} {slot}: {wires[slot]}", *wires[slot].results[:3]])
        if slot >= 0
        else f"… {-slot:,} more"
        for slot in abridge(slots, 24, lambda more: -more)
    ]


@functools.lru_cache(maxsize=256)
def wrap(text: str, width: int, most: int) -> list[str]:
    return textwrap.wrap(printable(text), width, max_lines=most, placeholder=" …")


def _title(box: Box) -> str:
    if box.node and box.node.op == "scan":
        return f"scan x{box.node.params['length']}"
    return box.title


def _backend(region: Box) -> str:
    """Nothing if the region is named after its backend, as the partitioner's are."""
    name = region.backend or ""
    return "" if region.title.startswith(name) else f"{name}: "


def _slot_counts(box: Box) -> str:
    return f"{len(box.reads):,} in, {len(box.writes):,} out"


def _brief(path: str) -> str:
    """The last keys of a long path in a pytree."""
    if len(path) <= 24:
        return path
    starts = [key.start() for key in re.finditer(r"(?<=\])\[|\.(?=\w)", path)]
    fitting = [start for start in starts if len(path) - start <= 24] or starts[-1:]
    return "…" + path[fitting[0] :] if fitting else path


def _few(style: str, texts: list[str]) -> list[Line]:
    return [Line(style, text) for text in abridge(texts, 4, "… {:,} more".format)]


def _parameters(node: Node) -> list[str]:
    """Those that are set, but for functions and bodies, whose text is long or holds an address."""
    lines = [f"op: {node.op}"]
    for key, value in node.params.items():
        if value is None or isinstance(value, Jaxpr | ClosedJaxpr):
            continue
        plain = isinstance(value, str | int | float | tuple) and "jaxpr" not in key
        if plain or "dtype" in key:
            lines.append(clip(f"{key}: {value}", 200))
    return lines
