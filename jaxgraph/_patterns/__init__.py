"""Finding traced patterns in a graph, and rewriting them."""

from .level import Level
from .match import Match
from .matcher import Matcher
from .pattern import Pattern
from .rewrite import Rule, rewrite

__all__ = ["Level", "Match", "Matcher", "Pattern", "Rule", "rewrite"]
