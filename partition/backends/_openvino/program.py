"""A region as the engine takes it, and XLA's version of the same."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var
from numpy.typing import NDArray

from jaxgraph._analysis.folding import on_one_device
from jaxgraph._core import Graph, Node, Region
from jaxgraph._jax.equations import bind_inputs
from jaxgraph._jax.interpreter import Values

from .support import without_wrappers

# It runs once, so the time that LLVM would spend on it is not won back.
_QUICK = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


class Program:
    def __init__(self, region: Region) -> None:
        slots = enumerate(region.inputs)
        frozen = {i: region.constants[value] for i, value in slots if value in region.constants}
        self.slots = [i for i in range(len(region.inputs)) if i not in frozen]
        """Where the graph's inputs are among the region's. It closes over the others."""
        self.graph = without_wrappers(Graph.from_jaxpr(bind_inputs(region.jaxpr, frozen)))
        self.frozen = {var: _snapshot(var, x) for var, x in self.graph._closed_over.items()}
        self.inputs = self.graph.inputs

    def compile_quickly(self) -> Callable[[Sequence[Any]], list[NDArray[Any]]]:
        """XLA's function of the frozen arrays and then the inputs."""
        variables: list[Any] = [*self.frozen, *self.inputs]
        types = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in variables]
        run = jax.jit(lambda arrays: self._evaluate(variables, arrays))
        compiled = run.lower(types).compile(_QUICK)
        return lambda arrays: list(map(np.asarray, compiled(list(arrays))))

    def recompute(self, inputs: Sequence[Var], arrays: Sequence[Any]) -> list[Any]:
        """XLA's outputs. One that needs an input which is not among these is None."""
        return self._jitted((*self.frozen, *inputs), [*self.frozen.values(), *arrays])

    @functools.cached_property
    def _jitted(self) -> Any:
        return jax.jit(self._evaluate, static_argnums=0)

    def _evaluate(self, variables: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        def if_known(node: Node, operands: list[Any]) -> Sequence[Any] | None:
            return None if any(x is None for x in operands) else on_one_device(node, operands)

        pairs = zip(variables, arrays, strict=True)
        values = Values((var, x.astype(var.aval.dtype)) for var, x in pairs)
        return values.run(self.graph.nodes, if_known).read(self.graph.outputs)


def _snapshot(var: Any, array: Any) -> NDArray[Any]:
    """A JAX array never changes, but the owner of a NumPy array may write to it later."""
    return np.array(array, var.aval.dtype, copy=None if isinstance(array, jax.Array) else True)
