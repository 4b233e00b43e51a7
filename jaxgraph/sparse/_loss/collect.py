"""The first pass over a loss: it computes the ids that will be looked up, and nothing else."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Var

from jaxgraph._core import Graph, Node
from jaxgraph._jax.equations import is_ordered
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.meshes import replay_as_typed
from jaxgraph._jax.subjaxprs import scan_counts
from jaxgraph._jax.types import Value, shape_of, variables

from .._mesh import automatic_values
from .._report import Unproved
from .lookup import Reads
from .uses import Uses

# Keyed by the number of the lookup. Each enclosing scan adds a leading axis.
Found = dict[int, Reads]
# Up-to-date rows of a table, for ids that are computed from earlier lookups.
ReadRows = Callable[[int, Array], Array]


def needed_for_ids(graph: Graph, uses: Uses, tables: Collection[int]) -> set[Var]:
    """The values, in all bodies, on which the ids of these tables depend."""
    needed: set[Var] = set()
    for lookup in uses.lookups.values():
        if lookup.view.table in tables:
            needed.update(variables(lookup.node.inputs[1:]))

    def follow(sources: Sequence[Value], results: Sequence[Var]) -> None:
        pairs = zip(sources, results, strict=False)
        needed.update(variables(source for source, result in pairs if result in needed))

    def visit(graph: Graph) -> None:
        for node in reversed(graph.nodes):
            if node in uses.holders:
                first = len(node.inputs) - len(node.bodies[0].inputs)
                needed.update(variables(node.inputs[:first]))
                for body in node.bodies:
                    if node.op == "scan":
                        # A carry is kept whole or not at all.
                        fixed, carried = scan_counts(node.eqn)
                        follow(node.outputs, body.inputs[fixed : fixed + carried])
                        follow(body.inputs[fixed : fixed + carried], node.outputs)
                    follow(body.outputs, node.outputs)
                    visit(body)
                    follow(node.inputs[first:], body.inputs)
            elif not needed.isdisjoint(node.outputs):
                if is_ordered(node.eqn):
                    raise Unproved(
                        f"its ids come from this {node.op}, which has a side effect and so cannot "
                        "run ahead of the loss. Compute the ids outside, and pass them in.",
                        node,
                    )
                needed.update(variables(node.inputs))

    size = -1
    while size != len(needed):  # A carry makes needs flow from one turn of a scan to the last.
        size = len(needed)
        visit(graph)
    return needed


class Collector:
    def __init__(self, uses: Uses, needed: set[Var], read_rows: ReadRows) -> None:
        self._uses, self._needed, self._read_rows = uses, needed, read_rows

    def run(self, graph: Graph, inputs: Sequence[Any]) -> tuple[Values, Found]:
        values = automatic_values(graph, inputs)
        found: Found = {}

        def run(node: Node, operands: list[Any]) -> Sequence[Any] | None:
            is_needed = not self._needed.isdisjoint(node.outputs)
            if lookup := self._uses.lookups.get(node):
                indices = values.arrays(node.inputs[1:])
                reads = found[lookup.number] = lookup.reads(indices)
                if is_needed:
                    return [lookup.result(self._read_rows(lookup.view.table, reads.ids), indices)]
            elif node in self._uses.holders:
                outputs, inner = self._hold(node, values.arrays(node.inputs))
                found.update(inner)
                return outputs
            elif is_needed and node.outputs[0] not in self._uses.views:
                return replay_as_typed(node.eqn, operands)
            return None

        return values.run(graph.nodes, run), found

    def _hold(self, node: Node, operands: list[Any]) -> tuple[list[Any], Found]:
        if node.op == "scan":
            return self._scan(node, operands)
        if node.op == "cond":
            return self._cond(node, operands)
        return self._body(node, node.bodies[0], operands)

    def _body(self, node: Node, body: Graph, inputs: Sequence[Any]) -> tuple[list[Any], Found]:
        values, found = self.run(body, inputs)
        return self._only_needed(values.arrays(body.outputs), node.outputs), found

    def _only_needed(self, arrays: Sequence[Any], places: Sequence[Var]) -> list[Any]:
        return [x if v in self._needed else None for x, v in zip(arrays, places, strict=True)]

    def _scan(self, node: Node, operands: list[Any]) -> tuple[list[Any], Found]:
        (body,), (fixed, carried) = node.bodies, scan_counts(node.eqn)
        operands = self._only_needed(operands, body.inputs)

        def turn(carry: list[Any], xs: list[Any]) -> tuple[list[Any], Any]:
            outputs, found = self._body(node, body, [*operands[:fixed], *carry, *xs])
            return outputs[:carried], (outputs[carried:], found)

        carry, xs = operands[fixed : fixed + carried], operands[fixed + carried :]
        length, reverse = node.params["length"], node.params["reverse"]
        carry, (ys, found) = lax.scan(turn, carry, xs, length, reverse)
        return [*carry, *ys], found

    def _cond(self, node: Node, operands: list[Any]) -> tuple[list[Any], Found]:
        def run(body: Graph) -> tuple[list[Any], Found]:
            return self._body(node, body, operands[1:])

        lookups = list(self._uses.lookups)
        skipped = {}
        for body in node.bodies:
            for number, reads in jax.eval_shape(lambda body=body: run(body)[1]).items():
                rows, shape = shape_of(lookups[number].inputs[0])[0], reads.ids.shape
                skipped[number] = Reads(jnp.full(shape, rows, jnp.int32), jnp.zeros(shape, bool))

        def branch(body: Graph) -> tuple[list[Any], Found]:
            outputs, found = run(body)
            return outputs, skipped | found

        branches = [lambda body=body: branch(body) for body in node.bodies]
        return lax.switch(operands[0], branches)
