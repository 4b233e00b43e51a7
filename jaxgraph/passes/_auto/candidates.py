"""The lists of backends that are worth trying on a graph."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxgraph._core import Graph
from jaxgraph.partition import split

_OPENVINO_BF16 = "openvino in bf16"
_OPTIONS: dict[str, dict[str, Any]] = {
    # Each candidate is checked as a whole.
    "openvino": {"check": False},
    _OPENVINO_BF16: {"precision": "bf16", "check": False},
    "attention": {"take_short": False},  # A short one would only race against itself.
}
# In order of preference, for ties. OpenVINO picks its own layout, but holds all of attention's
# weights at once.
_REWRITES = (("attention",), ("channels_last",), ("attention", "channels_last"))
_EXACT = (*_REWRITES, ("openvino",), ("attention", "openvino"))
_ROUNDED = (
    ("bfloat16",),
    *((*rewrites, "bfloat16") for rewrites in _REWRITES),
    (_OPENVINO_BF16,),
    ("attention", _OPENVINO_BF16),
)


class Candidate(NamedTuple):
    name: str
    graph: Graph
    is_exact: bool


def candidates(
    graph: Graph, *, allow_bf16: bool, for_grad: bool, remarks: list[str]
) -> Iterator[Candidate]:
    """Those in which every backend changes something. `remarks` gets the reason for the rest."""
    made: dict[tuple[str, ...], Graph | None] = {(): graph}
    for steps in (*_EXACT, *(_ROUNDED if allow_bf16 else ())):
        name, *_ = steps[-1].split()
        before = made.get(steps[:-1])
        # The derivative of an OpenVINO region is XLA's.
        if before is None or (for_grad and name == "openvino"):
            continue
        label = " + ".join(steps)
        try:
            after = split(name, True, **_OPTIONS.get(steps[-1], {}))(before)
        except ModuleNotFoundError:
            remarks += [f"{label} is not installed"] if steps == (name,) else []
        except Exception as error:  # XLA alone is always there to fall back on.
            remarks.append(f"{label} failed ({summary(error)})")
        else:
            if after.nodes != before.nodes:
                made[steps] = after
                yield Candidate(label, after, steps in _EXACT)
            elif steps == (name,):
                remarks.append(f"{label} has nothing to take")


def summary(error: Exception) -> str:
    first_line, *_ = str(error).splitlines() or [""]
    return f"{type(error).__name__}: {first_line[:200]}"
