"""The table from a primitive's name to the rule that builds it in the engine."""

from . import arithmetic, functions, fused, linear, lookups, pooling, reductions, shapes
from .rule import Rule, Site

RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **functions.RULES,
    **linear.RULES,
    **lookups.RULES,
    **pooling.RULES,
    **reductions.RULES,
    **shapes.RULES,
}

__all__ = ["RULES", "Rule", "Site", "fused"]
