"""Runs regions on the CPU with OpenVINO. Built on jaxgraph's public API alone."""

from collections.abc import Callable
from typing import Any, Literal

from jaxgraph._core import Region

from ... import Backend, Decline
from .advice import advise
from .engine import Engine
from .support import select


def _review(region: Region, *, min_size: int = 1) -> bool | Decline:
    if len(region.nodes) < min_size:
        return Decline(f"its region has {len(region.nodes)} of min_size={min_size} nodes")
    types: list[Any] = [value.aval for value in (*region.inputs, *region.outputs)]
    if all(aval.shape == () and aval.dtype.kind in "ib" for aval in types):
        return Decline("its region only counts, which takes less time than calling the engine")
    return True


def _lower(
    region: Region, *, precision: Literal["f32", "bf16"] = "f32"
) -> Callable[..., Any] | Decline:
    try:
        return Engine(region, precision)
    except RuntimeError as error:  # how OpenVINO refuses a model
        return Decline(f"OpenVINO could not compile its region ({' '.join(str(error).split())})")


BACKEND = Backend(
    "openvino",
    passes=[Backend("openvino", select, review=_review, lower=_lower, platforms=["cpu"]), advise],
)
