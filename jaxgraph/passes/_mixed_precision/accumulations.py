"""The nodes that add many or small terms to a total. In bfloat16 the total would stop moving."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from jax.extend.core import Literal, Var

from jaxgraph._analysis import index
from jaxgraph._core import Graph, Node
from jaxgraph._jax.subjaxprs import carried_inputs
from jaxgraph._jax.types import Value, is_float, shape_of, variables
from jaxgraph._primitives import CONTRACTIONS

SUMS = {"add", "add_any", "sub", "neg"}
MANY_TERMS = 8
"""A sum of more terms than this is an accumulation."""
_SMALL_FACTOR = 1 / 16
# How many nodes may lie between a matmul and the step that is made of it.
_REACH = 32

Bodies = Mapping[Node, Sequence[Graph]]


def accumulations(graph: Graph, bodies: Bodies) -> set[Node]:
    """Those in the graph, and in all the `bodies` at any depth."""
    found: set[Node] = set()
    for part in (graph, *(body for its in bodies.values() for body in its)):
        found.update(_long_sums(part), steps := list(_small_steps(part)))
        if steps:  # The cotangent of a state takes steps that are as small.
            found.update(node for node in part.nodes if node.op == "add_any")
    for node, its in bodies.items():
        if state := carried_inputs(node.eqn, its[-1].jaxpr.jaxpr):
            found.update(_between(its[-1], state, its[-1].outputs[: len(state)], bodies))
    return found


def operand_slots(node: Node, bodies: Sequence[Graph]) -> list[list[int]]:
    """For each body, which operand each of its inputs takes."""
    slots = list(range(len(node.inputs)))
    if node.op != "while":
        return [slots[len(slots) - len(body.inputs) :] for body in bodies]
    split = node.params["cond_nconsts"]
    return [slots[:split] + slots[len(slots) - len(node.outputs) :], slots[split:]]


def _between(
    graph: Graph, sources: Iterable[Value], sinks: Iterable[Value], bodies: Bodies
) -> Iterator[Node]:
    """The nodes on a path from a source to a sink that has no matmul on it."""
    reached, needed = _floats(sources), _floats(sinks)
    nodes = [node for node in graph.nodes if node.op not in CONTRACTIONS]
    for node in nodes:
        if not reached.isdisjoint(variables(node.inputs)):
            reached |= _floats(node.outputs)
    for node in reversed(nodes):
        if not any(value in reached and value in needed for value in node.outputs):
            continue
        yield node
        needed |= _floats(node.inputs)
        its = bodies.get(node, ())
        for body, slots in zip(its, operand_slots(node, its), strict=False):
            taken = zip(body.inputs, (node.inputs[slot] for slot in slots), strict=True)
            given = zip(body.outputs, node.outputs, strict=False)
            starts = [x for x, outer in taken if isinstance(outer, Var) and outer in reached]
            yield from _between(body, starts, [x for x, y in given if y in needed], bodies)


def _long_sums(graph: Graph) -> Iterator[Node]:
    """A Python loop that adds up terms. Unlike a residual stream, nothing else reads the total."""
    facts = index(graph)
    trees: dict[Node, list[Node]] = {}
    for node in (node for node in facts.live if node.op in SUMS):
        tree = trees.pop(node, [])
        tree.append(node)
        users = facts.live_users(node.outputs[0])
        if len(users) == 1 and users[0].op in SUMS:
            trees.setdefault(users[0], []).extend(tree)
        elif len(tree) >= MANY_TERMS:
            yield from tree


def _small_steps(graph: Graph) -> Iterator[Node]:
    """Such as `y + dt * f(y)` or `0.999 * y + 0.001 * f(x)`, with a matmul in `f`."""
    facts = index(graph)

    def near(value: Value) -> set[Node]:
        return set(facts.ancestors([value], lambda node: node.op not in CONTRACTIONS, _REACH))

    for node in (node for node in facts.live if node.op in ("add", "sub")):
        for total, step in (node.inputs, node.inputs[::-1]):
            if _scaling(graph, step)[0] > _SMALL_FACTOR:
                continue
            # A polynomial, as in GELU, reaches a matmul only by way of the total.
            origins = near(step) - near(total)
            if any(x.op in CONTRACTIONS or x.bodies for x in origins):
                yield from (node, *_scaling(graph, total)[1])


def _scaling(graph: Graph, value: Value) -> tuple[float, list[Node]]:
    """The scalar that it was last multiplied by, or 0 if that is unknown, and the nodes for it."""
    factor, nodes = 1.0, []
    while (node := index(graph).producer(value)) and node.op in ("mul", "div") and shape_of(value):
        value, scalar = node.inputs
        if node.op == "mul" and not shape_of(value):
            value, scalar = scalar, value
        if shape_of(scalar):
            break
        size = float(abs(scalar.val)) if isinstance(scalar, Literal) else 0
        factor *= 1 / size if node.op == "div" and size else size
        nodes.append(node)
    return factor, nodes


def _floats(values: Iterable[Value]) -> set[Var]:
    return set(filter(is_float, variables(values)))
