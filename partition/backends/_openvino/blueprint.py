"""A region's model as OpenVINO gets it, and all that a call needs to know about that model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from . import weights
from .constants import hide_constants
from .hazards import fence_hazards
from .int8_ops import fuse_epilogues, round_before_pooling
from .outline import Outline, SizePattern, outline
from .support import MAX_RANK
from .translate import Translation


class Blueprint(NamedTuple):
    """It holds only what `disk_cache` can keep."""

    inputs: Sequence[int]
    """The positions of the graph's inputs that are read."""
    windows: Sequence[tuple[int, int, Sequence[int]]]
    """For each parameter of the model: which of those it lies in, from where, and its shape."""
    hidden: Sequence[NDArray[Any]]
    """The constants that follow those parameters."""
    results: Sequence[tuple[Sequence[int], str]]
    """The shape and dtype of each."""
    outputs: Sequence[int | NDArray[Any]]
    """For each output of the graph, the position of a result, or a constant."""
    is_guarded: bool
    """Whether the model's last output must be finite for the rest to count."""
    int8_flops: tuple[int, int]
    """Those of layers that multiply in int8, and of layers with only their weights in it."""
    ranges: Sequence[tuple[Sequence[int], NDArray[Any]]]
    """The channel axes and bounds of the first and the last input that is rounded to int8. The
    model returns those inputs after its results."""
    outline: Outline

    @classmethod
    def restored(cls, stored: Sequence[Any]) -> "Blueprint":
        plain = cls(*stored)
        outline = Outline(*plain.outline)
        outline = outline._replace(
            pattern=SizePattern.restored(outline.pattern),
            constants=list(map(weights.interned, outline.constants)),
        )
        return plain._replace(hidden=list(map(weights.interned, plain.hidden)), outline=outline)


def draw_up(translation: Translation, precision: str) -> tuple[Blueprint, Any]:
    """The blueprint and the model. Raises `RuntimeError`, as OpenVINO does when it refuses one."""
    model = translation.model()
    if any(len(x.shape) > MAX_RANK for node in model.get_ops() for x in node.outputs()):
        raise RuntimeError(f"it needs an array of more than {MAX_RANK} axes on the way")
    fence_hazards(model)
    hidden = hide_constants(model, keep_order=precision == "f32")
    if translation.roundings:
        fuse_epilogues(model)
        round_before_pooling(model)
    blueprint = Blueprint(
        translation.inputs,
        translation.windows,
        hidden,
        translation.results,
        translation.outputs,
        translation.is_guarded,
        translation.int8_flops(),
        translation.ranges,
        outline(model),
    )
    return blueprint, model
