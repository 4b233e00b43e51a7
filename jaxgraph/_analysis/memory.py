"""An estimate of a graph's temporary memory, with no compiler at hand.

XLA fuses cheap nodes into their readers, so their results take no memory, and what they read stays
alive in their place.
"""

from collections import defaultdict

from jax.extend.core import Var

from jaxgraph._core import Graph, Node
from jaxgraph._core.call import Call
from jaxgraph._jax.subjaxprs import CALL, primal_of
from jaxgraph._jax.types import byte_size, variables
from jaxgraph._primitives import ELEMENTWISE, MOVES, REDUCTIONS, VIEWS

from .index import Index, index

_FUSED = {*ELEMENTWISE, *MOVES, "iota", "bitcast_convert_type"}
_FUSING = {*_FUSED, *REDUCTIONS, "gather", "argmax", "argmin"}
# XLA stores these if they have several readers. It computes the others again for each.
_COSTLY = {"div", "erf", "erfc", "exp", "log", "log1p", "logistic", "pow", "rsqrt", "sqrt", "tanh"}


def temporary_bytes(graph: Graph, platform: str) -> int:
    """The most that is alive at once, without the arguments and the results."""
    if graph.regions:
        graph = Graph.from_jaxpr(graph.jaxpr)
    facts = index(graph)
    last_read: dict[Var, int] = {}
    stored: set[Var] = set()
    for position, node in reversed(list(enumerate(facts.live))):
        if _is_stored(facts, node):
            stored.update(value for value in node.outputs if value not in facts.returned)
        else:
            position = max(last_read.get(value, position) for value in node.outputs)
        for value in variables(node.eqn.invars):
            last_read[value] = max(last_read.get(value, 0), position)
    freed: dict[int, int] = defaultdict(int)
    scratch: dict[int, int] = {}
    alive = peak = 0
    for position, node in enumerate(facts.live):
        for value in stored.intersection(node.eqn.outvars):
            alive += byte_size(value)
            freed[last_read.get(value, position)] += byte_size(value)
        # An elementwise result may take its operand's place.
        reused = freed[position] if node.op in ELEMENTWISE else 0
        peak = max(peak, alive - reused + _inside(node, platform, scratch))
        alive -= freed.pop(position, 0)
    return peak


def _is_stored(facts: Index, node: Node) -> bool:
    if node.op not in _FUSED or not facts.returned.isdisjoint(node.eqn.outvars):
        return True
    if node.op in VIEWS - ELEMENTWISE:
        source = facts.producer(node.inputs[0])
        if source is None or source.op not in _FUSED:
            return False
    readers = [user for value in node.eqn.outvars for user in facts.live_users(value)]
    is_fused = all(user.op in _FUSING or primal_of(user.eqn) for user in readers)
    # Of two ways to keep a value for a later reader, XLA does not take the larger.
    narrows = node.op == "convert_element_type" and byte_size(node.outputs[0]) < byte_size(
        node.inputs[0]
    )
    return not is_fused or (len(readers) > 1 and (node.op in _COSTLY or narrows))


def _inside(node: Node, platform: str, known: dict[int, int]) -> int:
    """What the node holds while it runs. Identical layers share their calls."""
    if node.bodies:
        return max(temporary_bytes(body, platform) for body in node.bodies)
    if node.op == "shard_map":
        return temporary_bytes(Graph.from_jaxpr(node.params["jaxpr"]), platform)
    if node.op != CALL:
        return 0
    call = Call(**node.params)
    if (key := id(call.reference)) not in known:
        held = call.callee.scratch_bytes(call, platform)
        known[key] = (
            temporary_bytes(Graph.from_jaxpr(call.reference), platform) if held is None else held
        )
    return known[key]
