"""Bringing together the two halves of a chain that differentiation has put into separate bodies.

The backward scan of a stack of layers reads what the forward scan has stacked. Their bodies are
joined into one graph, planned as if the layer stood alone, and taken apart again. Only what the
plan still needs is then stacked. The same goes for the two halves of a `shard_map`.
"""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Var

from jaxgraph._analysis import Index, index
from jaxgraph._analysis.min_cut import cheapest_to_keep
from jaxgraph._core import Graph, Node, Region
from jaxgraph._core.call import Flat
from jaxgraph._core.replacement import Pretraced
from jaxgraph._jax.equations import is_ordered, rewire
from jaxgraph._jax.interpreter import Values, evaluate
from jaxgraph._jax.types import Value, is_float, shape_of, variables
from jaxgraph._primitives import REDUCTIONS

from .flatten import is_light
from .mapped import CARRY, INVARIANT, Mapped, mapped


def reader_of_residuals(
    facts: Index, first: Mapped, is_wide: Callable[[Value], bool]
) -> Mapped | None:
    """A later node whose runs each take a wide result of the same run of this one."""
    for value, inner, kind in zip(first.node.outputs, first.body.outputs, first.gives, strict=True):
        for node in facts.live_users(value) if kind != CARRY and is_wide(inner) else ():
            second = mapped(node) if first.runs_like(node) else None
            has_effects = is_ordered(node.eqn) or is_ordered(first.node.eqn)
            if second and second.takes[node.inputs.index(value)] == kind and not has_effects:
                return second
    return None


class Joined:
    """`graph` is both bodies, and `late` the inputs that only the second has."""

    def __init__(self, outer: Graph, first: Mapped, second: Mapped) -> None:
        self._outer, self._first, self._second = outer, first, second
        facts, one, two = index(outer), first.body, second.body
        ends = zip(
            (*first.node.inputs, *first.node.outputs),
            (*first.takes, *first.gives),
            (*one.inputs, *one.outputs),
            strict=True,
        )
        known = {
            (x, kind): inner for x, kind, inner in ends if isinstance(x, Var) and kind != CARRY
        }
        same: dict[Var, Value] = {}
        self._late: dict[Var, tuple[Value, Hashable]] = {}
        for value, kind, inner in zip(second.node.inputs, second.takes, two.inputs, strict=True):
            twin = known.get((value, kind)) if isinstance(value, Var) else None
            if twin is not None and twin.aval == inner.aval:
                same[inner] = twin
            else:
                self._late[inner] = value, kind
        still_read = set(variables(value for value, _ in self._late.values())) | facts.returned
        self._kept = [
            slot
            for slot, (value, kind) in enumerate(zip(first.node.outputs, first.gives, strict=True))
            if kind == CARRY or value in still_read or set(facts.users(value)) - {second.node}
        ]

        def renamed(values: Sequence[Value]) -> list[Value]:
            return [same.get(x, x) if isinstance(x, Var) else x for x in values]

        moved = (dataclasses.replace(n, eqn=rewire(n.eqn, renamed(n.inputs))) for n in two.nodes)
        self.late: Collection[Var] = self._late.keys()
        self.graph = dataclasses.replace(
            one,
            nodes=(*one.nodes, *moved),
            inputs=(*one.inputs, *self._late),
            outputs=(*(one.outputs[slot] for slot in self._kept), *renamed(two.outputs)),
            _closed_over={**one._closed_over, **two._closed_over},
            _fixed={**one._fixed, **two._fixed},
            _is_high=one._is_high or two._is_high,
        )

    def apart(self, planned: Graph, kept: Collection[Var] | None = None) -> dict[Region, Flat]:
        """Replacements for the two nodes, from an edit of `graph`.

        The first passes what is `kept` to the second: by default, as little as it cheaply can.
        """
        first, second, count = self._first, self._second, len(self._kept)
        early, late = self._split(planned, self._least_kept(planned) if kept is None else kept)
        given = dict(
            zip(first.body.inputs, zip(first.node.inputs, first.takes, strict=True), strict=True)
        )
        defined = {*self._late, *planned._closed_over, *(x for n in late for x in n.outputs)}
        reads = variables([*(x for node in late for x in node.inputs), *planned.outputs[count:]])
        crossing = [value for value in dict.fromkeys(reads) if value not in defined]
        passed = {x: given[x] for x in crossing if x in given and given[x][1] != CARRY}
        saved = [value for value in crossing if value not in passed]
        kinds = list(map(first.residual, saved))

        def forward(*inputs: Any) -> list[Any]:
            values = Values([*planned._closed_over.items(), *zip(given, inputs, strict=True)])
            results = values.run(early).arrays([*planned.outputs[:count], *saved])
            return [*results[:count], *map(first.packed, results[count:])]

        gives = [*(first.gives[slot] for slot in self._kept), *kinds]
        traced = self._traced(first, forward, first.node.inputs, first.takes, gives)
        residuals = [Var(aval) for aval in traced.jaxpr.out_avals[count:]]
        taken = {
            **self._late,
            **passed,
            **dict(zip(saved, zip(residuals, kinds, strict=True), strict=True)),
        }

        def backward(*inputs: Any) -> list[Any]:
            values = Values([*planned._closed_over.items(), *zip(taken, inputs, strict=True)])
            values.write(saved, map(second.unpacked, values.read(saved)))
            return values.run(late).arrays(planned.outputs[count:])

        operands, takes = zip(*taken.values(), strict=True)
        results = [*(first.node.outputs[slot] for slot in self._kept), *residuals]
        return {
            self.region(first.node, early, first.node.inputs, results): traced,
            self.region(second.node, late, operands, second.node.outputs): self._traced(
                second, backward, operands, takes, second.gives
            ),
        }

    def _split(self, planned: Graph, kept: Collection[Var]) -> tuple[list[Node], list[Node]]:
        """The nodes of each body."""
        facts, count = index(planned), len(self._kept)
        late, needed = [], set(variables(planned.outputs[count:])).difference(kept)
        for node in reversed(facts.nodes):
            if not needed.isdisjoint(node.outputs):
                late.append(node)
                needed.update(x for x in variables(node.inputs) if x not in kept)
        return facts.ancestors([*planned.outputs[:count], *kept]), late[::-1]

    def _least_kept(self, planned: Graph) -> set[Var]:
        facts, first, count = index(planned), self._first, len(self._kept)
        was_early = {node._lineage for node in first.body.nodes}
        kinds = dict(zip(first.body.inputs, first.takes, strict=True))
        varying = {value for value, kind in kinds.items() if kind != INVARIANT}
        waiting, roots = set(self._late), list(planned.outputs[:count])
        for node in facts.live:
            operands = variables(node.eqn.invars)
            if not varying.isdisjoint(operands):
                varying.update(node.outputs)
            if not waiting.isdisjoint(operands):
                waiting.update(node.outputs)
            elif node._lineage in was_early:
                roots += node.outputs
        early = {node for node in facts.ancestors(roots) if not varying.isdisjoint(node.outputs)}
        late = set(facts.ancestors(planned.outputs[count:], lambda node: node not in early)) - early
        read = variables(
            [*planned.outputs[count:], *(x for n in facts.live if n in late for x in n.inputs)]
        )
        at_risk = {x for x in varying if kinds.get(x, CARRY) == CARRY} - waiting
        at_risk -= {x for node in late for x in node.outputs}
        return cheapest_to_keep(facts, read, at_risk, _is_cheap)

    def _traced(
        self, node: Mapped, body: Flat, operands: Sequence[Value], takes: Any, gives: Any
    ) -> Pretraced:
        return self.traced(node.node, lambda *xs: node.run(body, xs, takes, gives), operands)

    def traced(self, node: Node, function: Flat, operands: Sequence[Value]) -> Pretraced:
        """A function of these operands, as the replacement for `region(node, ...)`."""
        inputs = list(dict.fromkeys(variables(operands)))

        def run(*arrays: Any) -> Sequence[Any]:
            return function(*Values(zip(inputs, arrays, strict=True)).arrays(operands))

        with node.eqn.ctx.manager:
            return Pretraced(jax.make_jaxpr(run)(*(value.aval for value in inputs)))

    def region(
        self, node: Node, inner: Sequence[Node], operands: Sequence[Value], results: Sequence[Var]
    ) -> Region:
        # The inner nodes are listed so that the regions among them stay regions.
        return dataclasses.replace(
            self._outer.region([node]),
            nodes=(node, *inner),
            inputs=tuple(dict.fromkeys(variables(operands))),
            outputs=tuple(results),
            _borrowed=frozenset(inner),
        )


