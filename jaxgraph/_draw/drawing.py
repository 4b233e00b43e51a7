"""`draw`, and the drawing that it returns."""

import html
import itertools
import os
from functools import cached_property
from pathlib import Path

from jaxgraph._analysis.module_paths import module_paths
from jaxgraph._analysis.tree import NodeTree
from jaxgraph._core import Graph
from jaxgraph._core.listing import summary
from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short

from .boxes import Box
from .build import build
from .heat import Heat, Profiled
from .layout import Layouts
from .page import write_page
from .svg import Picture

_BOXES_AT_FIRST = 40
_WIDEST_AT_FIRST = 1100


class Drawing:
    """A picture of a graph, made by `draw`. It shows in a notebook; elsewhere, `save` it."""

    def __init__(self, graph: Graph, root: Box, depth: int | None, heat: Heat | None) -> None:
        layouts = Layouts(root)
        self._graph = graph
        self._picture = Picture(graph, layouts, _open_at_first(layouts, depth), heat)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an `.svg` picture, or one self-contained `.html` page whose groups open."""
        fault = f"At {short(current_line())}, the drawing cannot be saved"
        if not isinstance(path, str | os.PathLike):
            raise GraphError(f"{fault} to a {type(path).__name__}. Give a path like 'graph.html'.")
        file = Path(os.path.expanduser(path))
        fault += f" as {str(file)!r}"
        suffix = file.suffix.lower()
        if suffix not in (".svg", ".html"):
            raise GraphError(
                f"{fault}: the name must end in .svg (a picture) or .html (a page whose groups "
                "open). For PNG or PDF, convert the SVG."
            )
        text = self._picture.svg() if suffix == ".svg" else self._page
        try:
            file.write_bytes(text.encode())
        except OSError as error:
            cure = "Choose a file that you can write."
            if isinstance(error, FileNotFoundError):
                cure = f"Create the folder {str(file.parent)!r} first."
            raise type(error)(error.errno, f"{fault}: {error.strerror}. {cure}") from None

    def __repr__(self) -> str:
        return f"<Drawing of {summary(self._graph)}; .save('graph.html') or '.svg' to see it>"

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and script apart from the notebook's.
        picture = self._picture
        needed = picture.showing[picture.root].shape.height + picture.caption_shape.height + 50
        style = f"width:100%;height:{min(max(needed, 320), 720):.0f}px;resize:vertical;"
        style += "box-sizing:border-box;border:1px solid #80889055;border-radius:6px"
        page = html.escape(self._page, quote=False).replace("'", "&#39;")
        return f"<div><iframe title='Graph' style='{style}' srcdoc='{page}'></iframe></div>"

    def _repr_svg_(self) -> str:
        return self._picture.svg()

    @cached_property
    def _page(self) -> str:
        return write_page(self._graph, self._picture)


def draw(graph: Graph | Profiled, *, depth: int | None = None, by: str | None = None) -> Drawing:
    """A picture of the graph, which shows in a notebook and has `.save("graph.html")` or `".svg"`.

    Regions, scopes and loops are groups. `depth` is how many levels of them are open at first; by
    default, as many as leave the picture small. A `jg.profile` is drawn as its graph, coloured `by`
    "time", "memory" or "flops"; by default, the first of those that it has.

    >>> draw(trace(jnp.sin, 1.0))
    <Drawing of 1 node, 0 regions, 0 notes; .save('graph.html') or '.svg' to see it>
    """
    if not isinstance(graph, Graph | Profiled):
        raise GraphError(
            f"{short(current_line())} passes a {type(graph).__name__} to draw, which takes a "
            "Graph or a profile. Get one from jg.trace(fn, *args), from a transformed function's "
            ".graph(*args), from jg.Graph.from_jaxpr(jaxpr), or from jg.profile(fn, *args)."
        )
    if depth is not None and (type(depth) is not int or depth < 0):
        raise GraphError(
            f"{short(current_line())} passes depth={depth!r} to draw. Give the number of levels "
            "to open, 0 or more, or leave it out."
        )
    heats = {} if isinstance(graph, Graph) else graph._heats
    if by is not None and not (isinstance(by, str) and by in heats):
        cure = "Only a profile has costs: draw jg.profile(fn, *args)."
        if heats:
            cure = f"Choose from {', '.join(map(repr, heats))}."
            cure += " For times, profile it on arrays." * ("time" not in heats)
        raise GraphError(f"{short(current_line())} passes by={by!r} to draw. {cure}")
    if isinstance(graph, Graph):
        tree = NodeTree(graph, with_dead_nodes=True)
        return Drawing(graph, build(tree, module_paths(tree), None), depth, None)
    heat = heats[by or next(iter(heats))]
    return Drawing(graph._tree.graph, build(graph._tree, graph._paths, heat), depth, heat)


def _open_at_first(layouts: Layouts, depth: int | None) -> set[Box]:
    """Opens tier by tier. Of a tier that is too big, the smallest regions and loops open."""
    opened: set[Box] = set()
    tier, room = [layouts.root], _BOXES_AT_FIRST - len(layouts.root.children)
    for _ in itertools.count() if depth is None else range(depth):
        tier = [box for group in tier for box in group.children if box.is_group]
        if depth is None:
            tier = _fitting(tier, room, layouts)
        if not tier:
            break
        opened.update(tier)
        room -= sum(len(group.children) for group in tier)
    return opened


def _fitting(tier: list[Box], room: int, layouts: Layouts) -> list[Box]:
    if sum(len(group.children) for group in tier) > room:
        bounded = sorted((box for box in tier if box.has_slots), key=lambda box: len(box.children))
        totals = itertools.accumulate(len(group.children) for group in bounded)
        tier = [group for group, total in zip(bounded, totals, strict=True) if total <= room]
    return [box for box in tier if layouts.opened(box, ())[box].shape.width <= _WIDEST_AT_FIRST]
