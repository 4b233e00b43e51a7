"""A region as the engine takes it, and XLA's version of the same."""

import functools
import hashlib
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal, Var
from numpy.typing import NDArray

from jaxgraph._analysis.folding import on_one_device
from jaxgraph._attrs import read_attrs
from jaxgraph._core import Graph, Node, Region
from jaxgraph._jax.equations import assemble, bind_inputs
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.subjaxprs import close
from jaxgraph._jax.types import dtype_of, shape_of

from . import weights
from .kv_cache import is_small_write
from .layers import Rounding, rounded, spread
from .support import without_wrappers

# It runs once, so the time that LLVM would spend on it is not won back.
_QUICK = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


class Program:
    def __init__(self, region: Region) -> None:
        slots = enumerate(region.inputs)
        frozen = {i: region.constants[value] for i, value in slots if value in region.constants}
        self.slots = [i for i in range(len(region.inputs)) if i not in frozen]
        """Where the graph's inputs are among the region's. It closes over the others."""
        self._jaxpr, self._writes = _without_last_writes(bind_inputs(region.jaxpr, frozen))
        self.output_types = list(self._jaxpr.out_avals)
        self._graph: Graph | None = None
        self._lock = threading.Lock()
        self._snapshots: dict[tuple[int, Any], tuple[Any, NDArray[Any]]] = {}
        for var, array in zip(self._jaxpr.jaxpr.constvars, self._jaxpr.consts, strict=True):
            self._snapshot(var, array)

    @property
    def graph(self) -> Graph:
        with self._lock:
            self._graph = self._graph or without_wrappers(Graph.from_jaxpr(self._jaxpr))
            return self._graph

    @property
    def frozen(self) -> dict[Var, NDArray[Any]]:
        return {var: self._snapshot(var, x) for var, x in self.graph._closed_over.items()}

    def forget_graph(self) -> None:
        """JAX keeps a program for each shape for good, and the graph is seldom needed again."""
        self._graph = None

    def finish(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """The region's outputs, from the graph's inputs and outputs."""
        results, left = [], iter(outputs)
        for cache in self._writes:
            if cache is None:
                results.append(next(left))
            else:
                update, *starts = itertools.islice(left, 1 + inputs[cache].ndim)
                written = lax.dynamic_update_slice(
                    inputs[cache], update, starts, allow_negative_indices=False
                )
                results.append(written)
        return results

    def key(self) -> str:
        """Equal, in any process, only for the same operations on the same frozen values."""
        weights.digests(array for _, array in self._snapshots.values())
        return hashlib.sha256(repr(describe(self._jaxpr, self._snapshot)).encode()).hexdigest()

    def compile_quickly(
        self, roundings: Mapping[Node, Sequence[Rounding]]
    ) -> Callable[[Sequence[Any], float], list[NDArray[Any]]]:
        """XLA's function of the frozen arrays and then the inputs, with these layers rounded.

        It also takes a factor near one for each value that is about to be rounded.
        """
        variables: list[Any] = [*self.frozen, *self.graph.inputs]
        types = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in variables]
        layers = {use.layer.key: use.int8 for uses in roundings.values() for use in uses}

        def run(arrays: Sequence[Any], layers: Mapping[str, Any], dither: Any) -> list[Any]:
            def simulated(node: Node, operands: list[Any]) -> Sequence[Any]:
                uses = [use._replace(int8=layers[use.layer.key]) for use in roundings.get(node, ())]
                return (
                    _in_int8(node, operands, uses, dither)
                    if uses
                    else on_one_device(node, operands)
                )

            return self._evaluate(variables, arrays, simulated)

        compiled = jax.jit(run).lower(types, layers, np.float32(1)).compile(_QUICK)
        return lambda arrays, dither: list(
            map(np.asarray, compiled(list(arrays), layers, np.float32(dither)))
        )

    def recompute(self, positions: Sequence[int], arrays: Sequence[Any]) -> list[Any]:
        """XLA's outputs. One that needs an input which is not at these positions is None."""
        variables = (*self.frozen, *(self.graph.inputs[position] for position in positions))
        return self._jitted(variables, [*self.frozen.values(), *arrays])

    @functools.cached_property
    def _jitted(self) -> Any:
        return jax.jit(self._evaluate, static_argnums=0)

    def _evaluate(
        self, variables: Sequence[Any], arrays: Sequence[Any], hook: Any = on_one_device
    ) -> list[Any]:
        def if_known(node: Node, operands: list[Any]) -> Sequence[Any] | None:
            return None if any(x is None for x in operands) else hook(node, operands)

        pairs = zip(variables, arrays, strict=True)
        values = Values((var, x.astype(var.aval.dtype)) for var, x in pairs)
        return values.run(self.graph.nodes, if_known).read(self.graph.outputs)

    def _snapshot(self, var: Var, array: Any) -> NDArray[Any]:
        """The values that the array had when the region was made."""
        if (key := (id(array), dtype_of(var))) not in self._snapshots:
            self._snapshots[key] = array, weights.snapshot(array, dtype_of(var))
        return self._snapshots[key][1]


