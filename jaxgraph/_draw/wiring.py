"""The ports on each box, and the edges among a group's children."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from .boxes import Box, Port, Wire

BOUNDARY = -1
"""Stands for a child's index at the end of an edge that enters or leaves the group."""

# Up to these numbers, each slot has a port of its own.
_MOST_PORTS = 8
_MOST_UNMARKED = 2
_MOST_NAMED = 3


class End(NamedTuple):
    child: int
    port: int


class Edge(NamedTuple):
    tail: End
    head: End
    text: str
    is_labelled: bool
    """False where the same label stands just outside the group."""


def connect(group: Box) -> list[Edge]:
    """Give ports to the children of a group that has its own, and return the edges among them.

    Edges are in the order of their heads. Wires that join the same two ports share an edge.
    """
    tails = {
        wire: End(BOUNDARY, number)
        for number, port in enumerate(group.inlets)
        for slot in port.slots
        for wire in group.entries[slot]
    }
    leaving = [
        [wire for slot in port.slots for wire in group.exits[slot]] for port in group.outlets
    ]
    readers: dict[Wire, set[int]] = defaultdict(set)
    for index, wires in enumerate([*(child.reads for child in group.children), *leaving]):
        for wire in wires:
            readers[wire].add(index)
    destinations = {wire: frozenset(indices) for wire, indices in readers.items()}

    bundles: dict[tuple[End, End], dict[Wire, None]] = defaultdict(dict)
    for index, child in enumerate(group.children):
        child.inlets = _ports(child, child.reads, tails)
        child.outlets = _ports(child, child.writes, destinations)
        for number, port in enumerate(child.inlets):
            for wire in (child.reads[slot] for slot in port.slots if port.is_wired):
                bundles[tails[wire], End(index, number)][wire] = None
        for number, port in enumerate(child.outlets):
            tails |= dict.fromkeys((child.writes[slot] for slot in port.slots), End(index, number))
    for number, wires in enumerate(leaving):
        for wire in wires:
            if wire in tails:
                bundles[tails[wire], End(BOUNDARY, number)][wire] = None

    def is_labelled(tail: End, head: End) -> bool:
        if group.kind == "loop" or BOUNDARY not in (tail.child, head.child):
            return True
        if tail.child == BOUNDARY:
            return len(group.inlets[tail.port].slots) > 1
        slots = group.outlets[head.port].slots
        return len(slots) > 1 or group.writes[slots[0]].last_read < 0

    return [Edge(*ends, _text(list(wires)), is_labelled(*ends)) for ends, wires in bundles.items()]


def _ports(box: Box, wires: list[Wire], peers: Mapping[Wire, Hashable]) -> list[Port]:
    """Too many slots share ports by what is at their other end."""
    wired = [slot for slot, wire in enumerate(wires) if not wire.name]
    if not box.is_group:
        return [Port(wired, is_wired=True)]
    shared: dict[Hashable, list[int]] = defaultdict(list)
    are_few = len(wired) <= (_MOST_PORTS if box.has_slots else _MOST_UNMARKED)
    for slot in wired:
        shared[slot if are_few else peers.get(wires[slot])].append(slot)
    bundles = list(shared.values())
    if len(bundles) > _MOST_PORTS:
        rest = sorted(slot for bundle in bundles[_MOST_PORTS - 1 :] for slot in bundle)
        bundles[_MOST_PORTS - 1 :] = [rest]
    ports = [Port(bundle, is_wired=True) for bundle in bundles]
    named = [slot for slot, wire in enumerate(wires) if wire.name and box.has_slots]
    if len(named) > _MOST_NAMED:
        return [*ports, Port(named, is_wired=False)]
    return sorted([*ports, *(Port([slot], is_wired=False) for slot in named)])


def _text(wires: list[Wire]) -> str:
    if len(wires) == 1:
        return wires[0].type
    same = all(wire.type == wires[0].type for wire in wires)
    return f"{len(wires):,} x {wires[0].type}" if same else f"{len(wires):,} arrays"
