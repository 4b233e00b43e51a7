"""One HTML file in which groups open and close, with nothing to fetch."""

import base64
import hashlib
import json
from importlib.resources import files
from typing import Any

from jaxgraph._core import Graph
from jaxgraph._core.listing import summary
from jaxgraph._display import abridge, clip, markup

from . import parts
from .boxes import Box
from .cards import CELL
from .graphviz import Shape
from .layout import PADDING, SLOT, Layout
from .palette import page_style
from .svg import ARROW, ARROW_LENGTH, CORNER, Picture

_PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<title>Graph: {summary}</title><style>{style}</style></head><body>
<header><b>{summary}</b>
<input id="find" type="search" placeholder="Find" aria-label="Find"><span id="found"></span>
<button id="more">Expand</button><button id="less">Collapse</button>
<button id="out" aria-label="Zoom out">&minus;</button>
<button id="in" aria-label="Zoom in">+</button>
<button id="fit">Fit</button></header>
<main id="view">{picture}</main>
<aside id="details">{help}</aside>
<script id="data" type="application/json">{data}</script>
<script>{script}</script></body></html>
"""
_SIZES = {"slot": SLOT, "corner": CORNER, "arrow": ARROW_LENGTH, "cell": CELL, "padding": PADDING}
_HELP = "Click a group to open or close it, and any box for its details."


def write_page(graph: Graph, picture: Picture) -> str:
    script, style = (
        files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("page.js", "page.css")
    )
    boxes = list(picture.root.walk())
    numbers = {box: number for number, box in enumerate(boxes)}
    data = {
        "boxes": [_box(box, picture, numbers) for box in boxes],
        "open": [numbers[group] for group in picture.showing],
        "caption": {"svg": ARROW + picture.caption, **_shape(picture.caption_shape)},
        "sizes": _SIZES,
    }
    notes = abridge(parts.loose_notes(graph, picture.root), 100, "… {:,} more".format)
    return _PAGE.format(
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        summary=summary(graph),
        style=page_style() + style,
        picture=picture.svg(styled=False),
        help=markup("\n\n".join([_HELP, *(clip(note, 2000) for note in notes)])),
        # User text is escaped by now, so every "<" opens a tag of ours, and none ends the script.
        data=json.dumps(data, separators=(",", ":")),
        script=script,
    )


def _box(box: Box, picture: Picture, numbers: dict[Box, int]) -> dict[str, Any]:
    layouts = picture.layouts
    data = {"svg": picture.closed(box), **_shape(layouts.closed[box])}
    if not box.is_group:
        return data
    # The page makes room in one of these for the children that the reader opens.
    choices = [layouts.opened(box, ())[box]]
    if picture.showing.get(box, choices[0]) is not choices[0]:
        choices.append(picture.showing[box])
    return data | {
        "children": [numbers[child] for child in box.children],
        "edges": [[*edge.tail, *edge.head, markup(edge.text)] for edge in layouts.edges[box]],
        "layouts": [_layout(layout) for layout in choices],
        "heading": parts.heading(box),
        "frame": parts.frame_style(box),
        "colour": parts.colour(box, picture.colours),
        "slots": [parts.slots(box, "in"), parts.slots(box, "out")] if box.has_slots else None,
    }


def _layout(layout: Layout) -> dict[str, Any]:
    geometry = {"rects": layout.children, "rows": layout.rows, "routes": layout.routes}
    return _shape(layout.shape) | geometry


def _shape(shape: Shape) -> dict[str, Any]:
    return {"size": (shape.width, shape.height), "ports": (shape.tops, shape.bottoms)}
