"""Tables whose rows are spread over a mesh of devices.

`placement` finds where each array lives, `shards` runs code on each device's rows, and `route`
carries rows and gradients between the devices that use them and those that own them.
"""

from .placement import MeshPlacement, automatic_values, find_placement, move
from .route import Route, find_route
from .shards import Shards

__all__ = [
    "MeshPlacement",
    "Route",
    "Shards",
    "automatic_values",
    "find_placement",
    "find_route",
    "move",
]
