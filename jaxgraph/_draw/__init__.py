"""Pictures of a graph: `build` makes boxes, `layout` places them, `svg` and `page` write them."""

from .drawing import Drawing, draw

__all__ = ["Drawing", "draw"]
