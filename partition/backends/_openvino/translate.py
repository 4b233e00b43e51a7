"""Building the engine's graph from a jaxpr, one rule for each node.

OpenVINO does not keep NaN and infinity through max, ReLU, pooling, exp and others. So each value
that might not be finite is watched where it enters such an operation: the engine also returns
its sum, and a sum that is not finite sends that call to XLA.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var
from numpy.typing import NDArray

from jaxgraph._analysis.folding import fold
from jaxgraph._core import Graph
from jaxgraph._jax.types import aval_of

from .fusions import Fusions, Operation
from .layout import build_under_transposes
from .library import Tensor, op, ov
from .rules import RULES, Site
from .rules.tensors import BF16_MAX, broadcast, constant, reshape, shape_of
from .support import ENGINE_TYPES


@dataclass(eq=False)
class _Value:
    """A constant or a tensor. Along an axis where it only repeats, its size is one."""

    array: NDArray[Any] | None = None
    tensor: Tensor = None
    # Known to be finite, or already watched. Overflow in sums and products is not tracked.
    finite: bool = True

    @classmethod
    def of(cls, array: Any) -> "_Value":
        array = np.asarray(array)
        array = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
        return cls(array, None, bool(np.isfinite(array).all()))

    def as_tensor(self, precision: str) -> Tensor:
        if self.array is not None and self.tensor is None:
            array = self.array.astype(ENGINE_TYPES[self.array.dtype], copy=False)
            if precision == "bf16" and array.dtype.kind == "f":
                # The lowest float32, a common mask, would round to minus infinity.
                array = np.where(np.isfinite(array), array.clip(-BF16_MAX, BF16_MAX), array)
            self.tensor = constant(array, array.dtype)
        return self.tensor


class Translation:
    def __init__(self, graph: Graph, frozen: Mapping[Var, NDArray[Any]], precision: str) -> None:
        self._frozen, self._precision = frozen, precision
        self._values: dict[Var, _Value] = {}
        self._parameters: dict[Var, Tensor] = {}
        self._watched: list[Tensor] = []
        for step in Fusions(graph).live_steps():
            self._translate(step)
        results: dict[_Value, int] = {}
        self.outputs: list[int | NDArray[Any]] = [
            results.setdefault(value, len(results)) if value.array is None else value.array
            for value in map(self._read, graph.outputs)
        ]
        """For each output of the graph, the position of the engine's result or a constant."""
        self._results = [value.tensor for value in results]
        self.result_types = [
            jax.ShapeDtypeStruct(shape_of(x), x.get_element_type().to_dtype())
            for x in self._results
        ]
        self.inputs = list(self._parameters)
        self.is_guarded = bool(self._watched)
        """Whether the model has one more output, which must be finite for the rest to count."""

    def model(self) -> Any:
        guard = [op.concat(self._watched, 0)] if self._watched else []
        results = [op.result(tensor) for tensor in (*self._results, *guard)]
        # The copy leaves out the nodes that were built and then bypassed.
        return ov.Model(results, list(self._parameters.values())).clone()

    def _read(self, value: Var | Literal) -> _Value:
        aval: Any = value.aval
        if isinstance(value, Literal):
            return _Value.of(np.asarray(value.val).astype(aval.dtype))
        if value not in self._values:
            if value in self._frozen:
                self._values[value] = _Value.of(self._frozen[value])
            else:
                dtype = ENGINE_TYPES[aval.dtype]
                tensor = self._parameters[value] = op.parameter(aval.shape, dtype)
                self._values[value] = _Value(None, tensor, finite=dtype.kind != "f")
        return self._values[value]

    def _translate(self, step: Operation) -> None:
        operands = [self._read(value) for value in step.inputs]
        arrays = [x.array for x in operands if x.array is not None]
        if len(arrays) == len(operands) and step.rule is RULES[step.node.op]:
            results = [_Value.of(x) for x in fold(step.node, arrays)]
        else:
            results = self._build(step, operands)
        self._values.update(zip(step.node.outputs, results, strict=True))

    def _build(self, step: Operation, operands: list[_Value]) -> list[_Value]:
        rule, shapes = step.rule, [aval_of(value).shape for value in step.inputs]
        out: Any = step.node.outputs[0].aval
        for operand in operands:
            if not rule.exact or (rule.watch_small and _is_smaller(operand, out.shape)):
                self._require_finite(operand)
        site = Site(
            params=step.params,
            shape=out.shape,
            dtype=ENGINE_TYPES[out.dtype],
            narrow_dtype=out.dtype,
            constants=[operand.array for operand in operands],
            finite=all(operand.finite for operand in operands),
            watch=self._watch,
            precision=self._precision,
        )
        tensors = [operand.as_tensor(self._precision) for operand in operands]
        if not rule.elementwise:
            tensors = [broadcast(x, shape) for x, shape in zip(tensors, shapes, strict=True)]
        built = build_under_transposes(step.node, rule, site, tensors)
        finite = out.dtype.kind in "iub" or (site.finite and not rule.singular)
        # A rule that changes nothing keeps the value, and with it what is known about the value.
        unchanged = {id(operand.tensor): operand for operand in operands}
        return [
            unchanged.get(id(tensor)) or _Value(None, tensor, finite)
            for tensor in (built if isinstance(built, list) else [built])
        ]

    def _require_finite(self, value: _Value) -> None:
        if not value.finite:
            # Scaling costs a pass over the data, and an input may be all of a model's weights.
            is_input = any(value.tensor is tensor for tensor in self._parameters.values())
            (self._watch_sum if is_input else self._watch)(value.as_tensor(self._precision))
            value.finite = True

    def _watch(self, tensor: Tensor) -> None:
        # Scaled, so that a mask of the lowest finite number does not overflow the sum.
        self._watch_sum(op.multiply(tensor, np.float32(2.0**-40)))

    def _watch_sum(self, tensor: Tensor) -> None:
        axes = list(range(len(shape_of(tensor))))
        self._watched.append(reshape(op.reduce_sum(tensor, axes) if axes else tensor, [1]))


def _is_smaller(value: _Value, shape: Sequence[int]) -> bool:
    return value.array is None and math.prod(shape_of(value.tensor)) < math.prod(shape)
