"""Running passes over a function, once for each input signature."""

import dataclasses
import functools
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar, cast

import jax

from ._core import Graph, trace
from ._core.signature import Template, is_array, is_array_or_float
from ._core.trace import check_callable
from ._errors import GraphError
from ._jax.source import current_line, short
from ._jax.tracing import trace_context
from ._jax.types import as_array, describe, same_shape_and_dtype

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
Pass: TypeAlias = Callable[[Graph], Graph]

# A plan may hold a compiled engine with its own copy of the weights.
MAX_PLANS = 64


class Transformed(Protocol[P, R_co]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def graph(self, *args: P.args, **kwargs: P.kwargs) -> Graph:
        """The graph that the function runs for these arguments."""


def transform(fn: Callable[P, R_co], /, *passes: Pass) -> Transformed[P, R_co]:
    """A function like `fn` that runs its graph after these passes, applied in order.

    It is not jitted, and composes with `jit`, `grad`, `vmap` and the rest. It traces `fn` and
    runs the passes once for each input signature; `.graph(*args)` returns the result.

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
    planner = _Planner(fn, passes)

    @functools.wraps(fn, updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        graph, arrays = planner.plan(args, kwargs)
        return graph._run([as_array(x, v.aval) for x, v in zip(arrays, graph.inputs, strict=True)])

    def graph(*args: Any, **kwargs: Any) -> Graph:
        return planner.plan(args, kwargs)[0]

    transformed.graph = graph  # type: ignore[attr-defined]
    return cast(Transformed[P, R_co], transformed)


def check_graph(graph: object) -> None:
    if not isinstance(graph, Graph):
        raise GraphError(
            f"{short(current_line())} gives a {type(graph).__name__} to a pass, which takes a "
            "Graph. Use jg.transform(fn, the_pass), or jg.trace(fn, *args) first."
        )


def run_pass(function: Pass, graph: Graph) -> Graph:
    """Apply one pass, and check that the result can stand in for `graph`."""
    result = function(graph)
    name = getattr(function, "__name__", type(function).__name__)
    if not isinstance(result, Graph):
        raise GraphError(
            f"The pass {name} returned a {type(result).__name__}. Graphs are immutable: "
            "return the Graph that graph.replace gives, or the one that came in."
        )
    for side in ("inputs", "outputs"):
        old, new = ([value.aval for value in getattr(g, side)] for g in (graph, result))
        if len(old) != len(new) or not all(map(same_shape_and_dtype, old, new)):
            raise GraphError(
                f"The pass {name} changed the graph's {side} from {list(map(describe, old))} to "
                f"{list(map(describe, new))}. A pass must keep them; edit with graph.replace."
            )
    if result._templates is graph._templates:
        return result
    return dataclasses.replace(result, _templates=graph._templates)


class _Planner:
    """The most recently used plans of one function."""

    def __init__(self, fn: Callable[..., Any], passes: tuple[Pass, ...]) -> None:
        self._fn, self._passes = fn, passes
        self._plans: OrderedDict[Hashable, Graph] = OrderedDict()
        self._lock = threading.RLock()

    def plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Graph, list[Any]]:
        """The graph for these arguments, and the arrays to run it on."""
        context = trace_context()
        # Only tracing tells whether Python floats are inputs or fixed, so look for either plan.
        candidates = []
        with self._lock:
            for is_traced in (is_array_or_float, is_array):
                template, arrays = Template.split((args, kwargs), is_traced)
                key = (context, template.key(), tuple(map(jax.typeof, arrays)))
                known = self._plans.get(key)
                if known and known._templates and known._templates[0].can_stand_for(template):
                    self._plans.move_to_end(key)
                    return known, arrays
                candidates.append((key, arrays))
            graph = trace(self._fn, *args, **kwargs)
            for function in self._passes:
                graph = run_pass(function, graph)
            key, arrays = next(c for c in candidates if len(c[1]) == len(graph.inputs))
            # A closed-over tracer is valid only until the transformation around this call ends.
            if not any(isinstance(x, jax.core.Tracer) for x in graph._closed_over.values()):
                self._remember(key, graph)
            return graph, arrays

    def _remember(self, key: Hashable, graph: Graph) -> None:
        self._plans[key] = graph
        if len(self._plans) > MAX_PLANS:
            self._plans.popitem(last=False)
            warnings.warn(
                f"This function has been planned for more than {MAX_PLANS} signatures. Each new "
                "shape and each new Python int is one. Pad to a few shapes, and pass a changing "
                "number as an array.",
                stacklevel=4,
            )
