"""What a rule is, and what it is told."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxgraph._core import Node

from ..library import Tensor, op
from .tensors import constant, scalar_like


@dataclass
class Site:
    """One use of a rule."""

    params: Mapping[str, Any]
    # Of the first output. A rule may return size one along an axis where that only repeats.
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # Its dtype in JAX, which the engine may hold in a wider one.
    narrow_dtype: np.dtype[Any]
    # For each operand, its value if that is known.
    constants: Sequence[NDArray[Any] | None]
    # Whether the result is sure to be finite. It starts from the operands; a rule may change it.
    finite: bool
    # Sends a call to XLA if this tensor is not finite.
    watch: Callable[[Tensor], None]
    precision: str
    # What rules have built that others in the region may use again.
    shared: dict[Hashable, Any]
    # Which operand of a matmul, if any, is a large input that must not be copied.
    cache_side: int | None = None
    # For a layer in int8, its frozen operand. That is laid out for the engine already, so this is
    # the shape that it has in JAX.
    weights_shape: tuple[int, ...] | None = None

    def require(self, condition: Tensor) -> None:
        """Send a call to XLA unless the condition holds everywhere."""
        self.watch(op.select(condition, constant(0, np.float32), constant(np.nan, np.float32)))

    def allow_mask(self, x: Tensor, row_axes: Sequence[int] | None = None) -> None:
        """Watch `x`, but let minus infinity through, unless it fills a row along these axes."""
        if not self.finite:
            masked = op.equal(x, scalar_like(x, -np.inf))
            self.watch(op.select(masked, scalar_like(x, 0), x))
            if row_axes is not None:
                full = op.reduce_logical_and(masked, constant(row_axes)) if row_axes else masked
                self.require(op.logical_not(full))
            self.finite = True

    def require_small(self, integers: Tensor) -> None:
        """For the integer kernels that work in float32."""
        limit = 2**23
        above, below = op.less(np.int32(-limit), integers), op.less(integers, np.int32(limit))
        self.require(op.logical_and(above, below))


@dataclass(frozen=True)
class EngineRule:
    build: Callable[..., Tensor | list[Tensor]]
    """`build(site, *operands)`."""
    kinds: str | None = "f"
    """The dtypes that it computes in: f, i and b. None if it only moves values."""
    elementwise: bool = False
    """It broadcasts its operands by itself."""
    exact: bool = False
    """It treats NaN and infinity as JAX does, so its operands need not be finite."""
    watch_small: bool = False
    """Watch an operand that it broadcasts, which costs less than watching the result later."""
    singular: bool = False
    """Finite operands can give a result that is not."""
    takes_any_order: bool = False
    """It can work on operands that still need a transpose, given parameters for that order."""
    obstacle: Callable[[Node], str | None] | None = None
    """Why a node with these parameters cannot be built."""


def direct(function: Callable[..., Tensor], kinds: str = "f", **traits: Any) -> EngineRule:
    """An elementwise rule that needs only its operands."""
    return EngineRule(
        lambda site, *operands: function(*operands), kinds, elementwise=True, **traits
    )
