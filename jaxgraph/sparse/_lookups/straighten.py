"""Opening the calls and branches that hide what a step does with its tables."""

import warnings
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgraph._analysis import index
from jaxgraph._core import Graph, Node
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.meshes import as_jit_places, replay_as_typed, replay_here
from jaxgraph._jax.source import short
from jaxgraph._jax.subjaxprs import (
    CALL,
    equations,
    is_checkpoint,
    is_plain_cond,
    nested_equations,
    primal_of,
)
from jaxgraph._jax.types import Value, dtype_of, is_float, shape_of, variables
from jaxgraph._primitives import CONTRACTIONS, LOOKUPS, REDUCTIONS

from .._mesh import automatic_values
from .._traced import unplaced_type
from .by_row import BY_ELEMENT
from .runner import behind_barrier

Shapes = Collection[tuple[int, ...]]


def straightened(graph: Graph, shapes: Shapes) -> Graph:
    """A graph that computes the same, and shows what it does to arrays of these shapes.

    Custom derivatives of such arrays are dropped, so it is for a step that has taken its own.
    """
    opener = _Opener(shapes)
    if not any(opener.opens(node) or opener.flattens(node) for node in index(graph).live):
        return graph
    types = list(map(unplaced_type, graph.jaxpr.in_avals))
    return Graph.from_jaxpr(jax.make_jaxpr(lambda *xs: opener.run(graph, xs))(*types))


