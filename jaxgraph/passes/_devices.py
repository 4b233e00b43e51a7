"""Choosing a device for each node from the `ctx_group` marks."""

from collections.abc import Iterator, Mapping
from typing import Any

from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params

from jaxgraph._attrs import read_attrs
from jaxgraph._core import Graph, Node
from jaxgraph._errors import GraphError, did_you_mean
from jaxgraph._jax.types import byte_size

Device = Any


def groups_of(node: Node) -> set[str]:
    """The groups of the work that a node does, which for a loop or a call is inside it."""
    if node.region:
        return {group for inner in node.region.nodes for group in groups_of(inner)}
    return {group for group in _groups_within(node.eqn, None) if group}


def _groups_within(eqn: JaxprEqn, inherited: Any) -> Iterator[Any]:
    group = read_attrs([eqn.source_info.name_stack]).get("ctx_group", inherited)
    inner = [inner for body in jaxprs_in_params(eqn.params) for inner in body.eqns]
    if not inner:
        yield group
    for child in inner:
        yield from _groups_within(child, group)


def assign_devices(graph: Graph, groups: Mapping[str, Device]) -> list[Device]:
    """One device for each node. An unmarked node follows its largest placed operand, or failing
    that its first placed reader."""
    nodes = graph.nodes
    devices = [_marked_device(node, groups) for node in nodes]
    # A parameter lives where it is first used under a mark.
    home: dict[Var, Device] = {}
    for node, device in zip(nodes, devices, strict=True):
        if device:
            for value in _variables(node):
                home.setdefault(value, device)
    made = {value for node in nodes for value in node.outputs}
    home = {value: device for value, device in home.items() if value not in made}

    def follow_operands() -> None:
        for position, node in enumerate(nodes):
            placed = [value for value in _variables(node) if value in home]
            if not devices[position] and placed:
                # Where a result already is counts for more than where an input could be.
                devices[position] = home[max(placed, key=lambda v: (v in made, byte_size(v)))]
            if devices[position]:
                home.update(dict.fromkeys(node.outputs, devices[position]))

    follow_operands()
    wanted: dict[Var, Device] = {}
    for position, node in reversed(list(enumerate(nodes))):
        readers = (wanted[value] for value in node.outputs if value in wanted)
        devices[position] = devices[position] or next(readers, None)
        if devices[position]:
            wanted.update(dict.fromkeys(_variables(node), devices[position]))
    home = wanted | home
    follow_operands()
    first = next(filter(None, devices))
    return [device or first for device in devices]


def _marked_device(node: Node, groups: Mapping[str, Device]) -> Device | None:
    names = sorted(groups_of(node))
    for name in names:
        if name not in groups:
            raise GraphError(
                f"{node} is in ctx_group {name!r}, which has no device."
                f"{did_you_mean(name, groups)} Add it to the map of passes.place, which has "
                f"{sorted(groups)}."
            )
    if len({groups[name] for name in names}) > 1:
        raise GraphError(
            f"{node} runs as one program, but holds the groups {names}, on different devices. "
            "Put it in one group, write the loop in Python, or run place before other passes."
        )
    return groups[names[0]] if names else None


def _variables(node: Node) -> list[Var]:
    return [value for value in node.inputs if not isinstance(value, Literal)]
