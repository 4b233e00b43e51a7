"""Arrangements of operations that OpenVINO rewrites wrongly, and a fence to break each up."""

from collections.abc import Callable
from typing import Any

from .library import Tensor
from .rules.tensors import dtype_of, fence, is_constant, shape_of

# OpenVINO may remove or merge these before it looks for an arrangement.
_MOVES = ("Broadcast", "Reshape", "Transpose", "Unsqueeze", "Tile", "Convert")
_CUTS = ("Slice", "Split", "VariadicSplit", "Gather")


def fence_hazards(model: Any) -> None:
    """`hide_constants` must run next, or OpenVINO drops the fences."""
    for node in model.get_ordered_ops():
        if (hazard := _HAZARDS.get(node.get_type_name())) and (port := hazard(node)):
            x = port.get_source_output()
            if not is_constant(x) and dtype_of(x).kind != "b":
                port.replace_source_output(fence(x).output(0))


def _abs_of_concat(node: Any) -> Any:
    """On a vector, it takes the magnitude of the pieces for every reader of the whole."""
    joined = _behind(node.input_value(0), *_MOVES, *_CUTS).get_type_name() == "Concat"
    return node.input(0) if joined and len(node.shape) == 1 else None


def _padded_pointwise(node: Any) -> Any:
    """It takes the padding into the convolution, then moves a stride past that padding."""
    is_pointwise = set(shape_of(node.input_value(1))[2:]) == {1}
    padded = _behind(node.input_value(0), *_MOVES, *_CUTS, "Concat").get_type_name() == "Pad"
    return node.input(0) if is_pointwise and padded else None


def _convolved_pieces(node: Any) -> Any:
    """It makes one grouped convolution of them, whatever their order and the axis of the join."""
    first = _behind(node.input_value(0), *_MOVES)
    if first.get_type_name() != "Convolution":
        return None
    is_piece = _behind(first.input_value(0), *_MOVES, "Pad").get_type_name() in _CUTS
    return node.input(0) if is_piece else None


def _flattened_matmul(node: Any) -> Any:
    """It takes the reshape after the matmul for the inverse of the one before it."""
    reshape = _behind(node.input_value(0), "Transpose")
    matmul = _behind(node.input_value(0), *_MOVES)
    if reshape.get_type_name() != "Reshape" or matmul.get_type_name() != "MatMul":
        return None
    flattened = _behind(matmul.input_value(1), "Transpose").get_type_name() == "Reshape"
    return node.input(0) if flattened and len(matmul.shape) == 2 else None


def _softmax_by_hand(node: Any) -> Any:
    """It puts its own kernel there, which `fusions` has passed over."""
    return node.input(0) if _behind(node.input_value(0), *_MOVES).get_type_name() == "Exp" else None


def _behind(x: Tensor, *kinds: str) -> Any:
    """The first node before `x` that is not of these kinds, along first operands."""
    while (node := x.get_node()).get_type_name() in kinds:
        x = node.input_value(0)
    return node


_HAZARDS: dict[str, Callable[[Any], Any]] = {
    "Abs": _abs_of_concat,
    "Concat": _convolved_pieces,
    "Convolution": _padded_pointwise,
    "Divide": _softmax_by_hand,
    "Transpose": _flattened_matmul,
}