def _is_cheap(node: Node) -> bool:
    """It costs no more than reading its result back would, and gives what it gave before."""
    if node.op == "eq" and is_float(node.inputs[0]):
        return False  # An operand that runs again may miss the maximum that was kept by one bit.
    is_hash = node.op == "random_bits"
    return is_light(node) and len(node.outputs) == 1 and node.op not in REDUCTIONS and not is_hash


def is_recomputation(node: Node | None) -> bool:
    """Whether it is the backward half of a `jax.checkpoint`."""
    return node is not None and node.op == "remat2" and node.params["differentiated"]


def with_recomputation_inlined(graph: Graph, wide: Mapping[Node, Collection[Var]]) -> Graph:
    """Each of these checkpoints as JAX lowers it, except that its wide operands pass no barrier.

    A policy that saves the scores puts the rest of their chain out of sight.
    """

    def inlined(node: Node, operands: list[Any]) -> Sequence[Any]:
        flags = node.params["prevent_cse"]
        flags = flags if isinstance(flags, tuple) else [flags] * len(operands)
        shapes = set(map(shape_of, wide[node]))
        held = {
            slot: operands[slot]
            for slot, value in enumerate(node.inputs)
            if flags[slot] and isinstance(value, Var) and shape_of(value) not in shapes
            if value not in index(graph).constants
        }
        held = lax.optimization_barrier(held) if held else held
        inputs = (held.get(slot, x) for slot, x in enumerate(operands))
        return evaluate(node.bodies[0].jaxpr, *inputs)

    regions = (graph.region([node]) for node in wide)
    return graph.replace({r: lambda *xs, r=r: r._run(xs, inlined) for r in regions})
