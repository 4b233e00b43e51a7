"""What keeps a node from being recomputed, and the notes that say so."""

from collections.abc import Iterator

from jax.extend.core import JaxprEqn

from jaxgraph._attrs import read_attrs
from jaxgraph._core import Graph, Node, Note
from jaxgraph._jax.calls import donated_inputs
from jaxgraph._jax.equations import is_ordered, moves_between_devices
from jaxgraph._jax.subjaxprs import equations, nested_equations

_NOT_REPEATED = {
    "random_bits",
    "random_gamma",
    "threefry2x32",
    "rng_bit_generator",
    "pure_callback",
}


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


def obstacle_in_step(node: Node) -> str | None:
    """Where the backward pass is at hand, a mask can be kept in place of drawing it again."""
    if not _NOT_REPEATED.isdisjoint(eqn.primitive.name for eqn in equations(node.eqn)):
        return "it draws random numbers or calls back"
    return "it donates an array" if donated_inputs(node.eqn) else obstacle(node)


def notes_on_obstacles(graph: Graph) -> list[Note]:
    """One note for each reason and source line."""
    notes: dict[tuple[str, str], Note] = {}
    for node, message in _remarks(graph):
        notes.setdefault((message, node.source), Note(message, node))
    return list(notes.values())


def notes_on_step(graph: Graph) -> list[Note]:
    """For a graph that holds its backward pass: what the user could change, once for each line."""
    notes: dict[tuple[str, str], Note] = {}
    for node in graph.walk():
        if node.outputs and not node._is_backward and (reason := obstacle(node)):
            notes.setdefault((reason, node.source), Note(f"not recomputed, as {reason}.", node))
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
