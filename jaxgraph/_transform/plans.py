"""Making the plans of a function, finding them again, and running them."""

import dataclasses
import functools
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax

from jaxgraph._core import Graph
from jaxgraph._core.signature import Template, is_array, is_array_or_float
from jaxgraph._core.trace import Recording, record
from jaxgraph._errors import GraphError
from jaxgraph._jax.interpreter import evaluate
from jaxgraph._jax.jitted import CallSite, JitOptions, jit_context, shardings_of, without_jit
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.types import as_array, describe, same_shape_and_dtype

Pass: TypeAlias = Callable[[Graph], Graph]

# A plan may hold a compiled engine with its own copy of the weights.
MAX_PLANS = 64


def reads_call_site(function: Pass) -> Pass:
    """Marks a pass that uses `Graph._site`, so that other shardings get a plan of their own."""
    vars(function)["_reads_call_site"] = True
    return function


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


class Planned:
    """A graph after its passes, and the options of the jit that was around it, if one was."""

    def __init__(self, graph: Graph, options: JitOptions | None) -> None:
        assert graph._templates, "it was traced, so it knows its arguments"
        self.graph, self.options = graph, options
        self.arguments, self.result = graph._templates
        self._compiled = _compiled(graph, options) if options else None

    def run(self, arrays: Sequence[Any]) -> Any:
        if self._compiled:
            return self.result.fill(self._compiled(*arrays))
        pairs = zip(arrays, self.graph.inputs, strict=True)
        return self.graph._run([as_array(x, value.aval) for x, value in pairs])


def _compiled(graph: Graph, options: JitOptions) -> Callable[..., Any]:
    """The graph as one program, on flat arrays. What was an operand of the jit is one again."""
    bound = {v: x for v, x in graph._closed_over.items() if id(x) in options.operands}

    def run(*arrays: Any) -> list[Any]:
        constants = {**graph._closed_over, **dict(zip(bound, arrays, strict=False))}
        jaxpr = dataclasses.replace(graph, _closed_over=constants).jaxpr
        return evaluate(jaxpr, *arrays[len(bound) :])

    takes = jax.tree.structure(((0,) * (len(bound) + len(graph.inputs)), {}))
    gives = jax.tree.structure([0] * len(graph.outputs))
    operands = list(bound.values())
    return functools.partial(options.with_operands(operands).apply(run, takes, gives), *operands)


def _call_site(arrays: Sequence[Any], options: JitOptions | None) -> CallSite:
    found, unknown = shardings_of(arrays), [None] * len(arrays)
    stated = (getattr(x, "sharding", x) for x in (options.in_shardings if options else unknown))
    shardings = [given or own for given, own in zip(stated, found or unknown, strict=True)]
    return CallSite(shardings, found is not None or all(shardings), options)


class PlanCache:
    """The most recently used plans of one function. A copy or a pickle starts with none."""

    def __init__(self, fn: Callable[..., Any], passes: tuple[Pass, ...]) -> None:
        self.fn, self.passes = fn, passes
        self._reads_site = any(getattr(x, "_reads_call_site", False) for x in passes)
        self._known: OrderedDict[Hashable, Planned] = OrderedDict()
        self._lock = threading.RLock()

    def __getstate__(self) -> tuple[Any, ...]:
        return self.fn, self.passes

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        type(self).__init__(self, *state)

    def graph(self, /, *args: Any, **kwargs: Any) -> Graph:
        return self.find(args, kwargs)[0].graph

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Planned, list[Any]]:
        """The plan for these arguments, and the arrays to run it on."""
        context = jit_context()
        # Only tracing tells whether Python floats are inputs or fixed, so look for either plan.
        candidates = []
        with self._lock:
            for is_traced in (is_array_or_float, is_array):
                template, arrays = Template.split((args, kwargs), is_traced)
                key = (context, template.key(), self._types(arrays))
                if (known := self._recall(key)) and known.arguments.can_stand_for(template):
                    return known, arrays
                candidates.append((key, arrays))
            recording = record(self.fn, (args, kwargs))
            key, arrays = next(c for c in candidates if len(c[1]) == len(recording.jaxpr.in_avals))
            self._remember(key, planned := self._plan(recording, arrays))
            return planned, arrays

    def _types(self, arrays: Sequence[Any]) -> Hashable:
        return tuple(map(jax.typeof, arrays)), self._reads_site and shardings_of(arrays)

    def _plan(
        self, recording: Recording, arrays: Sequence[Any], otherwise: JitOptions | None = None
    ) -> Planned:
        """The passes see a function that is one `jit` as they would see it without that."""
        jaxpr, options = without_jit(recording.jaxpr, is_jitted=otherwise is not None)
        graph = recording._replace(jaxpr=jaxpr).graph()
        if self._reads_site:
            graph = dataclasses.replace(graph, _site=_call_site(arrays, options or otherwise))
        graph = self._run_passes(graph)
        if not graph._not_traceable:
            return Planned(graph, options or otherwise)
        # It cannot be jitted again, so a jit with something to lose stays where it was.
        if options and not options.is_plain:
            graph = self._run_passes(recording.graph())
        return Planned(graph, None)

    def _run_passes(self, graph: Graph) -> Graph:
        for function in self.passes:
            graph = run_pass(function, graph)
        return graph

    def _recall(self, key: Hashable) -> Planned | None:
        if known := self._known.get(key):
            self._known.move_to_end(key)
        return known

    def _remember(self, key: Hashable, planned: Planned) -> None:
        # A closed-over tracer is valid only until the transformation around this call ends.
        if any(isinstance(x, jax.core.Tracer) for x in planned.graph._closed_over.values()):
            return
        self._known[key] = planned
        if len(self._known) > MAX_PLANS:
            self._known.popitem(last=False)
            warnings.warn(
                f"This function has been planned for more than {MAX_PLANS} signatures. Each new "
                "shape and each new Python int that is fixed is one. Pad to a few shapes, and "
                "pass a changing number as an array.",
                stacklevel=4,
            )
