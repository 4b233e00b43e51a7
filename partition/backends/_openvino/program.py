"""A region as the engine takes it, and XLA's version of the same."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var
from numpy.typing import NDArray

from jaxgraph._core import Graph, Region

from . import xla
from .support import without_wrappers

# It runs once, so the time that LLVM would spend on it is not won back.
_QUICK = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


class Program:
    def __init__(self, region: Region) -> None:
        self.graph = graph = without_wrappers(Graph.from_jaxpr(region.jaxpr))
        frozen = dict(zip(graph.jaxpr.jaxpr.constvars, graph.jaxpr.consts, strict=True))
        for slot, value in zip(graph.inputs, region.inputs, strict=True):
            if value in region.constants:
                frozen[slot] = region.constants[value]
        self.frozen = {var: _snapshot(var, array) for var, array in frozen.items()}
        self.inputs = [var for var in graph.inputs if var not in frozen]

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
        pairs = zip(variables, arrays, strict=True)
        return xla.evaluate(self.graph, {var: x.astype(var.aval.dtype) for var, x in pairs})


def _snapshot(var: Any, array: Any) -> NDArray[Any]:
    """A JAX array never changes, but the owner of a NumPy array may write to it later."""
    return np.array(array, var.aval.dtype, copy=None if isinstance(array, jax.Array) else True)
