"""Making a new graph from an old one. Equations are reused, never traced again."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Literal, Var

from jaxgraph._attrs import AttrValue, scope_name
from jaxgraph._errors import GraphError
from jaxgraph._jax.calls import CallMaker
from jaxgraph._jax.equations import rewire
from jaxgraph._jax.interpreter import Hook, Values, evaluate
from jaxgraph._jax.source import is_copy_of
from jaxgraph._jax.subjaxprs import CALL, Body, is_checkpoint, with_bodies
from jaxgraph._jax.types import Value, conform, dtype_of, is_float

from .inline import Inliner, calls_within, fixed_values
from .node import Node, Region
from .order import CycleError, describe_path, live_nodes, schedule
from .replacement import trace_replacement
from .view import GraphView

G = TypeVar("G", bound=GraphView)


class _Swap(NamedTuple):
    region: Region
    body: ClosedJaxpr
    # What the body takes the place of: the region's nodes, or the call that already holds them.
    positions: Sequence[int]
    inputs: Sequence[Value]
    outputs: Sequence[Var]


def replace(graph: G, replacements: Mapping[Region, Callable[..., Any]]) -> G:
    if not replacements:
        return graph
    calls = {node.region: node for node in graph.walk() if node.region}
    swaps: dict[GraphView, list[_Swap]] = defaultdict(list)
    owners: dict[Node, Region] = {}
    for region, function in replacements.items():
        if not isinstance(region, Region):
            raise GraphError(
                f"replace takes {{region: function}}, and got the key {region!r}. "
                "Make a region with graph.region(nodes)."
            )
        call = calls.get(region)
        nodes = [call] if call else [n for n in region.nodes if n not in region._borrowed]
        places = [graph._place_of(node) for node in nodes]
        for node in nodes:
            _claim(node, region, owners)
        boundary = call or region
        body = trace_replacement(region, function)
        positions = [position for _, position in places]
        swaps[places[0][0]].append(
            _Swap(region, body, positions, boundary.inputs, boundary.outputs)
        )

    maker = CallMaker()
    edited = _edit_subjaxprs(
        graph,
        lambda subjaxpr, nodes: (
            _Splicer(subjaxpr, nodes, maker).splice(swaps[subjaxpr]) if subjaxpr in swaps else None
        ),
    )
    gone = {node._lineage for node in owners}
    notes = tuple(n for n in graph.notes if not (n.node and n.node._lineage in gone))
    return dataclasses.replace(edited, notes=notes)


def without_dead_nodes(graph: G) -> G:
    """Without the top-level nodes that neither have an effect nor feed a result."""
    live = tuple(live_nodes(graph.nodes, graph.outputs))
    return graph if len(live) == len(graph.nodes) else dataclasses.replace(graph, nodes=live)


def retraced(graph: G, hook: Hook) -> G:
    """All its nodes run through the hook, and its results cast back to their types."""

    def run(*inputs: Any) -> list[Any]:
        results = Values.of(graph.jaxpr, inputs).run(graph.nodes, hook).read(graph.outputs)
        pairs = zip(results, graph.outputs, strict=True)
        return [
            conform(
                x.astype(dtype_of(v)) if is_float(v) and isinstance(x, jax.Array) else x, v.aval
            )
            for x, v in pairs
        ]

    traced = jax.make_jaxpr(run)(*(value.aval for value in graph.inputs))
    regions = {node.region.name: node for node in graph.walk() if node.region}
    new = Inliner(type(graph), {}, calls=regions).graph(traced, graph.inputs)
    parts = {name: getattr(new, name) for name in ("nodes", "outputs", "_closed_over", "_fixed")}
    return dataclasses.replace(graph, **parts)


def replace_bodies(graph: G, edited: Mapping[Node, Sequence[GraphView]]) -> G:
    """A graph in which these top-level nodes run other bodies, of the same types."""

    def with_own(node: Node) -> Node:
        eqn = with_bodies(node.eqn, [body.jaxpr for body in edited[node]])
        return dataclasses.replace(node, eqn=eqn, bodies=tuple(edited[node]) if node.bodies else ())

    nodes = tuple(with_own(node) if node in edited else node for node in graph.nodes)
    return dataclasses.replace(graph, nodes=nodes) if edited else graph


def set_attrs(graph: G, attrs: Mapping[Node, Mapping[str, AttrValue]]) -> G:
    subjaxprs = {graph._place_of(node)[0] for node in attrs}
    scopes = {node._lineage: scope_name(values) for node, values in attrs.items()}

    def mark(node: Node) -> Node:
        if node._lineage not in scopes:
            return node
        old = node.eqn.source_info
        new = old.replace(name_stack=old.name_stack.extend(scopes[node._lineage]))
        bodies = tuple(_enclose(body, old, new) for body in node.bodies)
        return dataclasses.replace(node, eqn=node.eqn.replace(source_info=new), bodies=bodies)

    return _edit_subjaxprs(
        graph,
        lambda subjaxpr, nodes: (
            dataclasses.replace(subjaxpr, nodes=tuple(map(mark, nodes)))
            if subjaxpr in subjaxprs
            else None
        ),
    )


def open_calls(graph: G, opens: Callable[[Node], bool]) -> G:
    """A graph in which these regions and calls show what they run as a body, for one pass."""

    def opened(subjaxpr: G, node: Node) -> Node:
        body = node._inside
        if body is None:
            held = Body(node.params["reference" if node.op == CALL else "jaxpr"], node.inputs)
            inliner = Inliner(
                type(subjaxpr), subjaxpr._fixed, node._enclosing, calls_within(node.region)
            )
            body = inliner.body(held, node.eqn.source_info)
        body = open_calls(body, opens)
        return dataclasses.replace(node, eqn=with_bodies(node.eqn, [body.jaxpr]), bodies=(body,))

    def edit(subjaxpr: G, nodes: tuple[Node, ...]) -> G | None:
        chosen = {n for n in nodes if (n.region or n.op == CALL) and not n.bodies and opens(n)}
        edited = tuple(opened(subjaxpr, node) if node in chosen else node for node in nodes)
        return dataclasses.replace(subjaxpr, nodes=edited) if chosen else None

    return _edit_subjaxprs(graph, edit)


def close_calls(graph: G, before: GraphView, maker: str) -> G:
    """Undo `open_calls` after the pass `maker` has turned `before` into `graph`."""
    known = {node._lineage: node.bodies for node in before.walk()}

    def is_open(node: Node) -> bool:
        is_call = node.region or (node.op == CALL and not is_checkpoint(node.eqn))
        return bool(is_call and node.bodies)

    def is_edited(node: Node) -> bool:
        return node.bodies != known.get(node._lineage)

    def closed(node: Node) -> Node:
        if node.region and node._lineage not in known:
            return dataclasses.replace(node, _maker=maker)
        if not is_open(node):
            return node
        (body,), region = node.bodies, node.region
        if region and is_edited(node):
            region = dataclasses.replace(region, _edited=node.params["jaxpr"])
        return dataclasses.replace(node, bodies=(), region=region, _inside=body)

    # A call's kernel was made for the reference that it had.
    calls = [node for node in graph.walk() if node.op == CALL and is_open(node)]
    stale = [graph.region([node]) for node in calls if is_edited(node)]
    graph = replace(graph, {region: partial(_remade, region) for region in stale})

    def edit(subjaxpr: G, nodes: tuple[Node, ...]) -> G | None:
        edited = tuple(map(closed, nodes))
        return None if edited == nodes else dataclasses.replace(subjaxpr, nodes=edited)

    return _edit_subjaxprs(graph, edit)


def _remade(region: Region, *inputs: Any) -> list[Any]:
    def remake(node: Node, operands: list[Any]) -> Any:
        return node.params["callee"].remake(partial(evaluate, node.bodies[0].jaxpr))(*operands)

    return region._run(inputs, remake)


def _enclose(body: GraphView, old: object, new: Any) -> GraphView:
    """The body, with its nodes inheriting from the record `new` in place of `old`."""
    nodes = tuple(
        dataclasses.replace(
            node,
            bodies=tuple(_enclose(inner, old, new) for inner in node.bodies),
            _enclosing=tuple(new if record is old else record for record in node._enclosing),
        )
        for node in body.nodes
    )
    return dataclasses.replace(body, nodes=nodes)


def _claim(node: Node, region: Region, owners: dict[Node, Region]) -> None:
    for held in (node, *(inner for body in node.bodies for inner in body.walk())):
        if owners.setdefault(held, region) is not region:
            raise GraphError(
                f"{held} is in both {owners[held]} and {region}. "
                "Replace overlapping regions in separate steps."
            )


def _edit_subjaxprs(subjaxpr: G, edit: Callable[[Any, tuple[Node, ...]], Any]) -> G:
    """Apply `edit(subjaxpr, nodes)` to each body and then to the graph; None means no change."""

    def with_edited_bodies(node: Node) -> Node:
        bodies = tuple(_edit_subjaxprs(body, edit) for body in node.bodies)
        if bodies == node.bodies:
            return node
        eqn = with_bodies(node.eqn, [body.jaxpr for body in bodies])
        return dataclasses.replace(node, eqn=eqn, bodies=bodies)

    nodes = tuple(with_edited_bodies(node) if node.bodies else node for node in subjaxpr.nodes)
    unedited = subjaxpr if nodes == subjaxpr.nodes else dataclasses.replace(subjaxpr, nodes=nodes)
    return edit(subjaxpr, nodes) or unedited


class _Splicer:
    """Rebuilds one graph or body with some of its nodes swapped out."""

    def __init__(self, subjaxpr: GraphView, nodes: tuple[Node, ...], maker: CallMaker) -> None:
        self._subjaxpr, self._nodes, self._maker = subjaxpr, nodes, maker
        self._built = Inliner(type(subjaxpr), subjaxpr._fixed, nodes[0]._enclosing)
        # What now stands for a value. With a slot for each edge, each reader takes the next one.
        self._stand_ins: dict[Var, list[Value]] = {}

    def splice(self, swaps: Sequence[_Swap]) -> GraphView:
        subjaxpr, built = self._subjaxpr, self._built
        try:
            steps = schedule(subjaxpr._predecessors, (swap.positions for swap in swaps))
        except CycleError as cycle:
            path = describe_path([self._nodes[position] for position in cycle.path])
            raise GraphError(
                f"These regions would wait for their own results, along {path}. "
                "Take the nodes on that path into one region, or split a region there."
            ) from None
        swap_at = {swap.positions[0]: swap for swap in swaps}
        for step in steps:
            if swap := swap_at.get(step):
                self._emit_swap(swap)
            else:
                self._emit_node(self._nodes[step])
        return dataclasses.replace(
            subjaxpr,
            nodes=tuple(built.nodes),
            outputs=tuple(self._read(subjaxpr.outputs)),
            _closed_over={**subjaxpr._closed_over, **built.constants},
            _fixed={**subjaxpr._fixed, **fixed_values(built.constants)},
            _is_high=subjaxpr._is_high or any(swap.body.jaxpr.is_high for swap in swaps),
        )

    def _emit_node(self, node: Node) -> None:
        if self._stand_ins and (inputs := self._read(node.eqn.invars)) != node.eqn.invars:
            node = dataclasses.replace(node, eqn=rewire(node.eqn, inputs))
        self._built.nodes.append(node)

    def _emit_swap(self, swap: _Swap) -> None:
        region, first = swap.region, self._nodes[swap.positions[0]]
        inputs = self._read(swap.inputs)
        results: Sequence[Value]
        if region.name is None:
            self._built.calls, self._built.enclosing = calls_within(region), first._enclosing
            is_rerun = is_copy_of(node.eqn.source_info for node in region.nodes)
            results = self._built.inline(swap.body, inputs, first.eqn.source_info, is_rerun)
        else:
            first_slot = {value: slot for slot, value in reversed(list(enumerate(swap.outputs)))}
            results = outputs = [
                value if first_slot[value] == slot else Var(value.aval)
                for slot, value in enumerate(swap.outputs)
            ]
            eqn = self._maker.call(region.name, swap.body, inputs, outputs, beside=first.eqn)
            self._built.nodes.append(Node(eqn, (), region, first._enclosing))
            if len(first_slot) == len(outputs):
                return
        for value, result in zip(reversed(swap.outputs), reversed(results), strict=True):
            self._stand_ins.setdefault(value, []).append(result)

    def _read(self, values: Sequence[Value]) -> list[Value]:
        return [self._stand_in(value) for value in values]

    def _stand_in(self, value: Value) -> Value:
        if isinstance(value, Literal) or not (waiting := self._stand_ins.get(value)):
            return value
        return waiting.pop() if len(waiting) > 1 else waiting[0]
