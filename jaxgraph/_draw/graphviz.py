"""Asking Graphviz where rectangles and edges go.

It is given sizes alone. No name reaches its parser, and no font affects its answer.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple

Point = tuple[float, float]

ROW_GAP = 30

# Graphviz keeps its state in globals, and refuses lengths above 65,535 points.
_ONE_AT_A_TIME = threading.Lock()
_LONGEST = 20_000


class Shape(NamedTuple):
    width: float
    height: float
    tops: tuple[float, ...] = ()
    """Where the ports on its top side are, from its left. Without any, edges attach anywhere."""
    bottoms: tuple[float, ...] = ()
    rank: str = ""
    """Holds it in the first row if "source", and in the last if "sink"."""


class Link(NamedTuple):
    tail: int
    tail_port: int
    head: int
    head_port: int
    label_width: float


class Polyline(NamedTuple):
    points: list[Point]
    """Its corners from tail to head; empty if no way was found."""
    label: Point | None
    """The middle of the label's left side."""


class Placement(NamedTuple):
    width: float
    height: float
    centres: list[Point]
    lines: list[Polyline]


def place(shapes: Sequence[Shape], links: Sequence[Link], keep_order: bool) -> Placement:
    """Lay out from top to bottom. `keep_order` holds the first and last rows in the order given."""
    import pygraphviz  # Loads many libraries, which a program that never draws does not need.

    extent = max(sum(s.width for s in shapes), max((s.height for s in shapes), default=0))
    scale = max(1.0, extent / _LONGEST)
    statements = [
        f"splines=polyline;nodesep={18 / 72:.3f};ranksep={ROW_GAP / 72:.3f}",
        'node[shape=box,fixedsize=true,label=""];edge[dir=none]',
        *(_node(index, shape, scale) for index, shape in enumerate(shapes)),
        *(_edge(index, link, shapes) for index, link in enumerate(links)),
    ]
    for rank in ("source", "sink"):
        row = [str(index) for index, shape in enumerate(shapes) if shape.rank == rank]
        if row:
            chain = "->".join(row) + "[style=invis]" if keep_order and row[1:] else ""
            statements.append(f"{{rank={rank};{chain or ';'.join(row)}}}")
    with _ONE_AT_A_TIME:
        graph = pygraphviz.AGraph(string="digraph{" + ";".join(statements) + "}")
        answer = graph.draw(format="plain", prog="dot").decode()
        graph.close()
    return _parse(answer, len(shapes), links, 72 * scale)


def _node(index: int, shape: Shape, scale: float) -> str:
    width, height = max(1, shape.width / scale), max(3, shape.height / scale)
    if _needs_table(shape):
        rows = [
            _row("n", [x / scale for x in shape.tops], width, 1),
            _row("", [], width, height - 2),
            _row("s", [x / scale for x in shape.bottoms], width, 1),
        ]
        table = _table("".join(f"<tr><td>{row}</td></tr>" for row in rows))
        return f"{index}[shape=plain,fixedsize=false,label=<{table}>]"
    return f"{index}[width={width / 72:.3f},height={height / 72:.3f}]"


def _needs_table(shape: Shape) -> bool:
    """A table is the only way to put a port anywhere but in the middle of a side. It is slow."""
    return any(x != shape.width / 2 for x in (*shape.tops, *shape.bottoms))


def _row(side: str, ports: list[float], width: float, height: float) -> str:
    """A row of empty cells, with one that is named at each port."""
    cells, used = [], 0
    for number, x in sorted(enumerate(ports), key=lambda port: port[1]):
        gap = max(1, round(x) - 1 - used)
        cells += [_cell(gap, height), _cell(2, height, f' port="{side}{number}"')]
        used += gap + 2
    return _table(f"<tr>{''.join(cells)}{_cell(max(1, width - used), height)}</tr>")


def _cell(width: float, height: float, more: str = "") -> str:
    return f'<td width="{round(width)}" height="{round(height)}"{more}></td>'


def _table(rows: str) -> str:
    return f'<table border="0" cellspacing="0" cellpadding="0">{rows}</table>'


def _edge(index: int, link: Link, shapes: Sequence[Shape]) -> str:
    def end(number: int, side: str, port: int) -> str:
        shape = shapes[number]
        if not (shape.tops if side == "n" else shape.bottoms):
            return str(number)
        return f"{number}:{side}{port}:{side}" if _needs_table(shape) else f"{number}:{side}"

    label = f",label=<{_table(f'<tr>{_cell(link.label_width, 12)}</tr>')}>"
    # The plain format reorders edges and drops their ids, but it keeps their colours.
    settings = f'color="#{index:06x}"{label if link.label_width else ""}'
    tail, head = end(link.tail, "s", link.tail_port), end(link.head, "n", link.head_port)
    return f"{tail}->{head}[{settings}]"


def _parse(answer: str, shapes: int, links: Sequence[Link], unit: float) -> Placement:
    first, *statements = (line.split() for line in answer.replace("\\\n", "").splitlines())
    width, height = float(first[2]) * unit, float(first[3]) * unit

    def point(words: list[str], at: int) -> Point:
        return round(float(words[at]) * unit), round(height - float(words[at + 1]) * unit)

    centres, lines = [(0.0, 0.0)] * shapes, [Polyline([], None)] * len(links)
    for words in statements:
        if words[0] == "node":
            centres[int(words[1])] = point(words, 2)
        elif words[0] == "edge" and words[-1].startswith("#"):
            index, end, label = int(words[-1][1:], 16), 4 + 2 * int(words[3]), None
            if len(words) > end + 2:
                x, y = point(words, -4)
                label = x - links[index].label_width / 2, y
            # Each straight piece comes as a cubic curve, with two points to skip.
            lines[index] = Polyline([point(words, at) for at in range(4, end, 6)], label)
    return Placement(round(width), round(height), centres, lines)
