"""Telling that two models differ only in their sizes, and making one model that serves both.

OpenVINO packs the weights anew for each model that it compiles. So a region is translated for its
exact shapes, and then compared with those before it. What differs between them becomes an input.
"""

import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import weights
from .library import Tensor, op, ov
from .rules.tensors import CONVOLUTIONS, constant, is_inline, shape_of

# The operands that say how large a result is.
_SIZE_PORTS = {
    *(("Reshape", 1), ("Broadcast", 1), ("Tile", 1), ("VariadicSplit", 2)),
    *(("Slice", 1), ("Slice", 2), ("Pad", 1), ("Pad", 2)),
}
# The operations that take an input as well as they take a constant.
_READ_DATA = ("Add", "Subtract", "Multiply", "Concat", "Gather", "Broadcast", "MatMul", "Result")
_LARGE_BYTES, _COUNTED_BYTES = 2**20, 2**16
# Less work than this, in multiply-adds, is done before another thread would have woken.
_LITTLE_WORK = 2**21
_WORK_PER_NUMBER = 8


class SizePattern(NamedTuple):
    """The models that one compiled model serves, among those with the same key."""

    sizes: tuple[int, ...]
    """A negative number stands for any size, and for the same one wherever it appears."""
    values: tuple[str, ...]
    """The digest of each constant that may vary, or nothing if it does."""

    @classmethod
    def restored(cls, stored: Sequence[Any]) -> "SizePattern":
        return cls(*map(tuple, stored))

    def merged(self, other: "SizePattern") -> "SizePattern":
        """The narrowest pattern that covers both."""
        symbols: dict[tuple[int, int], int] = {}
        sizes = (
            a if a == b >= 0 else symbols.setdefault((a, b), -1 - len(symbols))
            for a, b in zip(self.sizes, other.sizes, strict=True)
        )
        values = (a if a == b else "" for a, b in zip(self.values, other.values, strict=True))
        return SizePattern(tuple(sizes), tuple(values))

    def covers(self, other: "SizePattern") -> bool:
        return self.merged(other) == self


class Outline(NamedTuple):
    key: str
    """Equal for models with the same operations and weights."""
    pattern: SizePattern
    constants: Sequence[NDArray[Any]]
    """Those that may vary."""
    weights: Sequence[str]
    """The digests of those that are worth counting the copies of."""
    is_small: bool
    """It needs no threads, and has too few weights to be worth sharing."""

    def further_inputs(self, pattern: SizePattern) -> list[NDArray[Any]]:
        """What the model from `generalised` takes after the original's inputs."""
        pairs = zip(self.constants, pattern.values, strict=True)
        sizes = dict(zip(pattern.sizes, self.pattern.sizes, strict=True))
        carriers = [np.empty((size, 0), np.float32) for name, size in sizes.items() if name < 0]
        return [array for array, value in pairs if not value] + carriers


def outline(model: Any) -> Outline:
    places: dict[int, int] = {}
    steps: list[object] = []
    sizes: list[int] = []
    constants, packed = [], []
    work = 0
    for node, role in _roles(model):
        places[node.get_instance_id()] = len(places)
        detail: object = None
        if role == "sizes":
            sizes += node.data.tolist()
            detail = node.data.size
        elif role == "fixed":
            detail = node.data.shape, (digest := weights.digest(node.data))
            is_read_in_place = _readers(node) == {("Gather", 0)}
            packed += (
                [digest] if node.data.nbytes >= _COUNTED_BYTES and not is_read_in_place else []
            )
        elif role == "operation":
            detail = node.get_attributes()
        else:
            sizes += shape_of(node)
            constants += [weights.interned(node.data)] if role == "data" else []
        sources = [(places[x.get_node().get_instance_id()], x.index) for x in node.input_values()]
        types = [(x.element_type.get_type_name(), len(x.shape)) for x in node.outputs()]
        steps.append((node.get_type_name(), role, detail, sources, types))
        work += _work(node)
    results = [places[node.get_instance_id()] for node in model.get_results()]
    key = hashlib.sha256(repr((steps, results)).encode()).hexdigest()
    values = tuple(f"{array.shape}{weights.digest(array)[:32]}" for array in constants)
    return Outline(key, SizePattern(tuple(sizes), values), constants, packed, work < _LITTLE_WORK)


def generalised(model: Any, pattern: SizePattern) -> Any:
    """A copy of the model that serves the whole pattern."""
    model = model.clone()
    sizes, values = iter(pattern.sizes), iter(pattern.values)
    # OpenVINO knows the fixed part of a shape only if the rest is read from another shape. So each
    # free size is the length of an empty input.
    carriers = {name: op.parameter([-1, 0], np.float32) for name in pattern.sizes if name < 0}
    inputs = []

    @functools.cache
    def vector(parts: tuple[int, ...]) -> Tensor:
        if len(parts) > 1:
            return op.concat([vector((part,)) for part in parts], 0)
        if parts[0] >= 0:
            return constant(parts)
        return op.gather(op.shape_of(carriers[parts[0]]), constant([0]), constant(0))

    for node, role in list(_roles(model)):
        if role == "sizes":
            parts = tuple(next(sizes) for _ in node.data)
            free = sum(part < 0 for part in parts)
            if free == 1 and _readers(node) == {("Reshape", 1)}:
                node.output(0).replace(constant([max(part, -1) for part in parts]).output(0))
            elif free:
                node.output(0).replace(vector(parts).output(0))
        elif role in ("input", "data"):
            shape = ov.PartialShape([max(next(sizes), -1) for _ in node.output(0).shape])
            if role == "input":
                node.set_partial_shape(shape)
            elif not next(values):
                inputs.append(op.parameter(shape, node.get_element_type()))
                node.output(0).replace(inputs[-1].output(0))
    model.add_parameters([*inputs, *carriers.values()])
    model.validate_nodes_and_infer_types()
    return model


def _roles(model: Any) -> Iterator[tuple[Any, str]]:
    """Each node in an order that depends only on how they are joined, with what it is."""
    for node in model.get_parameters():
        yield node, "input"
    for node in model.get_ordered_ops():
        if (kind := node.get_type_name()) != "Parameter":
            yield node, _role_of_constant(node) if kind == "Constant" else "operation"


def _role_of_constant(node: Any) -> str:
    readers, array = _readers(node), node.data
    if array.dtype == np.int64:  # The region's own integers are narrower.
        return "sizes" if readers <= _SIZE_PORTS and array.ndim == 1 else "fixed"
    is_weight = (("MatMul", 1) in readers and array.ndim == 2) or (
        array.dtype.kind == "f" and array.nbytes >= _LARGE_BYTES
    )
    is_data = all(kind in _READ_DATA for kind, _ in readers)
    return "data" if is_data and not is_weight and not is_inline(node) else "fixed"


def _readers(node: Any) -> set[tuple[str, int]]:
    ports = node.output(0).get_target_inputs()
    return {(port.get_node().get_type_name(), port.get_index()) for port in ports}


def _work(node: Any) -> int:
    shape, kind = shape_of(node.output(0)), node.get_type_name()
    terms = 0
    if kind == "MatMul":
        terms = shape_of(node.input_value(0))[-1]
    elif kind in CONVOLUTIONS:
        terms = math.prod(shape_of(node.input_value(1))) // shape[1]
    return math.prod(shape) * (_WORK_PER_NUMBER + terms)
