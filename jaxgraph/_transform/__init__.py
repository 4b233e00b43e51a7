"""Running passes over a function, once for each input signature."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from jaxgraph._core import Graph
from jaxgraph._core.trace import check_callable
from jaxgraph._errors import GraphError
from jaxgraph._jax.jitted import is_jitted
from jaxgraph._jax.source import current_line, short

from .jit_plans import JitPlanCache
from .plans import Pass, PlanCache, check_graph, reads_call_site, run_pass

__all__ = ["Pass", "Transformed", "check_graph", "reads_call_site", "run_pass", "transform"]

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)


class Transformed(Protocol[P, R_co]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def graph(self, *args: P.args, **kwargs: P.kwargs) -> Graph:
        """The graph that the function runs for these arguments."""


def transform(fn: Callable[P, R_co], /, *passes: Pass) -> Transformed[P, R_co]:
    """A function like `fn` that runs its graph after these passes, applied in order.

    It composes with `jit`, `grad`, `vmap` and the rest. It traces `fn` and runs the passes once
    for each input signature; `.graph(*args)` returns the result. It is jitted only if `fn` is,
    and then has the same static arguments, donation and shardings, and `.lower`.

    >>> def sin_to_cos(graph):
    ...     sines = [node for node in graph.walk() if node.op == "sin"]
    ...     return graph.replace({graph.region([node]): jnp.cos for node in sines})
    >>> print(transform(jnp.sin, sin_to_cos)(0.0))
    1.0
    """
    check_callable(fn)
    for candidate in passes:
        if not callable(candidate):
            raise GraphError(
                f"{short(current_line())} gives {candidate!r} as a pass, which must be a function "
                "from Graph to Graph. For a backend, use jg.optimize_for or partition.split."
            )
    original = fn
    # A decorator may have copied the attribute from a function that it wraps.
    inner = getattr(fn, "_plans", None)
    if isinstance(inner, PlanCache) and inner.fn is getattr(fn, "__wrapped__", None):
        original, passes = inner.fn, (*inner.passes, *passes)
    plans = (JitPlanCache if is_jitted(original) else PlanCache)(original, passes)

    # A plain function binds as a method, and cloudpickle stores it with its closure.
    @functools.wraps(fn, updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        planned, arrays = plans.find(args, kwargs)
        return planned.run(arrays)

    vars(transformed).update(graph=plans.graph, _plans=plans, __wrapped__=original)
    if isinstance(plans, JitPlanCache):
        vars(transformed).update(lower=plans.lower, trace=plans.trace, eval_shape=plans.eval_shape)
    return cast(Transformed[P, R_co], transformed)
