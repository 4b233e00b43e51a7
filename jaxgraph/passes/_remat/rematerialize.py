"""The pass that trades computation for memory in the backward pass."""

from functools import partial

from jaxgraph._compose import ENGINES, Reach, is_engine_call
from jaxgraph._core import Graph, Note
from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.subjaxprs import is_checkpoint
from jaxgraph._transform import Pass, reads_call_site

from .budget import (
    check_budget,
    check_fixed_shapes,
    mebibytes,
    note_on_repeats,
    notes_on_budget,
    within_budget,
)
from .checkpoint import NAME
from .marks import forced_groups
from .obstacles import is_forced, notes_on_obstacles, notes_on_step
from .plans import Cuts, choose, plain_need
from .saved import CHUNKED
from .scans import in_chunks
from .spans import Path, free_names, recompute, recompute_spans, subjaxpr_at
from .steps import Fitter, is_differentiated, with_marks, with_square_root
from .target import device_model, platform_of

_UNUSED_STAGES = (
    "Cuts at the mirror_stage marks would save nothing, so others are chosen. Neighbouring scopes "
    "with one label are one stage: give each its own, such as the layer's number."
)


def rematerialize(budget: float | None = None) -> Pass:
    """A pass that makes a backward pass need less memory: that of a train step, or of a loss which
    is differentiated afterwards.

    It recomputes the nodes marked `force_mirroring`. With no such marks, or with a budget, it
    chooses cuts itself, at `mirror_stage` marks if it can. With no budget it aims at the square
    root of the memory. With one, in bytes, it recomputes as little as fits.

    >>> def loss(x):
    ...     for _ in range(16):
    ...         x = jnp.tanh(x)
    ...     return x.sum()
    >>> transform(loss, rematerialize()).graph(jnp.ones(100)).regions[0].name
    'recompute_0'
    """
    check_budget(budget, "rematerialize", "budget")

    @reads_call_site
    @Reach(
        NAME,
        "passes.rematerialize",
        precedes=("channels_last", *ENGINES),
        enters=["place"],
        is_in=lambda node, _: is_engine_call(node),
    )
    def rematerialize_pass(graph: Graph) -> Graph:
        has_marks = any(map(is_forced, graph.walk()))
        if budget is not None:
            check_fixed_shapes(graph)
        if is_differentiated(graph):
            return _in_step(graph, budget, has_marks)
        notes = notes_on_obstacles(graph)
        graph = recompute(graph, list(forced_groups(graph)))
        if budget is not None or not has_marks:
            graph = _choose_and_cut(graph, budget, notes)
        return graph.with_notes(*notes)

    return rematerialize_pass


def _in_step(graph: Graph, budget: float | None, has_marks: bool) -> Graph:
    device = device_model(graph, platform_of(graph), is_cautious=budget is not None)
    start = with_marks(graph, device) if has_marks else graph
    notes = notes_on_step(graph)
    if budget is not None:
        result, found = within_budget(
            partial(Fitter(device).fitted, start), budget, device, "budget"
        )
        notes += notes_on_budget(result, found, budget, device)
    else:
        result = start if has_marks else with_square_root(graph, device)
        before, after = (mebibytes(device.estimate(x)) for x in (graph, result))
        said = f"By estimate, the temporary memory goes from {before} to {after}."
        notes.append(
            Note(f"No cut would save much of an estimated {before}." if result is graph else said)
        )
    return result.with_notes(note_on_repeats(graph, result), *notes)


def _choose_and_cut(graph: Graph, budget: float | None, obstacles: list[Note]) -> Graph:
    refusal = f"The function called at {short(current_line())} cannot"
    plain = plain_need(graph)
    edited, plan = _cut(graph, (), budget)
    if budget is not None and plan.need > budget:
        raise GraphError(
            f"{refusal} fit its backward pass in budget={budget:,.0f} bytes. The least that it can "
            f"reach is about {plan.need:,} bytes. Raise the budget, or use a smaller batch."
            + "".join(f"\n{note}" for note in obstacles[:3])
        )
    if edited is graph:
        reason = "it fits the budget" if budget is not None else "no cut would save much"
        return graph.with_notes(Note(f"No cuts are chosen: {reason} (about {plain:,} bytes)."))
    if plan.ignores_stages:
        edited = edited.with_notes(Note(_UNUSED_STAGES))
    summary = f"Recomputation takes the backward pass from about {plain:,} bytes to {plan.need:,}."
    return edited.with_notes(Note(summary))


def _cut(graph: Graph, path: Path, budget: float | None) -> tuple[Graph, Cuts]:
    """Cut a graph or body, and the bodies in it that are worth it or that the budget needs."""
    subjaxpr = subjaxpr_at(graph, path)
    plan = choose(subjaxpr, budget)
    deeper = graph
    for position in plan.heavy if budget is None or plan.need > budget else ():
        for index in range(len(subjaxpr.nodes[position].bodies)):
            deeper, _ = _cut(deeper, (*path, (position, index)), None)
    if deeper is not graph:
        other = choose(subjaxpr_at(deeper, path), budget)
        checkpointed = any(is_checkpoint(subjaxpr.nodes[position].eqn) for position in plan.heavy)
        repeats_twice = other.spans or other.chunks or checkpointed
        if other.need < plan.need * (0.5 if repeats_twice and budget is None else 1):
            graph, plan, subjaxpr = deeper, other, subjaxpr_at(deeper, path)
    # Named, so that each scan stays one node and the spans keep their positions.
    names = free_names(graph, "chunked_scan")
    regions = {
        graph.region([subjaxpr.nodes[p]], name=next(names), backend=CHUNKED): sizes
        for p, sizes in plan.chunks.items()
    }
    graph = graph.replace({region: in_chunks(region, sizes) for region, sizes in regions.items()})
    return recompute_spans(graph, path, plan.spans), plan
