"""What keeps a node from being recomputed, and the notes that say so."""

from collections.abc import Iterator

from jax.extend.core import JaxprEqn

from jaxgraph._attrs import read_attrs
from jaxgraph._core import Graph, Node, Note
from jaxgraph._jax.equations import is_ordered, moves_between_devices
from jaxgraph._jax.names import is_backward
from jaxgraph._jax.subjaxprs import nested_equations


def is_forced(node: Node) -> bool:
    return node.attrs.get("force_mirroring") is True


def obstacle(node: Node) -> str | None:
    """Why the node must run exactly once."""
    if is_ordered(node.eqn):
        return "it has an effect"
    inner = list(nested_equations(node.eqn))
    if any(eqn.primitive.name == "rng_uniform" for eqn in (node.eqn, *inner)):
        return "it draws other numbers each time"
    if moves_between_devices(node.eqn):
        return "it moves a value between devices"
    if node.attrs.get("force_mirroring") is False or False in map(_mirroring, inner):
        return "it is marked force_mirroring=False"
    return None


def notes_on_obstacles(graph: Graph) -> list[Note]:
    """One note for each reason and source line."""
    notes: dict[tuple[str, str], Note] = {}
    for node, message in _remarks(graph):
        notes.setdefault((message, node.source), Note(message, node))
    backward = next((node for node in graph.nodes if is_backward(node.eqn)), None)
    if backward:
        message = (
            "this is part of a backward pass already, whose memory stays as it is. To save it, "
            "transform the loss and differentiate the result."
        )
        return [Note(message, backward), *notes.values()]
    return list(notes.values())


def _remarks(graph: Graph) -> Iterator[tuple[Node, str]]:
    for node in graph.walk():
        if (node.outputs or is_forced(node)) and (reason := obstacle(node)):
            yield node, f"not recomputed, as {reason}."
        elif node.bodies or node.region or is_forced(node):
            continue
        elif node.op == "shard_map":
            yield node, "no cut or mark inside it is used. Transform the function that it wraps."
        elif any(map(_mirroring, nested_equations(node.eqn))):
            yield node, "force_mirroring inside a custom derivative is not used. Mark the call."


def _mirroring(eqn: JaxprEqn) -> object:
    return read_attrs([eqn.source_info.name_stack]).get("force_mirroring")
