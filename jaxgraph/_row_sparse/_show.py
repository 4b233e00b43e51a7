"""A RowSparse as a table of its slots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxgraph._display import abridge, html_table, text_table

if TYPE_CHECKING:
    from ._array import RowSparse

_HEADER = ("row", "values")


def as_text(array: RowSparse) -> str:
    rows = _rows(array)
    return repr(array) + ("\n" + text_table([_HEADER, *rows]) if rows else "")


def as_html(array: RowSparse) -> str:
    return html_table(repr(array), _HEADER, _rows(array))


def _rows(array: RowSparse) -> list[Sequence[str]]:
    """The first and last slots in use. None, unless this is one array whose values are at hand."""
    leaves = [array._values] if array._is_full else [array._values, array._ids]
    if not all(map(_is_at_hand, leaves)) or array._values.ndim != array.ndim:
        return []
    with jax.ensure_compile_time_eval():
        ids = np.asarray(array.indices)
        slots = abridge(np.flatnonzero(ids != array.shape[0]).tolist(), 10, lambda n: -n)
        return [
            (str(ids[slot]), _numbers(array.values[slot]))
            if slot >= 0
            else (f"... {-slot:,} more",)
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
