"""Whether a candidate's results agree with XLA's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxgraph._analysis.samples import is_inexact
from jaxgraph._errors import MismatchError
from jaxgraph._verify import verify

_EXACT_RTOL, _ROUNDED_RTOL = 1e-4, 2e-2
# A gradient that should be zero is rounding noise, up to this share of the largest result.
_NOISE_FLOOR = 1e-3


def compare(
    expected: Sequence[Any], actual: Sequence[Any], *, is_exact: bool, has_gradients: bool
) -> None:
    """Raises `MismatchError`."""
    if not has_gradients:
        verify(lambda: expected, lambda: actual, rtol=None if is_exact else _ROUNDED_RTOL)
        return
    # Rounding flips the few ReLUs that are that near to zero, and each flip changes some entries
    # of a gradient completely. So only the norm of the gap is small: the root of the rounding.
    rtol = math.sqrt(_EXACT_RTOL if is_exact else _ROUNDED_RTOL)
    floor = _NOISE_FLOOR * max((_norm(x) for x in expected if is_inexact(x)), default=0.0)
    for position, (wanted, given) in enumerate(zip(expected, actual, strict=True)):
        if not is_inexact(wanted):
            compare([wanted], [given], is_exact=True, has_gradients=False)
            continue
        wanted, given = np.asarray(wanted), np.asarray(given)
        with np.errstate(invalid="ignore"):
            gaps = np.where(wanted == given, 0, wanted - given)
        size = max(_norm(wanted), floor)
        if not np.isfinite(gaps).all() or _norm(gaps) > rtol * size:
            raise MismatchError(f"output[{position}] differs by more than {rtol:.2g} of its norm.")


def _norm(array: Any) -> float:
    sizes = np.abs(np.asarray(array)).astype(np.float64)
    return math.sqrt(np.square(sizes[np.isfinite(sizes)]).sum())
