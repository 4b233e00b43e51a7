"""Finding traced patterns in a graph, and rewriting them."""

from .match import Match
from .matcher import Matcher
from .pattern import Pattern, reach
from .rewrite import Rule, rewrite
from .space import SearchSpace

__all__ = ["Match", "Matcher", "Pattern", "Rule", "SearchSpace", "reach", "rewrite"]
