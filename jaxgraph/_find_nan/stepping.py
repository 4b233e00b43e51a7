"""Running a graph one node at a time, in little memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Var

from jaxgraph._analysis.tree import NestedNode, NodeTree
from jaxgraph._core import Graph
from jaxgraph._core.order import live_nodes
from jaxgraph._jax.control_flow import scan_operands, while_operands, with_bodies_run_by
from jaxgraph._jax.interpreter import Values, rebind
from jaxgraph._jax.subjaxprs import CALL, is_plain_cond
from jaxgraph._jax.types import Value, as_array, is_ref, variables
from jaxgraph._transform.examined import copy_of

LOOPS = ("scan", "while")


def steps(
    body: Sequence[NestedNode],
    values: Values,
    hook: Callable[[NestedNode, list[Any]], Sequence[Any]],
    kept: Sequence[Value] = (),
) -> Iterator[NestedNode]:
    """Runs each node and yields it. Then each value goes that is not `kept` or read again."""
    last: dict[Var, NestedNode | None] = {
        value: nested
        for nested in body
        for value in variables((*nested.node.inputs, *nested.node.outputs))
    } | dict.fromkeys(variables(kept))
    for nested in body:
        node = nested.node
        # What only prints or logs has done so in the user's own run.
        if node.outputs or nested.children or any(map(is_ref, node.inputs)):
            values.run([node], lambda _, operands: hook(nested, operands))  # noqa: B023
        yield nested
        done = [x for x in variables((*node.inputs, *node.outputs)) if last[x] is nested]
        values.write(done, [None] * len(done))


def needed_for(body: Sequence[NestedNode], results: Sequence[Value]) -> list[NestedNode]:
    needed = set(live_nodes([nested.node for nested in body], results))
    return [nested for nested in body if nested.node in needed]


def is_opened(nested: NestedNode) -> bool:
    """Whether its bodies run in its place. Any other node runs as it is."""
    if nested.node.op == "cond":
        return is_plain_cond(nested.node.eqn)
    return bool(nested.bodies) and nested.node.op not in (*LOOPS, CALL, "shard_map")


def run_plain(nested: NestedNode, operands: Sequence[Any]) -> Sequence[Any]:
    """The node's results. A `jit` is opened, so that it donates nothing."""
    node = nested.node
    if node.op != "jit":
        return rebind(
            node, [as_array(x, v.aval) for x, v in zip(operands, node.inputs, strict=True)]
        )
    (graph,), (body,) = nested.bodies, nested.children
    return _values_of(graph, body, operands, graph.outputs)


def operands_at(
    tree: NodeTree, arrays: Sequence[Any], target: NestedNode, iterations: Sequence[int]
) -> list[Any]:
    """What the node reads in these iterations of the loops around it."""
    graph, body, inputs = tree.graph, tree.top, [fresh(x) for x in arrays]
    remaining = iter(iterations)
    for nested, inner in zip(path := [*target.enclosing(), target], [*path[1:], None], strict=True):
        inputs = _values_of(graph, body[: body.index(nested)], inputs, nested.node.inputs)
        if inner:
            position = next(i for i, nodes in enumerate(nested.children) if inner in nodes)
            graph, body = nested.bodies[position], nested.children[position]
            if nested.node.op in LOOPS:
                inputs = _at_iteration(nested, inputs, next(remaining))
            inputs = inputs[nested.node.op == "cond" :]
    return inputs


def fresh(array: Any) -> Any:
    """Each run starts from the same state."""
    return copy_of(array) if isinstance(array, jax.Ref) else array


def _values_of(
    graph: Graph, body: Sequence[NestedNode], inputs: Sequence[Any], wanted: Sequence[Value]
) -> list[Any]:
    values = Values.of(graph.jaxpr, inputs)
    values.write(graph._closed_over, map(fresh, graph._closed_over.values()))
    for _ in steps(needed_for(body, wanted), values, run_plain, wanted):
        pass
    return values.arrays(wanted)


def _at_iteration(loop: NestedNode, operands: list[Any], iteration: int) -> list[Any]:
    """The inputs of the loop's body."""

    def run(position: int, inputs: list[Any], _: Any) -> list[Any]:
        graph = loop.bodies[position]
        return _values_of(graph, loop.children[position], inputs, graph.outputs)

    eqn = loop.node.eqn
    state = with_bodies_run_by(eqn, operands, run, most=iteration)
    if loop.node.op == "while":
        return [*while_operands(eqn, operands)[1], *state]
    invariants, carry, rows = scan_operands(eqn, operands)
    return [*invariants, *state[: len(carry)], *(x[row_of(loop, iteration)] for x in rows)]


def row_of(loop: NestedNode, iteration: int) -> int:
    """A scan's backward pass runs in reverse, and so has the rows of its forward pass."""
    params = loop.node.params
    return params["length"] - 1 - iteration if params.get("reverse") else iteration
