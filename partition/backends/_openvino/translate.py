"""Building the engine's graph from a jaxpr, one rule for each node.

OpenVINO does not keep NaN and infinity through max, ReLU, pooling, exp and others. So each value
that might not be finite is watched where it enters such an operation: the engine also returns
its sum, and a sum that is not finite sends that call to XLA.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var
from numpy.typing import NDArray

from jaxgraph._analysis import index
from jaxgraph._analysis.folding import fold
from jaxgraph._analysis.precision import is_exempt
from jaxgraph._core import Graph, Node
from jaxgraph._jax.types import aval_of, is_float
from jaxgraph._primitives import CONTRACTIONS, flops

from . import weights
from .fusions import Fusions, Operation
from .int8_ops import int8_weights, rounded_input
from .kv_cache import is_cache_sized, offset_of_view
from .layers import Int8Layer, Layer, Rounding, spread
from .layout import build_under_transposes, under_transpose
from .library import Tensor, op, ov
from .rules import RULES, Site
from .rules.arithmetic import round_to_bfloat16
from .rules.tensors import BF16_MAX, broadcast, constant, reshape, shape_of, transpose
from .support import ENGINE_TYPES


@dataclass(eq=False)
class _Value:
    """A constant or a tensor. Along an axis where it only repeats, its size is one."""

    array: NDArray[Any] | None = None
    tensor: Tensor = None
    # Known to be finite, or already watched. Overflow in sums and products is not tracked.
    finite: bool = True
    # If it is a stretch of an input's memory: which input, and where it starts.
    window: tuple[int, int] | None = None

    @classmethod
    def of(cls, array: Any) -> "_Value":
        array = np.asarray(array)
        array = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
        return cls(array, None, weights.is_finite(array))

    def as_tensor(self, precision: str) -> Tensor:
        if self.array is not None and self.tensor is None:
            stored, order = weights.as_stored(self.array)
            array = np.asarray(stored, ENGINE_TYPES[stored.dtype], order="C")
            # The lowest float32, a common mask, would round to minus infinity.
            if precision == "bf16" and array.dtype.kind == "f" and abs(array).max() > BF16_MAX:
                array = np.where(np.isfinite(array), array.clip(-BF16_MAX, BF16_MAX), array)
            shared = ov.op.Constant(weights.in_place(array), shared_memory=array.ndim > 0)
            self.tensor = transpose(shared, order)
        return self.tensor


class Translation:
    """`int8` has the layers to round. With `observes`, the input of each layer is an output."""

    def __init__(
        self,
        graph: Graph,
        frozen: Mapping[Var, NDArray[Any]],
        precision: str,
        int8: Mapping[str, Int8Layer],
        observes: bool,
    ) -> None:
        self._frozen, self._precision = frozen, precision
        self._int8, self._observes = int8, observes
        multiplied = (x for node in graph.nodes if node.op in CONTRACTIONS for x in node.inputs)
        self._inner = set(index(graph).ancestors(multiplied) if observes else ())
        self._positions = {value: position for position, value in enumerate(graph.inputs)}
        self._values: dict[Var, _Value] = {}
        self._parameters: list[Tensor] = []
        self._watched: list[Tensor] = []
        self._observed: list[Tensor] = []
        self._rounded: dict[_Value, tuple[Tensor, Rounding]] = {}
        self._shared: dict[Hashable, Any] = {}
        self.inputs: list[int] = []
        self.windows: list[tuple[int, int, Sequence[int]]] = []
        self.observed: list[tuple[Layer, bool]] = []
        self.roundings: dict[Node, list[Rounding]] = {}
        self._ranged: list[tuple[Tensor, Sequence[int], NDArray[Any]]] = []
        for step in Fusions(graph).live_steps():
            self._translate(step)
        # Returning every layer's input would keep the kernels from handing on int8.
        ends = self._ranged[:1] + self._ranged[1:][-1:]
        self._observed += [x for x, _, _ in ends]
        self.ranges = [(axes, bounds) for _, axes, bounds in ends]
        results: dict[_Value, int] = {}
        self.outputs: list[int | NDArray[Any]] = [
            results.setdefault(value, len(results))
            if value.array is None
            else weights.interned(value.array.astype(ENGINE_TYPES[value.array.dtype], copy=False))
            for value in map(self._read, graph.outputs)
        ]
        self._results = [value.tensor for value in results]
        self.results = [(shape_of(x), x.get_element_type().to_dtype().name) for x in self._results]
        self.is_guarded = bool(self._watched)

    def model(self) -> Any:
        guard = [op.concat(self._watched, 0)] if self._watched else []
        results = [op.result(tensor) for tensor in (*self._results, *self._observed, *guard)]
        # The copy leaves out the nodes that were built and then bypassed.
        return ov.Model(results, self._parameters).clone()

    def int8_flops(self) -> tuple[int, int]:
        """Of the layers that multiply in int8, and of those that only keep their weights in it."""
        totals = [0, 0]
        for node, (use, *_) in self.roundings.items():
            totals[use.int8.bounds is None] += flops(node.eqn) * use.is_layer
        return totals[0], totals[1]

    def _read(self, value: Var | Literal) -> _Value:
        aval: Any = value.aval
        if isinstance(value, Literal):
            return _Value.of(np.asarray(value.val).astype(aval.dtype))
        if value not in self._values:
            if value in self._frozen:
                self._values[value] = _Value.of(self._frozen[value])
            else:
                self.inputs.append(self._positions[value])
                self._values[value] = self._parameter(len(self.inputs) - 1, 0, aval)
        return self._values[value]

    def _parameter(self, source: int, start: int, aval: Any) -> _Value:
        dtype = ENGINE_TYPES[aval.dtype]
        self.windows.append((source, start, aval.shape))
        self._parameters.append(op.parameter(aval.shape, dtype))
        return _Value(None, self._parameters[-1], dtype.kind != "f", (source, start))

    def _translate(self, step: Operation) -> None:
        operands = [self._read(value) for value in step.inputs]
        arrays = [x.array for x in operands if x.array is not None]
        if len(arrays) == len(operands) and step.rule is RULES[step.node.op]:
            results = [_Value.of(x) for x in fold(step.node, arrays)]
        elif all(
            not aval_of(x).shape and not is_float(x) for x in (*step.inputs, *step.node.outputs)
        ):
            # Each layer works out the same position in its cache.
            known = tuple(
                x if x.array is None else (x.array.dtype, x.array.item()) for x in operands
            )
            if (key := (step.node.op, repr(step.params), known)) not in self._shared:
                self._shared[key] = self._build(step, operands)
            results = self._shared[key]
        else:
            results = self._window(step.node, operands) or self._build(step, operands)
        self._values.update(zip(step.node.outputs, results, strict=True))

    def _window(self, node: Node, operands: list[_Value]) -> list[_Value]:
        """A stretch of a large input is a parameter of its own, or OpenVINO would copy it."""
        if not (operands[0].window and is_cache_sized(node.inputs[0])):
            return []
        offset = offset_of_view(node, [x.array for x in operands])
        source, start = operands[0].window
        if offset is None:
            return []
        return [self._parameter(source, start + offset, node.outputs[0].aval)]

    def _build(self, step: Operation, operands: list[_Value]) -> list[_Value]:
        node, rule, shapes = step.node, step.rule, [aval_of(value).shape for value in step.inputs]
        out: Any = node.outputs[0].aval
        # A matmul keeps NaN and infinity, and watching a cache would be one more pass over it.
        caches = [
            side
            for side, x in enumerate(operands if rule is RULES["dot_general"] else ())
            if x.window and is_cache_sized(step.inputs[side], above=out.size)
            if operands[1 - side].array is None
        ]
        watches_result = bool(caches)
        for operand in () if watches_result else operands:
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
            shared=self._shared,
            cache_side=caches[-1] if caches else None,
        )
        is_plain = rule is RULES[node.op]
        layer = Layer.of(node, site.constants) if self._precision == "int8" and is_plain else None
        if layer and self._observes:
            self.observed.append((layer, node not in self._inner))
            position = layer.data_position
            self._observed.append(broadcast(operands[position].tensor, shapes[position]))
        if layer and layer.key in self._int8:
            built = self._build_in_int8(step, site, layer, operands[layer.data_position])
        else:
            tensors = [self._operand(step, position, x) for position, x in enumerate(operands)]
            if not rule.elementwise:
                tensors = [broadcast(x, shape) for x, shape in zip(tensors, shapes, strict=True)]
            built = build_under_transposes(node, rule, site, tensors)
        if watches_result:
            self._watch(built)
        if self._rounds(step):
            built = under_transpose(round_to_bfloat16, built)
        finite = out.dtype.kind in "iub" or watches_result or (site.finite and not rule.singular)
        # A rule that changes nothing keeps the value, and with it what is known about the value.
        unchanged = {id(operand.tensor): operand for operand in operands}
        return [
            unchanged.get(id(tensor)) or _Value(None, tensor, finite)
            for tensor in (built if isinstance(built, list) else [built])
        ]

    def _rounds(self, step: Operation) -> bool:
        """Whether its result is a bfloat16 that the engine has computed with more digits."""
        if aval_of(step.node.outputs[0]).dtype != jnp.bfloat16 or self._precision == "bf16":
            return False
        if step.node.op == "convert_element_type":
            return bool(aval_of(step.inputs[0]).dtype != jnp.bfloat16)
        return step.rule.kinds is not None and self._precision == "f32"

    def _build_in_int8(self, step: Operation, site: Site, layer: Layer, data: _Value) -> Tensor:
        int8, position = self._int8[layer.key], layer.data_position
        use = Rounding(layer, int8, position, is_layer=True)
        self.roundings[step.node] = [use]
        x = broadcast(data.tensor, aval_of(step.inputs[position]).shape)
        if int8.bounds is not None:
            self._ranged.append((x, layer.data_axes, int8.bounds))
            earlier = self._rounded.get(data)
            if earlier and np.array_equal(earlier[1].int8.bounds, int8.bounds):  # type: ignore[arg-type]
                x = earlier[0]
            else:
                is_whole = x is data.tensor
                x = rounded_input(x, layer, int8)
                if is_whole and layer.groups and int8.bounds.shape[1] == 1:
                    self._rounded[data] = x, use
        site.weights_shape = aval_of(step.inputs[1 - position]).shape
        operands = [x, int8_weights(layer, int8)]
        result = step.rule.build(site, *(operands[::-1] if position else operands))
        shifts = constant(spread(int8.shifts, layer.result_axes, site.shape), np.float32)
        return under_transpose(op.add, result, shifts)

    def _operand(self, step: Operation, position: int, value: _Value) -> Tensor:
        """A shortcut around convolutions reads their rounded input, so that only int8 is stored."""
        if step.node.op != "add" or value not in self._rounded or is_exempt(step.node):
            return value.as_tensor(self._precision)
        tensor, use = self._rounded[value]
        uses = self.roundings.setdefault(step.node, [])
        uses.append(use._replace(position=position, is_layer=False))
        return tensor

    def _require_finite(self, value: _Value) -> None:
        if not value.finite:
            # Scaling costs a pass over the data, and an input may be all of a model's weights.
            (self._watch_sum if value.window else self._watch)(value.as_tensor(self._precision))
            value.finite = True

    def _watch(self, tensor: Tensor) -> None:
        # Scaled, so that a mask of the lowest finite number does not overflow the sum.
        self._watch_sum(op.multiply(tensor, np.float32(2.0**-40)))

    def _watch_sum(self, tensor: Tensor) -> None:
        axes = list(range(len(shape_of(tensor))))
        self._watched.append(reshape(op.reduce_sum(tensor, axes) if axes else tensor, [1]))


def _is_smaller(value: _Value, shape: Sequence[int]) -> bool:
    return value.array is None and math.prod(shape_of(value.tensor)) < math.prod(shape)
