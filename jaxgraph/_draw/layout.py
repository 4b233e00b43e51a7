"""Where the children of a group go. Each group is laid out alone, so time grows with size."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jaxgraph._display import columns

from . import graphviz
from .boxes import Box, Port
from .cards import CELL, Card, card_of, heading_of
from .graphviz import Link, Placement, Point, Polyline, Shape
from .routes import Route, Row, follow
from .wiring import BOUNDARY, Edge, End, connect

SLOT = 14
"""The height of a slot. A group's frame runs through the middle of its slots."""
PADDING = 14

# Graphviz slows sharply with the rows that edges skip, and with labels. So a group may skip only
# so many rows, and once a drawing has used up its effort, groups unlike all before get a cheaper
# layout. Effort is counted and not timed, so that a graph always gives the same picture.
_SKIPS, _CHEAP_SKIPS = 150, 6
_EFFORT = 5_000


class Rect(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    row: int


class Layout(NamedTuple):
    shape: Shape
    children: list[Rect]
    rows: list[Row]
    routes: list[Route | None]
    """One for each edge; None for one that is drawn straight, behind the boxes."""


class Layouts:
    """The shapes and layouts of one drawing, each worked out once."""

    def __init__(self, root: Box) -> None:
        self.root = root
        self.cards: dict[Box, Card] = {box: card_of(box) for box in root.walk()}
        self.edges: dict[Box, list[Edge]] = {b: connect(b) for b in root.walk() if b.is_group}
        self.closed = {box: _closed(box, card) for box, card in self.cards.items()}
        self._effort_left = _EFFORT
        self._placements: dict[object, Placement] = {}
        self._layouts: dict[tuple[Box, tuple[Shape, ...]], Layout] = {}

    def opened(self, root: Box, open_groups: Collection[Box]) -> dict[Box, Layout]:
        """The layouts of `root` and of the open groups that show in it."""
        showing = [root]
        for group in showing:
            showing += [child for child in group.children if child in open_groups]
        done: dict[Box, Layout] = {}
        for group in reversed(showing):
            shapes = tuple(done[c].shape if c in done else self.closed[c] for c in group.children)
            if (group, shapes) not in self._layouts:
                self._layouts[group, shapes] = self._lay_out(group, shapes)
            done[group] = self._layouts[group, shapes]
        return done

    def _lay_out(self, group: Box, children: tuple[Shape, ...]) -> Layout:
        entries = [Shape(port_width(p), SLOT, rank="source") for p in group.inlets]
        exits = [Shape(port_width(p), SLOT, rank="sink") for p in group.outlets]
        first_entry, first_exit = len(children), len(children) + len(entries)

        def link(edge: Edge, with_label: bool) -> Link:
            tail, head = edge.tail, edge.head
            return Link(
                first_entry + tail.port if tail.child == BOUNDARY else tail.child,
                tail.port,
                first_exit + head.port if head.child == BOUNDARY else head.child,
                head.port,
                math.ceil(columns(edge.text) * CELL / 12) * 12 + 8 if with_label else 0,
            )

        edges, shapes = self.edges[group], (*children, *entries, *exits)
        costs = _routing_costs(edges)
        for allowance in (_SKIPS, _CHEAP_SKIPS):
            routed = sorted(index for index, total in costs if total <= allowance)
            links = [link(edges[i], edges[i].is_labelled and allowance == _SKIPS) for i in routed]
            question = shapes, tuple(links), group.has_slots
            if question in self._placements or self._effort_left > 0:
                break
        if question not in self._placements:
            self._placements[question] = graphviz.place(*question)
            size = len(routed) + min(costs[-1][1] if costs else 0, allowance)
            self._effort_left -= size + size**2 // 100
        placed = self._placements[question]

        left, top, least_width = float(PADDING), float(PADDING), 0.0
        if group is not self.root:
            left, top, least_width = _clear_of(heading_of(group), placed, children, entries)
        width = max(left + placed.width + PADDING, least_width)
        height = top + placed.height + (0 if exits else PADDING + SLOT / 2)
        rects, rows = _in_rows(children, [(x + left, y + top) for x, y in placed.centres])

        routes: list[Route | None] = [None] * len(edges)
        for index, (points, label) in zip(routed, placed.lines, strict=True):
            tail, head = edges[index].tail.child, edges[index].head.child
            first = -1 if tail == BOUNDARY else rects[tail].row
            last = len(rows) if head == BOUNDARY else rects[head].row
            if points:
                moved = [(x + left, y + top) for x, y in points]
                line = Polyline(moved, label and (label[0] + left, label[1] + top))
                routes[index] = follow(line, rows, first, last, edges[index].is_labelled)
        xs = tuple(x + left for x, _ in placed.centres)
        shape = Shape(width, height, xs[first_entry:first_exit], xs[first_exit:])
        return Layout(shape, rects, rows, routes)


def port_width(port: Port) -> int:
    return max(SLOT, round(len(port_text(port)) * CELL) + 6)


def port_text(port: Port) -> str:
    return str(port.slots[0]) if len(port.slots) == 1 else f"{len(port.slots):,} slots"


def _closed(box: Box, card: Card) -> Shape:
    width = math.ceil(card.width / 8) * 8  # so that more groups are alike
    if not box.has_slots:
        return Shape(width, card.height + 4 * box.is_group)
    sides = box.inlets, box.outlets
    width = max(width, *(len(s) * (max(map(port_width, s), default=0) + 8) for s in sides))
    tops, bottoms = (tuple(round(width * (i + 0.5) / len(s)) for i in range(len(s))) for s in sides)
    return Shape(width, card.height + 2 * SLOT, tops, bottoms)


def _clear_of(
    heading: Card, placed: Placement, children: Sequence[Shape], entries: Sequence[Shape]
) -> tuple[float, float, float]:
    """How far right and down the contents move to leave the heading its corner, and its width."""
    ports = zip(placed.centres[len(children) :], entries, strict=False)
    left = max([PADDING, *(heading.width - x + port.width / 2 for (x, _), port in ports)])
    tops = (y - child.height / 2 for (_, y), child in zip(placed.centres, children, strict=False))
    return left, max(0, SLOT / 2 + heading.height + 4 - min(tops, default=0)), heading.width


def _in_rows(shapes: Sequence[Shape], centres: list[Point]) -> tuple[list[Rect], list[Row]]:
    rows: list[Row] = []
    rects = {}
    for index in sorted(range(len(shapes)), key=lambda index: centres[index][1]):
        (x, y), (width, height, *_) = centres[index], shapes[index]
        top, bottom = y - height / 2, y + height / 2
        if rows and top < rows[-1].bottom:
            rows[-1] = Row(min(top, rows[-1].top), max(bottom, rows[-1].bottom))
        else:
            rows.append(Row(top, bottom))
        rects[index] = Rect(x - width / 2, top, width, height, len(rows) - 1)
    return [rects[index] for index in range(len(shapes))], rows


def _routing_costs(edges: list[Edge]) -> list[tuple[int, int]]:
    """The edges by index, cheapest first, with a running total of the rows that they span.

    The edge that sets a box's row is free, since the box cannot be placed without it.
    """
    rows: dict[int, int] = {}

    def row(end: End) -> int:
        return 0 if end.child == BOUNDARY else rows.get(end.child, 1)

    setters: dict[int, int] = {}
    for index, edge in enumerate(edges):
        if row(edge.tail) + 1 > rows.get(edge.head.child, 0):
            rows[edge.head.child], setters[edge.head.child] = row(edge.tail) + 1, index
    kept = set(setters.values())
    lengths = sorted(
        (0 if index in kept else rows[edge.head.child] - row(edge.tail), index)
        for index, edge in enumerate(edges)
    )
    totals = itertools.accumulate(length for length, _ in lengths)
    return [(index, total) for (_, index), total in zip(lengths, totals, strict=True)]
