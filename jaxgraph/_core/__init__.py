"""The one abstraction: a graph, its nodes, its regions and its notes."""

from .graph import Graph
from .node import Node, Note, Region
from .trace import trace

__all__ = ["Graph", "Node", "Note", "Region", "trace"]
