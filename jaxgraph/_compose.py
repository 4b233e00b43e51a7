"""Letting a bundled pass see the program, whatever ran before it.

Regions are sealed, so a pass says how it gets past each earlier one. It *enters* regions that hold
plain JAX, and edits them as bodies. It *precedes* passes whose regions would cut through what it
looks for: it runs on the graph from before them, and they run again. Whatever else hides
something that it *seeks* gets a note.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from jax.extend.core import JaxprEqn

from ._core import Graph, Node, Note
from ._core.edit import close_calls, open_calls
from ._core.report import count
from ._jax.subjaxprs import CALL, nested_equations
from ._primitives import multiplies
from ._transform import Pass, check_graph

Function = TypeVar("Function", bound=Callable[..., Graph])

ENGINES = ("openvino", "auto")
ENCLOSING = ("place", "rematerialize")
"""Their regions only say where and when their nodes run."""
REPEATABLE = (*ENGINES, *ENCLOSING, "attention", "blockwise", "bfloat16", "channels_last")
"""They keep a program's meaning, so another pass may run ahead of them."""


@dataclasses.dataclass(frozen=True)
class Reach:
    """A decorator for a function of a graph and of options, which makes it compose."""

    name: str
    label: str
    """What notes call it."""
    precedes: Collection[str] = ()
    enters: Collection[str] = ()
    seeks: str = ""
    """What it works on, in words."""
    is_in: Callable[[Node, Sequence[JaxprEqn]], bool] | None = None
    """Whether a node with these equations inside it holds any of that."""
    idle: str = ""
    """The note for when it has changed nothing, and nothing else is to be said."""

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def composed(graph: Graph, **options: Any) -> Graph:
            check_graph(graph)
            return _apply(self, functools.partial(function, **options), graph)

        return cast(Function, composed)

    def finds(self, node: Node) -> bool:
        return self.is_in is not None and self.is_in(node, list(nested_equations(node.eqn)))


def engine_reach(name: str) -> Reach:
    """That of a backend in `ENGINES`."""
    return Reach(
        name,
        f"backend {name!r}",
        enters=ENCLOSING,
        seeks="a matmul or convolution",
        is_in=lambda node, _: bool(node.region) and multiplies(node.eqn),
    )


def maker_of(node: Node) -> str:
    """The bundled pass that made this call or region, or nothing."""
    return node.params["callee"].maker if node.op == CALL else node._maker


def is_engine_call(node: Node) -> bool:
    """Whether it is all that is left of an engine's region once its function is traced again."""
    return node.op == CALL and node.params["callee"].maker in ENGINES


class _Applied(NamedTuple):
    reach: Reach
    run: Pass
    before: Graph
    nodes: tuple[Node, ...]
    notes: Sequence[Note]


def _apply(reach: Reach, run: Pass, graph: Graph) -> Graph:
    history: Sequence[_Applied] = graph._history
    if history and history[-1].nodes is not graph.nodes:  # Someone else has edited it since.
        history = ()
    later = list(itertools.takewhile(lambda step: step.reach.name in REPEATABLE, history[::-1]))[
        ::-1
    ]
    for place, step in enumerate(later):
        if step.reach.name in reach.precedes and step.nodes != step.before.nodes:
            return _ahead_of(later[place:], reach, run, graph)
    result = _run_inside(reach, run, graph)
    step = _Applied(reach, run, graph, result.nodes, _new_notes(graph, result))
    return dataclasses.replace(result, _history=(*history, step))


def _ahead_of(later: Sequence[_Applied], reach: Reach, run: Pass, graph: Graph) -> Graph:
    before = later[0].before
    result = _apply(reach, run, before)
    if result.nodes == before.nodes:
        return graph.with_notes(*_new_notes(before, result))
    for step in later:
        result = _apply(step.reach, step.run, result)
    redone = {id(note) for step in later for note in step.notes}
    others = [note for note in _new_notes(before, graph) if id(note) not in redone]
    passed = " and ".join(
        dict.fromkeys(s.reach.label for s in later if s.reach.name in reach.precedes)
    )
    why = Note(f"{_sentence(reach.label)} runs ahead of {passed}, to see the program as a whole.")
    return result.with_notes(*others, why)


def _run_inside(reach: Reach, run: Pass, graph: Graph) -> Graph:
    def opens(node: Node) -> bool:
        if is_engine_call(node):
            return node.params["callee"].maker in reach.precedes and reach.finds(node)
        if node.op == CALL and node.params["callee"].is_editable:
            return node.params["callee"].maker in reach.enters
        return node._maker in reach.enters

    opened = open_calls(graph, opens)
    result = run(opened)
    notes = list(out_of_reach(reach, result, opened))
    if result.nodes == opened.nodes:
        notes[:0] = _new_notes(opened, result)
        return graph.with_notes(*(notes or [Note(reach.idle)] * bool(reach.idle)))
    notes += _nested_regions(reach, result, opened)
    return close_calls(result, opened, reach.name).with_notes(*notes)


def out_of_reach(reach: Reach, result: Graph, before: Graph) -> Iterator[Note]:
    """A note for each sealed node from `before` that hides something which the pass seeks."""
    earlier = {node._lineage for node in before.walk()} if reach.is_in else ()
    for node in result.walk() if earlier else ():
        maker = maker_of(node)
        if node._lineage not in earlier or node.bodies or maker == reach.name:
            continue
        if reach.finds(node):
            owner = maker or (node.region and node.region.backend)
            cure = (
                f"List {reach.name!r} before {owner!r}."
                if owner
                else "Apply it to the function inside it."
            )
            yield Note(
                f"left out by {reach.label}: it holds {reach.seeks} out of reach. {cure}", node
            )


def _nested_regions(reach: Reach, result: Graph, before: Graph) -> Iterator[Note]:
    """`Graph.regions` does not list those inside another."""
    known = set(before.regions)
    hosts = [n for n in result.walk() if n.bodies and (n.region in known or n.op == CALL)]
    made = {host: set(host.bodies[0].regions) - known for host in hosts}
    if total := len(set().union(*made.values())):
        hosts_with_regions = [host for host in hosts if made[host]]
        names = [str(host) for host in hosts_with_regions]
        more = f" and {count(len(names) - 1, 'other')}" if len(names) > 1 else ""
        yield Note(
            f"{_sentence(reach.label)} has {count(total, 'region')} inside {names[0]}{more}.",
            hosts_with_regions[0],
        )


def _new_notes(before: Graph, after: Graph) -> list[Note]:
    old = set(map(id, before.notes))
    return [note for note in after.notes if id(note) not in old]


def _sentence(label: str) -> str:
    return label if label.startswith(("passes.", "jg.")) else label[0].upper() + label[1:]
