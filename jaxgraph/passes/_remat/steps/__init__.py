"""Recomputation in a graph that holds its backward pass already, such as a train step."""

from .fit import Fitter, with_marks, with_square_root
from .phases import is_differentiated

__all__ = ["Fitter", "is_differentiated", "with_marks", "with_square_root"]
