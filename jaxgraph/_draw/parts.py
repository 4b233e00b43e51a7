"""The SVG of each part of a picture, drawn at the origin."""

from collections import Counter
from collections.abc import Mapping

from jaxgraph._core import Graph
from jaxgraph._core.report import count
from jaxgraph._display import clip, columns, markup

from .boxes import Box
from .cards import CELL, LINE, Card, Line, details_of, heading_of, slot_lines, wrap
from .graphviz import Shape
from .heat import Heat
from .layout import SLOT, port_text, port_width

Colours = Mapping[str, str]


def closed_box(box: Box, card: Card, shape: Shape, colours: Colours) -> str:
    inset = SLOT / 2 if box.has_slots else 0
    width, height = shape.width, shape.height - 2 * inset
    radius = min(height / 2, 14) if box.kind in ("input", "output") else 5
    size = f'y="{inset:g}" width="{width:g}" height="{height:g}" rx="{radius:g}"'
    style = " noted" if box.notes else " owned" if box.backend is not None else ""
    parts = [f'<rect class="card{style}" {size}/>']
    if box.is_group:
        parts += [f'<rect class="{frame_style(box)}" {size}/>']
    if box.share:
        parts.append(_heat(box.share, size))
    if box.kind in ("scope", "loop"):
        parts += _shares(box, width, inset + height - 6, colours)
    parts.append(text(card, 2 * inset))
    for side, xs, y in (("in", shape.tops, 0), ("out", shape.bottoms, shape.height - SLOT)):
        parts += [at(x, y, slot) for x, slot in zip(xs, slots(box, side), strict=True)]
    return f"<g{colour(box, colours)}>{tooltip(details_of(box))}{''.join(parts)}</g>"


def _heat(share: float, place: str) -> str:
    """By the square root, so that one layer among many still shows."""
    return f'<rect class="heat" fill-opacity="{0.6 * min(share, 1) ** 0.5:.3f}" {place}/>'


def heading(group: Box) -> str:
    return f"<g>{tooltip(details_of(group))}{text(heading_of(group), SLOT / 2)}</g>"


def frame_style(group: Box) -> str:
    return {"region": "tint", "loop": "wash dashed"}.get(group.kind, "wash")


def colour(box: Box, colours: Colours) -> str:
    return "" if box.backend is None else f' color="{colours[box.backend]}"'


def slots(box: Box, side: str) -> list[str]:
    """One for each port on the side "in" or "out". A scope's ports are not marked."""
    wires, ports = (box.reads, box.inlets) if side == "in" else (box.writes, box.outlets)
    marks = []
    for port in ports if box.has_slots else ():
        width, style = port_width(port), "slot" if port.is_wired else "slot hollow"
        about = "\n".join(clip(line, 200) for line in slot_lines(side, wires, port.slots))
        marks.append(
            f'{tooltip(about)}<rect class="{style}" x="{-width / 2:g}" width="{width}" '
            f'height="{SLOT}" rx="3"/><text class="number" y="10.5">{port_text(port)}</text>'
        )
    return marks


def caption(graph: Graph, root: Box, colours: Colours, heat: Heat | None) -> tuple[str, Shape]:
    """The key to the colours, and the notes that belong to no node."""
    sizes = _sizes_by_backend(root)
    parts, width, y = [], 0.0, 0
    for name, value in list(colours.items())[:12]:
        words = f"{clip(name, 40) or 'no backend'}: {count(sizes[name], 'op')}"
        swatch = f'<rect x="14" y="{y + 12}" width="10" height="10" rx="2" fill="{value}"/>'
        parts.append(f'{swatch}<text x="30" y="{y + 20.5}">{markup(words)}</text>')
        width, y = max(width, 44 + columns(words) * CELL), y + 16
    if heat:
        for step, share in enumerate((0.01, 0.1, 0.4, 1)):
            parts.append(_heat(share, f'x="{14 + 10 * step}" y="{y + 12}" width="10" height="10"'))
        words = f"share of {heat.label}, of {heat.spell(heat.total)} in all"
        parts.append(f'<text x="60" y="{y + 20.5}">{markup(words)}</text>')
        width, y = max(width, 74 + columns(words) * CELL), y + 16
    notes = loose_notes(graph, root)
    lines = [line for note in notes[:3] for line in wrap(note, 72, 3)]
    for line in lines + [f"… and {count(len(notes) - 3, 'more note')}"] * (len(notes) > 3):
        parts.append(f'<text class="note" x="14" y="{y + 21}">{markup(line)}</text>')
        width, y = max(width, 28 + columns(line) * CELL), y + LINE
    return "".join(parts), Shape(width, y + 8 if y else 0)


def loose_notes(graph: Graph, root: Box) -> list[str]:
    drawn = {box.node._lineage for box in root.walk() if box.node}
    loose = (note for note in graph.notes if not (note.node and note.node._lineage in drawn))
    return list(dict.fromkeys(map(str, loose)))


def text(card: Card, top: float) -> str:
    lines = [Line("title", card.title), *card.lines]
    return "".join(
        f'<text class="{style}" x="10" y="{top + 17 + LINE * row + (row > 0):g}">'
        f"{markup(words)}</text>"
        for row, (style, words) in enumerate(lines)
    )


def tooltip(words: str) -> str:
    return f"<title>{markup(words)}</title>"


def at(x: float, y: float, content: str) -> str:
    return f'<g transform="translate({x:.1f} {y:.1f})">{content}</g>'


def _shares(box: Box, width: float, y: float, colours: Colours) -> list[str]:
    """A bar that shows how many of a closed group's operations each backend has."""
    bars, x = [], 8.0
    for name, size in _sizes_by_backend(box).items():
        length = (width - 16) * size / box.ops.total()
        place = f'x="{x:.1f}" y="{y:g}" width="{length:.1f}" height="3"'
        bars.append(f'<rect {place} fill="{colours[name]}"/>')
        x += length
    return bars


def _sizes_by_backend(box: Box) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for (_, backend), size in box.ops.items():
        if backend is not None:
            sizes[backend] += size
    return sizes
