"""Operations that work in any JAX program."""

from ._corner import bottom_right_pool, center_pool, corner_pool, top_left_pool

__all__ = ["bottom_right_pool", "center_pool", "corner_pool", "top_left_pool"]
