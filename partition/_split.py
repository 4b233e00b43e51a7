"""The pass that applies backends to a graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ParamSpec, TypeAlias, TypeVar

from jaxgraph._core import Graph, Note
from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.tracing import default_platform
from jaxgraph._transform import Pass, Transformed, run_pass, transform

from ._backend import Backend
from ._bundled import load
from ._offload import offload
from ._options import Step, with_options
from ._regions import RegionFinder
from ._select import AttrSelector, OpSelector

P = ParamSpec("P")
R = TypeVar("R")
Backends: TypeAlias = str | Backend | Sequence[str | Step]


def optimize_for(
    fn: Callable[P, R], backend: Backends, dedup_subgraph: bool = True, **options: Any
) -> Transformed[P, R]:
    """`transform(fn, partition.split(backend, ...))`: `fn`, with its regions run by a backend.

    >>> fast = optimize_for(lambda x: jnp.exp(x) + 1, Backend("mine", by_op("exp", "add")))
    >>> print(fast(0.0), repr(fast.graph(0.0)))
    2.0 <Graph: 1 node, 1 region, 0 notes>
    """
    return transform(fn, _split(backend, dedup_subgraph, options, fn))


def split(backend: Backends, dedup_subgraph: bool = True, **options: Any) -> Pass:
    """A pass that forms the backend's regions, in loop and branch bodies too, and lowers them.

    `backend` is a name, a `Backend`, or a list of those and of passes to run in order. With
    `dedup_subgraph`, a region has one slot for each distinct value on its boundary; without it,
    one for each edge. `options` go to those of the backend's functions that name them.
    """
    return _split(backend, dedup_subgraph, options, None)


def _split(
    backend: Backends, dedup_subgraph: bool, options: dict[str, Any], fn: Callable[..., Any] | None
) -> Pass:
    if not isinstance(dedup_subgraph, bool):
        raise GraphError(
            f"dedup_subgraph is {dedup_subgraph!r} at {short(current_line())}. "
            "Give True or False, and pass a backend's options by keyword."
        )
    steps = with_options(_resolve(backend), {**options, "dedup_subgraph": dedup_subgraph}, fn)

    def split_pass(graph: Graph) -> Graph:
        if not isinstance(graph, Graph):
            raise GraphError(
                f"{short(current_line())} gives a {type(graph).__name__} to a pass, which takes a "
                "Graph. Use jg.trace(fn, *args) first, or jg.optimize_for(fn, backend)."
            )
        return _run_steps(steps, dedup_subgraph, graph)

    return split_pass


def _resolve(backend: Backends) -> list[Step]:
    listed = isinstance(backend, list | tuple)
    steps: list[Step] = []
    for step in backend if isinstance(backend, list | tuple) else [backend]:
        if isinstance(step, str):
            steps.append(load(step))
        elif isinstance(step, Backend) or (listed and callable(step)):
            steps.append(step)
        else:
            raise GraphError(
                f"{short(current_line())} gives {step!r} as a backend. Give a name such as "
                "'openvino', or partition.Backend(name, select=...)."
            )
    return steps


def _run_steps(steps: Sequence[Step], dedup_subgraph: bool, graph: Graph) -> Graph:
    for step in steps:
        if not isinstance(step, Backend):
            graph = run_pass(step, graph)
        elif step.platforms is not None and (platform := default_platform()) not in step.platforms:
            graph = graph.with_notes(
                Note(
                    f"Backend {step.name!r} runs on {' and '.join(step.platforms)}, and the "
                    f"default device is a {platform.upper()}, so the graph is left to XLA. To use "
                    "it, call the function under jax.default_device(...)."
                )
            )
        else:
            graph = _run_steps(step.passes, dedup_subgraph, graph)
            graph = _apply(step, dedup_subgraph, graph) if step.select is not None else graph
    return graph


def _apply(backend: Backend, dedup_subgraph: bool, graph: Graph) -> Graph:
    found = RegionFinder(backend, dedup_subgraph, graph)
    select = backend.select
    notes = select.unmatched(graph) if isinstance(select, OpSelector | AttrSelector) else []
    if (annotate := backend.annotate) is not None:
        attrs = {r: annotate(r) if callable(annotate) else annotate for r in found.accepted}
        graph = graph.with_attrs({node: attrs[r] for r in attrs for node in r.nodes})
    elif backend.lower and not backend.differentiable:
        redo = partial(_apply, backend, dedup_subgraph)
        calls = {r: offload(r, lowered, backend, redo) for r, lowered in found.accepted.items()}
        graph = graph.replace(calls)
    else:
        graph = graph.replace(found.accepted)
    return graph.with_notes(*notes, *found.notes)
