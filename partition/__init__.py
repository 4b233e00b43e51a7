"""Split a graph into regions and hand them to backends."""

from ._backend import Backend, Decline
from ._select import by_attr, by_groups, by_op, by_pattern
from ._split import split

__all__ = ["Backend", "Decline", "by_attr", "by_groups", "by_op", "by_pattern", "split"]