def _without_last_writes(closed: ClosedJaxpr) -> tuple[ClosedJaxpr, list[int | None]]:
    """In place of an input with a small write, it returns what to write and where.

    The list has the position of that input for each such output, and None for any other.
    """
    jaxpr = closed.jaxpr
    positions: dict[Any, int] = {value: place for place, value in enumerate(jaxpr.invars)}
    writes = {
        eqn.outvars[0]: eqn.invars
        for eqn in jaxpr.eqns
        if is_small_write(eqn) and eqn.invars[0] in positions
    }
    found = [writes.get(value) if isinstance(value, Var) else None for value in jaxpr.outvars]
    pairs = zip(jaxpr.outvars, found, strict=True)
    outputs = [x for value, write in pairs for x in (write[1:] if write else [value])]
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    edited = assemble(constants, jaxpr.invars, jaxpr.eqns, outputs, is_high=jaxpr.is_high)
    return edited, [positions[write[0]] if write else None for write in found]


def describe(closed: ClosedJaxpr, values_of: Callable[[Var, Any], NDArray[Any]]) -> object:
    """What a jaxpr computes, as plain data whose `repr` is the same in every process."""
    numbers: dict[Var, int] = {}

    def name(value: Any) -> object:
        if isinstance(value, Literal):
            return str(value.aval), weights.digest(np.asarray(value.val))
        return numbers.setdefault(value, len(numbers))

    def parameter(value: Any) -> object:
        if isinstance(value, ClosedJaxpr | jax.extend.core.Jaxpr):
            return describe(close(value), values_of)
        if isinstance(value, tuple | list):
            return [parameter(item) for item in value]
        # A function here is a derivative rule, or has an effect.
        return None if callable(value) or hasattr(value, "call_wrapped") else repr(value)

    jaxpr = closed.jaxpr
    pairs = zip(jaxpr.constvars, closed.consts, strict=True)
    constants = [(name(var), weights.digest(values_of(var, array))) for var, array in pairs]
    inputs = list(map(name, jaxpr.invars))
    steps = [
        (
            eqn.primitive.name,
            {key: parameter(value) for key, value in sorted(eqn.params.items())},
            read_attrs([eqn.source_info.name_stack]).get("precision"),
            list(map(name, (*eqn.invars, *eqn.outvars))),
        )
        for eqn in jaxpr.eqns
    ]
    outputs = list(map(name, jaxpr.outvars))
    return constants, inputs, steps, outputs, [str(var.aval) for var in numbers]


def _in_int8(node: Node, operands: list[Any], uses: Sequence[Rounding], dither: Any) -> list[Any]:
    """The node as the engine computes it. `dither` scales what is about to be rounded."""
    operands, shifts = list(operands), 0
    for layer, int8, position, is_layer in uses:
        x = operands[position].astype(np.float32)
        if int8.bounds is not None:
            x = rounded(x * dither, layer.data_axes, int8.bounds)
        operands[position] = x.astype(operands[position].dtype)
        if is_layer:
            widened = int8.weights * spread(int8.scales, [0], int8.weights.shape)
            kernel = widened.reshape(layer.weights.shape).transpose(np.argsort(layer.order))
            operands[1 - position] = kernel.astype(dtype_of(node.inputs[1 - position]))
            shifts = spread(int8.shifts, layer.result_axes, shape_of(node.outputs[0]))
    (result,) = on_one_device(node, operands)
    return [(result + shifts).astype(result.dtype)]
