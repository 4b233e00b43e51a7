"""Passes from graph to graph in plain JAX. Those that are used like backends have names there."""

from ._blockwise import blockwise
from ._mixed_precision import mixed_precision
from ._place import place, place_arguments
from ._remat.rematerialize import rematerialize

__all__ = ["blockwise", "mixed_precision", "place", "place_arguments", "rematerialize"]
