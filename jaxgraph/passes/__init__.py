"""Passes that act on attributes."""

from ._place import place, place_arguments
from ._remat.rematerialize import rematerialize

__all__ = ["place", "place_arguments", "rematerialize"]
