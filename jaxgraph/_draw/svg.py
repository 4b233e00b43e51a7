"""A picture that stands still. page.js composes the same parts in the same way."""

from collections.abc import Collection

from jaxgraph._core import Graph
from jaxgraph._display import markup

from . import parts
from .boxes import Box
from .heat import Heat
from .layout import SLOT, Layout, Layouts
from .palette import colours_for, picture_style
from .routes import Route, outline
from .wiring import BOUNDARY, Edge, End

ARROW_LENGTH = 6
CORNER = 12
"""How near to the side of a box an edge may attach."""
ARROW = (
    '<defs><marker id="jg-arrow" viewBox="0 0 8 8" refX="7" refY="4" markerWidth="6" '
    'markerHeight="6" orient="auto"><path class="arrow" d="M0 .5L8 4L0 7.5z"/></marker></defs>'
)


class Picture:
    def __init__(
        self, graph: Graph, layouts: Layouts, open_groups: Collection[Box], heat: Heat | None
    ) -> None:
        self.root = root = layouts.root
        self.layouts = layouts
        self.showing: dict[Box, Layout] = self.layouts.opened(root, open_groups)
        self.colours = colours_for(b.backend for b in root.walk() if b.backend is not None)
        self.caption, self.caption_shape = parts.caption(graph, root, self.colours, heat)

    def svg(self, *, styled: bool = True) -> str:
        graph, caption = self.showing[self.root].shape, self.caption_shape
        width, height = round(max(graph.width, caption.width)), round(graph.height + caption.height)
        style = f"<style>{picture_style()}</style>" if styled else ""
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" class="jg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}">{style}{ARROW}'
            f'<rect class="paper" width="{width}" height="{height}" rx="6"/>{self.caption}\n'
            f"{parts.at((width - graph.width) / 2, caption.height, self._contents(self.root))}"
            "</svg>\n"
        )

    def closed(self, box: Box) -> str:
        card, shape = self.layouts.cards[box], self.layouts.closed[box]
        return parts.closed_box(box, card, shape, self.colours)

    def _open(self, group: Box) -> str:
        shape = self.showing[group].shape
        size = f'y="{SLOT / 2:g}" width="{shape.width:.1f}" height="{shape.height - SLOT:.1f}"'
        sides = (("in", shape.tops, 0), ("out", shape.bottoms, shape.height - SLOT))
        slots = "".join(
            parts.at(x, y, slot)
            for side, xs, y in sides
            for x, slot in zip(xs, parts.slots(group, side), strict=False)
        )
        frame = f'<rect class="{parts.frame_style(group)}" {size} rx="8"/>'
        inside = f"{frame}{self._contents(group)}{parts.heading(group)}{slots}"
        return f"<g{parts.colour(group, self.colours)}>{inside}</g>"

    def _contents(self, group: Box) -> str:
        layout = self.showing[group]
        edges = zip(self.layouts.edges[group], layout.routes, strict=True)
        lines = [self._edge(group, edge, route) for edge, route in edges]
        for child, rect in zip(group.children, layout.children, strict=True):
            content = self._open(child) if child in self.showing else self.closed(child)
            lines.append(parts.at(rect.x, rect.y, content))
        return "\n".join(lines)

    def _edge(self, group: Box, edge: Edge, route: Route | None) -> str:
        layout = self.showing[group]
        drops = [
            self._drop(group, edge.tail, route and route.start, leaves=True),
            *((x, *layout.rows[row]) for row, x in (route.passes if route else ())),
            self._drop(group, edge.head, route and route.end, leaves=False),
        ]
        target = group if edge.head.child == BOUNDARY else group.children[edge.head.child]
        goes_on = target in self.showing and (target is group or not target.has_slots)
        arrow = "" if goes_on else ' marker-end="url(#jg-arrow)"'
        style, point = ("edge", route.label) if route else ("edge faint", None)
        course, lift = outline(drops, point)
        path = f'<path class="{style}" d="{course}"{arrow}>'
        label = ""
        if point:
            place = f'x="{point[0] + 6:.1f}" y="{point[1] + 3 - lift:.1f}"'
            label = f'<text class="label" {place}>{markup(edge.text)}</text>'
        return f"{path}{parts.tooltip(edge.text)}</path>{label}"

    def _drop(
        self, group: Box, end: End, x: float | None, *, leaves: bool
    ) -> tuple[float, float, float]:
        """The upright piece (x, top, bottom) at one end of an edge."""
        layout = self.showing[group]
        if end.child == BOUNDARY:
            _, height, tops, bottoms, _ = layout.shape
            return (
                (tops[end.port], 0, SLOT) if leaves else (bottoms[end.port], height - SLOT, height)
            )
        child, rect = group.children[end.child], layout.children[end.child]
        shape = self.showing[child].shape if child in self.showing else self.layouts.closed[child]
        if ports := shape.bottoms if leaves else shape.tops:
            x = rect.x + ports[end.port]
        elif x is None:
            x = rect.x + rect.width / 2
        else:
            x = min(max(x, rect.x + CORNER), rect.x + rect.width - CORNER)
        row = layout.rows[rect.row]
        return (
            (x, rect.y + rect.height, row.bottom) if leaves else (x, row.top - ARROW_LENGTH, rect.y)
        )
