"""Recomputation: what the backward pass saves, where to cut, and the edits."""
