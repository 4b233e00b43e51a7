"""The second pass over a loss: it runs with given rows in place of every lookup."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import Array, lax

from jaxgraph._analysis import index
from jaxgraph._core import Graph, Node
from jaxgraph._jax.meshes import as_jit_places, replay_as_typed
from jaxgraph._jax.source import short
from jaxgraph._jax.subjaxprs import CALL, is_checkpoint, scan_counts

from .._mesh import automatic_values
from .uses import Uses

# Keyed by the number of the lookup. Each enclosing scan adds a leading axis.
Rows = dict[int, Array]


class Substitution:
    def __init__(self, uses: Uses) -> None:
        self._uses = uses

    def run(self, graph: Graph, inputs: Sequence[Any], rows: Rows) -> list[Any]:
        """The graph's outputs. The tables among `inputs` are not read, and come out as None."""
        values = automatic_values(graph, inputs)

        def run(node: Node, operands: list[Any]) -> Sequence[Any] | None:
            if lookup := self._uses.lookups.get(node):
                return [lookup.result(rows[lookup.number], values.arrays(node.inputs[1:]))]
            if node in self._uses.holders:
                inner = {x.number: rows[x.number] for x in self._uses.inside(node)}
                return self._hold(node, values.arrays(node.inputs), inner)
            is_view = bool(node.outputs) and node.outputs[0] in self._uses.views
            return None if is_view else replay_as_typed(node.eqn, operands)

        return values.run(index(graph).live, run).arrays(graph.outputs)

    def _hold(self, node: Node, operands: list[Any], rows: Rows) -> Sequence[Any]:
        params = node.params
        if node.op == "scan":
            return self._scan(node, operands, rows)
        if node.op == "cond":
            branches = [partial(self.run, body, operands[1:]) for body in node.bodies]
            return list(lax.switch(operands[0], branches, rows))
        if node.op == CALL:
            return self._call(node, operands, rows)
        if node.op == "jit":  # What it donates is lost on JAX too, once it is differentiated.
            operands = as_jit_places(operands, params["in_shardings"])
            return as_jit_places(self.run(node.bodies[0], operands, rows), params["out_shardings"])
        run = partial(self.run, node.bodies[0], operands)
        policy, prevent_cse = params["policy"], params["prevent_cse"] is not False
        return list(jax.checkpoint(run, policy=policy, prevent_cse=prevent_cse)(rows))  # type: ignore[attr-defined]

    def _call(self, node: Node, operands: list[Any], rows: Rows) -> list[Any]:
        """Hand the reference, without its lookups, back to the pass that made the call."""
        arrays, structure = jax.tree.flatten((operands, rows))
        callee, is_view = node.params["callee"], [x in self._uses.views for x in node.outputs]

        def edited(*arrays: Any) -> list[Any]:
            return jax.tree.leaves(self.run(node.bodies[0], *jax.tree.unflatten(structure, arrays)))

        try:
            results = iter(callee.remake(edited)(*arrays))
        except Exception as error:  # A user's kernel may be written for the lookup that is gone.
            if is_checkpoint(node.eqn):
                raise
            results = iter(edited(*arrays))
            warnings.warn(
                f"Backend {callee.maker!r} cannot take its region at {short(node.source)} without "
                f"the lookups of a sparse table, so XLA runs that region. It raised {error!r}",
                stacklevel=2,
            )
        return [None if flag else next(results) for flag in is_view]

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
