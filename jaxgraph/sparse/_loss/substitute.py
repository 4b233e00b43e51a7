"""The second pass over a loss: it runs with given rows in place of every lookup."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import Array, lax

from jaxgraph._core import Graph, Node
from jaxgraph._jax.subjaxprs import CALL, scan_counts

from .._walk import Values, live_nodes
from .uses import Uses

# Keyed by the number of the lookup. Each enclosing scan adds a leading axis.
Rows = dict[int, Array]


class Substitution:
    def __init__(self, uses: Uses) -> None:
        self._uses = uses
        self._numbers = {node: number for number, node in enumerate(uses.lookups)}

    def run(self, graph: Graph, inputs: Sequence[Any], rows: Rows) -> list[Any]:
        """The graph's outputs. The tables among `inputs` are not read."""
        values = Values(graph, inputs)
        for node in live_nodes(graph):
            if lookup := self._uses.lookups.get(node):
                indices = values.arrays(node.inputs[1:])
                values.write(node, [lookup.result(rows[self._numbers[node]], indices)])
            elif node in self._uses.holders:
                values.write(node, self._hold(node, values.arrays(node.inputs), rows))
            elif not (node.outputs and node.outputs[0] in self._uses.views):
                values.run(node)
        return values.arrays(graph.outputs)

    def _hold(self, node: Node, operands: list[Any], rows: Rows) -> list[Any]:
        rows = {n: rows[n] for n in map(self._numbers.__getitem__, self._uses.inside(node))}
        outputs: list[Any]
        if node.op == "scan":
            outputs = self._scan(node, operands, rows)
        elif node.op == "cond":
            branches = [partial(self.run, body, operands[1:]) for body in node.bodies]
            outputs = lax.switch(operands[0], branches, rows)
        elif node.op == CALL:
            (body,) = self._uses.holders[node]
            flat, structure = jax.tree.flatten((operands, rows))
            again = node.params["callee"].remake(
                lambda *xs: self.run(body, *jax.tree.unflatten(structure, xs))
            )
            outputs = list(again(*flat))
        else:
            run = partial(self.run, node.bodies[0], operands)
            policy, prevent_cse = node.params["policy"], node.params["prevent_cse"] is not False
            outputs = jax.checkpoint(run, policy=policy, prevent_cse=prevent_cse)(rows)  # type: ignore[attr-defined]
        return outputs

    def _scan(self, node: Node, operands: list[Any], rows: Rows) -> list[Any]:
        fixed, carried = scan_counts(node.eqn)

        def turn(carry: list[Any], sliced: tuple[list[Any], Rows]) -> tuple[list[Any], list[Any]]:
            xs, rows = sliced
            outputs = self.run(node.bodies[0], [*operands[:fixed], *carry, *xs], rows)
            return outputs[:carried], outputs[carried:]

        carry, xs = operands[fixed : fixed + carried], operands[fixed + carried :]
        settings = {key: node.params[key] for key in ("length", "reverse", "unroll")}
        carry, ys = lax.scan(turn, carry, (xs, rows), **settings)
        return [*carry, *ys]
