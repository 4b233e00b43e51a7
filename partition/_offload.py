"""A call that runs a backend's lowering, and takes its derivatives from the original."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr
from jax.interpreters import ad

from jaxgraph._compose import ENGINES
from jaxgraph._core import Region
from jaxgraph._core.call import Call, Callee, Flat, Target
from jaxgraph._core.replacement import trace_replacement
from jaxgraph._jax.equations import bind_inputs
from jaxgraph._jax.interpreter import evaluate
from jaxgraph._jax.tracing import jvp_keeping_zeros
from jaxgraph._transform import Pass, transform

from ._backend import Backend


def offload(region: Region, lowering: Flat, backend: Backend, redo: Pass) -> Flat:
    """A replacement for `region` that runs `lowering` on the backend's platforms.

    `redo` is the pass that made it. It runs again on the region once that is batched or edited.
    """
    # Constants are not operands: an engine that has its own copy lets XLA drop them.
    fixed = {i: region.constants[v] for i, v in enumerate(region.inputs) if v in region.constants}
    reference = bind_inputs(region.jaxpr, fixed)

    @cache
    def lowered_for_grad(varying: tuple[bool, ...]) -> ClosedJaxpr:
        assert backend.lower_for_grad
        flags = iter(varying)
        by_slot = [slot not in fixed and next(flags) for slot in range(len(region.inputs))]
        function = backend.lower_for_grad(region, by_slot)
        return bind_inputs(trace_replacement(region, function), fixed)

    # JAX keeps the call for as long as a compiled program, so it holds the region only if it must.
    differentiable = lowered_for_grad if backend.lower_for_grad else lambda _: reference
    kernel = bind_inputs(trace_replacement(region, lowering), fixed)
    call = Call(_Offloaded(backend, redo, differentiable), reference, kernel)
    return lambda *inputs: call(*(x for slot, x in enumerate(inputs) if slot not in fixed))


class _Offloaded(Callee):
    def __init__(
        self,
        backend: Backend,
        redo: Pass,
        differentiable: Callable[[tuple[bool, ...]], ClosedJaxpr],
    ) -> None:
        self.maker, self._platforms = backend.name, backend.platforms
        self._redo, self._differentiable = redo, differentiable
        # A bundled engine only picks among equal gradients. A user's may give any.
        self.derives_from_reference = backend.lower_for_grad is None or backend.name in ENGINES

    def implementation(self, call: Call, target: Target) -> Flat:
        is_served = self._platforms is None or target.is_only(*self._platforms)
        chosen = call.kernel if is_served and call.kernel else call.reference
        # If a callback's results are exactly a loop's state, XLA takes that state for a
        # constant and runs the callback once. The barrier stands between the two.
        return lambda *inputs: jax.lax.optimization_barrier(evaluate(chosen, *inputs))

    def remake(self, function: Flat) -> Flat:
        return transform(function, self._redo)

    def jvp(self, call: Call, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        jaxpr = self._differentiable(tuple(type(t) is not ad.Zero for t in tangents))
        return jvp_keeping_zeros(partial(evaluate, jaxpr), primals, tangents)
