"""From a graph to nested boxes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from jax.extend.core import Literal, Var

from jaxgraph._analysis.module_paths import ModulePath
from jaxgraph._analysis.tree import NestedNode, NodeTree
from jaxgraph._core import Region
from jaxgraph._core.listing import body_name, literal_text, title_of, type_of
from jaxgraph._jax.subjaxprs import CALL, bodies_of
from jaxgraph._jax.types import Value

from . import ends
from .boxes import Box, Wire
from .heat import Heat
from .nesting import common_start, nest
from .phases import Arrangement


def build(tree: NodeTree, paths: Mapping[NestedNode, ModulePath], heat: Heat | None) -> Box:
    """The whole graph as one group."""
    graph, builder = tree.graph, _Builder(tree, paths, heat)
    wires = _Wires(graph._closed_over)
    inputs = []
    for value, end in zip(graph.inputs, ends.inputs_of(graph), strict=True):
        wire = wires.add(value, Wire(type_of(value), "" if end.has_box else end.name))
        if end.has_box:
            inputs.append(Box("input", end.name, [], [wire]))
    boxes = builder.boxes(tree.top, wires, None, 0)

    outputs, passed_on = [], []
    for result, end in zip(graph.outputs, ends.outputs_of(graph), strict=True):
        wire = wires.read(result)
        if end.has_box:
            outputs.append(Box("output", end.name, [wire], []))
        elif wire.name:
            passed_on.append(wire)
        else:
            wire.results.append(end.name)
    if passed_on:
        outputs.append(Box("output", "returned unchanged", passed_on, []))
    middle = builder.nested(boxes, [box.reads for box in outputs], 0)
    # Graphviz starts from this order, so fewer edges cross if it is that of first use.
    first_uses = dict.fromkeys(wire for box in boxes for wire in box.reads)
    turns = {wire: turn for turn, wire in enumerate(first_uses)}
    inputs.sort(key=lambda box: turns.get(box.writes[0], len(turns)))
    root = Box("scope", "graph", [], [], children=[*inputs, *middle, *outputs])
    for box in reversed(list(root.walk())) if heat else ():
        box.amount += sum(child.amount for child in box.children)
        if heat and box.amount:
            box.cost, box.share = heat.text(box.amount), heat.share(box.amount)
    return root


class _Wires:
    """The wire for each value of one body or region."""

    def __init__(self, constants: Iterable[Var] = ()) -> None:
        self._known = {value: [Wire(type_of(value), "constant")] for value in constants}

    def add(self, value: Var, wire: Wire) -> Wire:
        """A value that is added for several slots is read from each in turn."""
        self._known.setdefault(value, []).append(wire)
        return wire

    def read(self, value: Value) -> Wire:
        if isinstance(value, Literal):
            return Wire(type_of(value), literal_text(value), is_literal=True)
        waiting = self._known[value]
        return waiting.pop(0) if len(waiting) > 1 else waiting[0]


class _Builder:
    def __init__(
        self, tree: NodeTree, paths: Mapping[NestedNode, ModulePath], heat: Heat | None
    ) -> None:
        graph, self._paths = tree.graph, paths
        self._arrangement = Arrangement(tree, paths)
        self._amounts = heat.amounts if heat else {}
        # Each group takes a layout, so in a huge graph the tiniest scopes are only named.
        size = sum(len(node.region.nodes) if node.region else 1 for node in graph.walk())
        self._fewest = max(2, min(size // 1500, 8))
        self._notes: dict[object, list[str]] = defaultdict(list)
        for note in graph.notes:
            if note.node:
                self._notes[note.node._lineage].append(note.message)

    def boxes(
        self, nodes: Sequence[NestedNode], wires: _Wires, backend: str | None, depth: int
    ) -> list[Box]:
        boxes = []
        for nested in self._arrangement.arranged(nodes):
            node = nested.node
            reads = [wires.read(value) for value in node.inputs]
            writes = [wires.add(value, Wire(type_of(value))) for value in node.outputs]
            notes = self._notes.get(node._lineage, [])
            box = Box("op", title_of(node), reads, writes, node, node.source, notes, backend)
            box.scopes, box.calls = self._arrangement.scopes[nested], self._paths[nested].frames
            if node.region:
                self._fill_region(box, node.region, nested.children[0], depth + 1)
            elif node.bodies:
                self._fill_loop(box, nested, depth + 1)
            elif node.op == CALL and nested.children[0]:
                box.scopes = common_start([self._arrangement.scopes[x] for x in nested.children[0]])
            own = [nested] if box.is_group else nested.walk()
            box.amount = sum(self._amounts.get(x, 0) for x in own)
            boxes.append(box)
        return boxes

    def nested(
        self, boxes: list[Box], exits: list[list[Wire]], depth: int, shown: int = 0
    ) -> list[Box]:
        for position, box in enumerate(boxes):
            box.position = position
            for wire in box.reads:
                wire.last_read = position
        for wires in exits:
            for wire in wires:
                wire.last_read = math.inf
        return nest(boxes, shown, depth, self._fewest)

    def _fill_region(
        self, box: Box, region: Region, nodes: Sequence[NestedNode], depth: int
    ) -> None:
        box.kind, box.backend = "region", region.backend or ""
        wires = _Wires()
        box.entries = [
            [wires.add(value, Wire(outer.type, outer.name, outer.is_literal))]
            for value, outer in zip(region.inputs, box.reads, strict=True)
        ]
        inside = self.boxes(nodes, wires, box.backend, depth)
        box.exits = [[wires.read(value)] for value in region.outputs]
        box.scopes = common_start([child.scopes for child in inside])
        box.calls = common_start([child.calls for child in inside])
        box.children = self.nested(inside, box.exits, depth, len(box.scopes))

    def _fill_loop(self, box: Box, nested: NestedNode, depth: int) -> None:
        """Also for a branch or a checkpoint. Each body is a group, unless there is only one."""
        box.kind, node = "loop", nested.node
        box.entries, box.exits = [[] for _ in box.reads], [[] for _ in box.writes]
        bodies, insides = [], []
        start = int(node.op == "cond")  # after the index of the branch
        for position, (body, held) in enumerate(zip(node.bodies, bodies_of(node.eqn), strict=True)):
            wires, reads = _Wires(body._closed_over), []
            for index, value in enumerate(body.inputs):
                is_invariant = index < len(held.invariants)
                slot = start + index if is_invariant else index - len(body.inputs)
                reads.append(wires.add(value, _inside(box.reads[slot], value, is_invariant)))
                box.entries[slot].append(reads[-1])
            insides.append(self.boxes(nested.children[position], wires, box.backend, depth))
            writes = [wires.read(value) for value in body.outputs]
            group = Box("scope", body_name(node, position), reads, writes, source=box.source)
            group.entries, group.exits = [[wire] for wire in reads], [[wire] for wire in writes]
            if len(node.bodies) > 1:
                group.writes = [Wire(wire.type) for wire in writes]
            if (node.op, position) != ("while", 0):
                for suppliers, wire in zip(box.exits, group.writes, strict=True):
                    suppliers.append(wire)
            if node.op == "while":
                start += len(held.invariants)
            bodies.append(group)
        # A loop over whole steps is in no phase.
        box.scopes = common_start([box.scopes, *(x.scopes for inside in insides for x in inside)])
        for group, inside in zip(bodies, insides, strict=True):
            group.children = self.nested(inside, group.exits, depth, len(box.scopes))
        box.children = bodies if len(bodies) > 1 else bodies[0].children


def _inside(outer: Wire, value: Var, is_invariant: bool) -> Wire:
    """A body's input keeps the name of a weight, unless the loop carries and changes it."""
    inner = type_of(value)
    if is_invariant:
        return Wire(inner, outer.name, outer.is_literal)
    is_slice = outer.name and inner != outer.type
    return Wire(inner, f"{outer.name}[i]" if is_slice else "")
