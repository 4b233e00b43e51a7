"""Choosing a device for each node from the `ctx_group` marks."""

from collections.abc import Iterator, Mapping
from typing import Any

from jax.extend.core import JaxprEqn, Var
from jax.extend.source_info_util import SourceInfo

from jaxgraph._attrs import read_attrs
from jaxgraph._core import Graph, Node, Note
from jaxgraph._errors import GraphError, did_you_mean
from jaxgraph._jax.source import short, user_line
from jaxgraph._jax.subjaxprs import subjaxprs
from jaxgraph._jax.types import byte_size, variables

Device = Any

_CURES = {
    "jit": "remove the shardings or the donation from that jax.jit",
    "remat2": "apply jax.checkpoint to each group by itself",
    "scan": "write the loop in Python",
    "while": "write the loop in Python",
}


def groups_of(node: Node) -> dict[str, SourceInfo]:
    """The groups of a node's work, which for a loop or a call is inside it, and a place of each."""
    if node.region:
        return {g: place for inner in node.region.nodes for g, place in groups_of(inner).items()}
    return {group: place for group, place in _groups_within(node.eqn, None) if group}


def _groups_within(eqn: JaxprEqn, inherited: Any) -> Iterator[tuple[Any, SourceInfo]]:
    group = read_attrs([eqn.source_info.name_stack]).get("ctx_group", inherited)
    inner = [inner for body in subjaxprs(eqn) for inner in body.eqns]
    if not inner:
        yield group, eqn.source_info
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
            for value in variables(node.inputs):
                home.setdefault(value, device)
    made = {value for node in nodes for value in node.outputs}
    home = {value: device for value, device in home.items() if value not in made}

    def follow_operands() -> None:
        for position, node in enumerate(nodes):
            placed = [value for value in variables(node.inputs) if value in home]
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
            wanted.update(dict.fromkeys(variables(node.inputs), devices[position]))
    home = wanted | home
    follow_operands()
    first = next(filter(None, devices))
    return [device or first for device in devices]


def notes_on_gathering(graph: Graph, devices: list[Device]) -> Iterator[Note]:
    """An unmarked loop or branch, as in optax.MultiSteps, draws all its operands to one device."""
    home: dict[Var, Device] = {}
    for node, device in zip(graph.nodes, devices, strict=True):
        sources = {home.setdefault(value, device) for value in variables(node.inputs)}
        if node.bodies and len(sources) > 1 and not groups_of(node):
            yield Note(
                f"runs as one program, so its operands on other devices move to {device} on every "
                "call. To keep them apart, use jnp.where or a Python loop.",
                node,
            )
        home.update(dict.fromkeys(node.outputs, device))


def _marked_device(node: Node, groups: Mapping[str, Device]) -> Device | None:
    places = groups_of(node)
    names = sorted(places)
    for name in names:
        if name not in groups:
            raise GraphError(
                f"{node} is in ctx_group {name!r}, which has no device."
                f"{did_you_mean(name, groups)} Add it to the map of passes.place, which has "
                f"{sorted(groups)}."
            )
    if len({groups[name] for name in names}) > 1:
        lines = " and ".join(short(user_line([places[name]])) for name in names)
        cure = "run place before other passes" if node.region else _CURES.get(node.op, "split it")
        raise GraphError(
            f"{node} runs as one program, but holds the groups {names}, from {lines}, on different "
            f"devices. Put it in one group, or {cure}."
        )
    return groups[names[0]] if names else None
