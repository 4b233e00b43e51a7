"""A RowSparse in words, and as a table of its slots.

These take its leaves, which a `jax.tree.map` may have turned into anything.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxgraph._display import abridge

from .seal import unseal

HEADER = ("row", "values")


def describe(values: Any, sealed: Any, shape: tuple[int, ...]) -> str:
    if not isinstance(values, jax.Array) or values.ndim < len(shape):
        return f"RowSparse(shape={shape}, values={values!r})"
    parts = [f"{values.dtype}{list(shape)}", f"capacity={values.shape[-len(shape)]}"]
    if stacked := values.shape[: -len(shape)]:
        parts.append(f"stacked={stacked}")
    elif sealed is None:
        parts.append("rows=all")
    elif isinstance(sealed, jax.Array) and not isinstance(sealed, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            stored = np.asarray(unseal(sealed))
        stored = stored[stored != shape[0]]
        parts.append(
            "rows=" + np.array2string(stored, separator=", ", threshold=8, formatter={"int": str})
        )
    return f"RowSparse({', '.join(parts)})"


def slot_lines(values: Any, sealed: Any, shape: tuple[int, ...]) -> list[Sequence[str]]:
    """The first and last slots in use. None, unless this is one array whose values are at hand."""
    leaves = [values] if sealed is None else [values, sealed]
    if not all(map(_is_at_hand, leaves)) or values.ndim != len(shape):
        return []
    with jax.ensure_compile_time_eval():
        ids = np.arange(shape[0]) if sealed is None else np.asarray(unseal(sealed))
        slots = abridge(np.flatnonzero(ids != shape[0]).tolist(), 10, lambda n: -n)
        return [
            (str(ids[slot]), _numbers(values[slot])) if slot >= 0 else (f"... {-slot:,} more",)
            for slot in slots
        ]


def _is_at_hand(leaf: object) -> bool:
    if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
        return False
    return not leaf.is_deleted() and leaf.is_fully_addressable


def _numbers(row: jax.Array) -> str:
    numbers = abridge(np.asarray(row).ravel().tolist(), 6, lambda _: "...")
    return " ".join(
        f"{x:>10.4g}" if isinstance(x, float | complex) else f"{x:>10}" for x in numbers
    )
