"""The table from a primitive's name to the rule that builds it in the engine."""

from . import arithmetic, functions, linear, lookups, pooling, reductions, shapes
from .rule import EngineRule, Site

RULES: dict[str, EngineRule] = {
    **arithmetic.RULES,
    **functions.RULES,
    **linear.RULES,
    **lookups.RULES,
    **pooling.RULES,
    **reductions.RULES,
    **shapes.RULES,
}

__all__ = ["RULES", "EngineRule", "Site", "functions", "linear"]
