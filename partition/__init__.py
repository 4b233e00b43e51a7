"""Split a graph into regions and hand them to backends."""