class _Opener:
    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes

    def opens(self, node: Node) -> bool:
        if not any(map(self._is_table, (*node.inputs, *node.outputs))):
            return False
        if is_plain_cond(node.eqn):
            # Both branches will run. That suits a choice of update, and not one of models.
            inner = list(nested_equations(node.eqn))
            names = {eqn.primitive.name for eqn in inner}
            if node.eqn.effects or "while" in names or any(map(self._names_rows, inner)):
                return False
            return any(map(self._is_table, node.outputs)) or names.isdisjoint(CONTRACTIONS)
        if is_checkpoint(node.eqn):
            return bool(node.params.get("differentiated"))
        if node.op == "jit" or primal_of(node.eqn):
            return True
        return node.op == CALL and any(map(self._names_rows, nested_equations(node.eqn)))

    def run(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        values = automatic_values(graph, inputs)
        return self._run(values, index(graph).live).arrays(graph.outputs)

    def _run(self, values: Values, nodes: Collection[Node]) -> Values:
        unflattened: dict[Value, Any] = {}

        def run(node: Node, operands: list[Any]) -> Sequence[Any]:
            if self.opens(node):
                return self._open(node, values.arrays(node.inputs))
            if self.flattens(node):
                unflattened[node.outputs[0]] = operands[0]
            elif unflattened and (total := _in_table_shape(node, values, unflattened)) is not None:
                return [total]
            return replay_as_typed(node.eqn, operands)

        return values.run(nodes, run)

    def flattens(self, node: Node) -> bool:
        is_flat = node.op == "reshape" and len(shape_of(node.outputs[0])) == 1
        return is_flat and node.params["dimensions"] is None and self._is_table(node.inputs[0])

    def _open(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        params = node.params
        if node.op == "cond":
            branches = [self.run(body, operands[1:]) for body in node.bodies]
            return [_choose(operands[0], cases) for cases in zip(*branches, strict=True)]
        if node.op == "jit":  # What it donates is lost inside the trainer's own jit, too.
            results = self.run(node.bodies[0], as_jit_places(operands, params["in_shardings"]))
            return as_jit_places(results, params["out_shardings"])
        if is_checkpoint(node.eqn):
            stay = [self._is_table(x) or not is_float(x) for x in node.inputs]
            moved = behind_barrier(
                node, [None if y else x for x, y in zip(operands, stay, strict=True)]
            )
            chosen = [x if y is None else y for x, y in zip(operands, moved, strict=True)]
            return self.run(node.bodies[0], chosen)
        if primal := primal_of(node.eqn):
            return self.run(Graph.from_jaxpr(primal), operands)
        return self._split(node, Graph.from_jaxpr(params["reference"]), operands)

    def _split(self, call: Node, body: Graph, operands: list[Any]) -> list[Any]:
        """Take the lookups and their gradients out of a call, and give its maker the rest."""
        facts = index(body)
        inner = {node: list(filter(self._names_rows, equations(node.eqn))) for node in facts.live}
        lookups = [n for n, eqns in inner.items() if any(x.primitive.name in LOOKUPS for x in eqns)]
        before = set(facts.ancestors(value for node in lookups for value in node.outputs))
        later: set[Value] = set()
        middle, after = [], []
        for node in (node for node in facts.live if node not in before):
            is_filling = node.op == "broadcast_in_dim" and self._is_table(node.outputs[0])
            if is_filling and facts.is_constant(node):
                before.update(facts.ancestors(node.outputs))
            elif inner[node] or not later.isdisjoint(variables(node.inputs)):
                later.update(node.outputs)
                after.append(node)
            else:
                middle.append(node)
        middle = [node for node in middle if node not in before]
        values = self._run(automatic_values(body, operands), [x for x in facts.live if x in before])
        made = dict.fromkeys(value for node in middle for value in node.outputs)
        taken = [
            x
            for x in dict.fromkeys(variables(x for n in middle for x in n.inputs))
            if x not in made
        ]
        wanted = {*facts.returned, *variables(x for node in after for x in node.inputs)}
        given = [value for value in made if value in wanted]

        def rest(*arrays: Any) -> list[Any]:
            return self._run(Values(zip(taken, arrays, strict=True)), middle).arrays(given)

        callee = call.params["callee"]
        try:
            values.write(given, callee.remake(rest)(*values.arrays(taken)) if given else ())
        except Exception as error:  # A user's kernel may be written for the lookup that is gone.
            values.write(given, rest(*values.arrays(taken)))
            warnings.warn(
                f"Backend {callee.maker!r} cannot take its region at {short(call.source)} without "
                f"the lookups of a sparse table, so XLA runs that region. It raised {error!r}",
                stacklevel=2,
            )
        return self._run(values, after).arrays(body.outputs)

    def _is_table(self, value: Value) -> bool:
        return is_float(value) and shape_of(value) in self._shapes

    def _names_rows(self, eqn: JaxprEqn) -> bool:
        is_indexed = eqn.primitive.name in (*LOOKUPS, "scatter-add", "dynamic_update_slice")
        return is_indexed and self._is_table(eqn.invars[0])


def _in_table_shape(node: Node, values: Values, unflattened: dict[Value, Any]) -> Any:
    """A norm of a flattened table, taken in the table's shape. None for the nodes on the way."""
    large = [value for value in node.inputs if shape_of(value)]
    shapes = {unflattened[x].shape if x in unflattened else None for x in variables(large)}
    if len(shapes) != 1 or None in shapes or len(variables(large)) < len(large):
        return None
    operands = [unflattened[x] if shape_of(x) else values[x] for x in node.inputs]
    if node.op in BY_ELEMENT:
        (unflattened[node.outputs[0]],) = replay_here(node.eqn, operands)
    elif node.op in REDUCTIONS and node.params["axes"]:
        params = node.eqn.params | {"axes": tuple(range(operands[0].ndim))}
        return replay_here(node.eqn.replace(params=params), operands)[0]
    elif node.op == "dot_general" and len(large) == 2 and not shape_of(node.outputs[0]):
        dtype = dtype_of(node.outputs[0])
        return jnp.sum(operands[0].astype(dtype) * operands[1].astype(dtype))
    return None


def _choose(which: Any, cases: Sequence[Any]) -> Any:
    if all(case is cases[0] for case in cases):
        return cases[0]
    return lax.select_n(jnp.asarray(which), *cases)
