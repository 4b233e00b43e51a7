"""The course of an edge: straight down through each row of boxes, and curved between rows.

Graphviz chooses where an edge passes each row. Keeping only that lets the page make a row taller
or wider without an edge running through a box. page.js has the twin of `outline`.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from .graphviz import ROW_GAP, Point, Polyline


class Row(NamedTuple):
    top: float
    bottom: float


class Route(NamedTuple):
    start: float
    """Its x where it leaves its tail."""
    passes: list[tuple[int, float]]
    """Each row between its ends, and its x there."""
    end: float
    label: Point | None
    """The point on the edge that its label stands right of."""


def follow(line: Polyline, rows: Sequence[Row], first: int, last: int, is_labelled: bool) -> Route:
    """The route of a line from the row `first` to the row `last`."""
    points = line.points

    def x_at(y: float) -> float:
        index = bisect.bisect(points, y, 1, len(points) - 1, key=lambda point: point[1])
        (x0, y0), (x1, y1) = points[index - 1 : index + 1]
        return round(x0 + (x1 - x0) * (y - y0) / (y1 - y0)) if y1 > y0 else x0

    passes = [(row, x_at((rows[row].top + rows[row].bottom) / 2)) for row in range(first + 1, last)]
    label = line.label
    if is_labelled and not label:  # no room was kept for it
        below = (rows[first + 1].top if first + 1 < len(rows) else points[-1][1]) - ROW_GAP / 2
        label = x_at(below), below
    for row, x in passes:
        if label and rows[row].top <= label[1] <= rows[row].bottom:
            label = x, label[1]
    return Route(points[0][0], passes, points[-1][0], label)


def outline(drops: Sequence[tuple[float, float, float]], label: Point | None) -> tuple[str, int]:
    """An SVG path along upright pieces (x, top, bottom), and through the label's point.

    Also how far to lift the label, so that a slanted edge misses it.
    """
    lift = 0
    x, top, bottom = drops[0]
    path = f"M{x:.1f} {top:.1f}V{bottom:.1f}"
    for (x0, _, y0), (x1, y1, bottom) in itertools.pairwise(drops):
        if label and y0 < label[1] < y1:
            x, y = label
            before, after = x - x0, x1 - x
            lean = min(before, after, key=abs) / 2 if before * after > 0 else 0
            lift = 0 if abs(lean) < 10 else 6 if lean > 0 else -6
            reach = min(y - y0, y1 - y) / (4 if lift else 2)
            path += _curve(x0, (y0 + y) / 2, x - lean, y - reach, x, y)
            path += _curve(x + lean, y + reach, x1, (y + y1) / 2, x1, y1)
        else:
            path += _curve(x0, (y0 + y1) / 2, x1, (y0 + y1) / 2, x1, y1)
        path += f"V{bottom:.1f}"
    return path, lift


def _curve(*numbers: float) -> str:
    return "C" + " ".join(f"{number:.1f}" for number in numbers)
