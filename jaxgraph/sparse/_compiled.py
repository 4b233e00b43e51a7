"""A trainer's step under jit. A short batch that is rare is compiled with less effort."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import jax

from jaxgraph._jax.fence import is_on_cpu
from jaxgraph._jax.tracing import is_staging

from ._batch import Batch
from ._from_step import StepRecipe
from ._run import next_state
from ._state import TrainerState

# That takes half as long, and the step two to four times as long. So many such steps are as slow
# as a small part of one compilation.
_QUICKLY = {"xla_backend_optimization_level": 0}
_MOST_QUICK_STEPS = 16


class _IsShort(Exception):
    """Leaves the trace of the usual program, which costs the usual step nothing."""


class CompiledStep:
    def __init__(self, recipe: StepRecipe) -> None:
        self._longest = 0
        self._quick_steps: Counter[Hashable] = Counter()

        def step(state: TrainerState, *arguments: Any) -> Any:
            is_packed = bool(arguments) and isinstance(arguments[0], Batch)
            return next_state(recipe, state, arguments[0] if is_packed else Batch.of(arguments, {}))

        def usual_step(state: TrainerState, *arguments: Any) -> Any:
            arrays = jax.tree.leaves(arguments)
            size, shapes = sum(x.size for x in arrays), tuple(x.shape for x in arrays)
            if size < self._longest and self._quick_steps[shapes] < _MOST_QUICK_STEPS:
                raise _IsShort(shapes, is_on_cpu(jax.tree.leaves(state)[0]))
            result = step(state, *arguments)
            self._longest = max(self._longest, size)
            return result

        self.usual = jax.jit(usual_step, donate_argnums=0)
        self._quick = jax.jit(step, donate_argnums=0, compiler_options=_QUICKLY)

    def __call__(self, state: TrainerState, arguments: tuple[Any, ...]) -> Any:
        """`arguments` is a batch that jit takes as it is, or else holds one `Batch`."""
        try:
            return self.usual(state, *arguments)
        except _IsShort as signal:
            shapes, on_cpu = signal.args
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((state, arguments)))
        if is_traced or is_staging() or not on_cpu:  # Only an outermost jit takes options.
            self._quick_steps[shapes] = _MOST_QUICK_STEPS
            return self.usual(state, *arguments)
        result = self._quick(state, *arguments)
        self._quick_steps[shapes] += 1
        return result
