"""Moving the making of a mask into the loop or checkpoint that uses it.

Differentiation lifts whatever is the same in every layer out of a scan, broadcasts and all. A block
can make its own part of a mask only if it sees how, and only then is a causal mask known as such.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Var

from jaxgraph._analysis import Index, index
from jaxgraph._core import Graph, Node, Region
from jaxgraph._core.edit import without_dead_nodes
from jaxgraph._jax.equations import assemble, at_source_of, replay
from jaxgraph._jax.interpreter import Values, evaluate
from jaxgraph._jax.subjaxprs import bodies_of
from jaxgraph._jax.types import Value, byte_size, size_of, variables

from .flatten import is_light
from .mapped import INVARIANT, mapped

_MAX_NODES = 64


def with_masks_inside(graph: Graph, is_wide: Callable[[Value], bool]) -> Graph:
    facts, replacements = index(graph), {}
    for node in facts.live:
        if node.op not in ("scan", "remat2") or not any(
            n.op == "dot_general" for n in node.bodies[0].walk()
        ):
            continue
        invariants = dict.fromkeys(variables(bodies_of(node.eqn)[0].invariants))
        found = {x: nodes for x in invariants if (nodes := _makers(facts, x, is_wide))}
        if found:
            makers = frozenset().union(*found.values())
            region = dataclasses.replace(
                graph.region([*makers, node]), outputs=node.outputs, _borrowed=makers
            )
            replacements[region] = lambda *xs, r=region, made=found: _run_inside(r, made, xs)
    return without_dead_nodes(graph.replace(replacements)) if replacements else graph


def _makers(facts: Index, value: Var, is_wide: Callable[[Value], bool]) -> list[Node]:
    """The nodes that make a constant scalar, or a wide value from smaller ones."""

    def is_moved(node: Node) -> bool:
        is_constant = facts.is_constant(node) and size_of(node.outputs[0]) <= size_of(value)
        is_view = node.op in ("broadcast_in_dim", "reshape", "squeeze")
        return is_light(node) and (is_constant or is_view or is_wide(node.outputs[0]))

    if not (is_wide(value) or (size_of(value) == 1 and value in facts.constants)):
        return []
    nodes = list(filter(is_moved, facts.ancestors([value], is_moved, _MAX_NODES)))
    made = {result for node in nodes for result in node.outputs}
    read = {x for node in nodes for x in variables(node.inputs) if x not in made}
    is_smaller = sum(byte_size(x) for x in read if is_wide(x)) <= byte_size(value)
    return nodes if value in made and is_smaller else []


def _run_inside(region: Region, made: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    *makers, node = region.nodes
    outside = Values(zip(region.inputs, inputs, strict=True))
    outside.run(makers)  # for an operand that is carried too
    invariants = len(bodies_of(node.eqn)[0].invariants)
    is_moved = [
        slot < invariants and isinstance(x, Var) and x in made for slot, x in enumerate(node.inputs)
    ]
    kept = [slot for slot, moved in enumerate(is_moved) if not moved]
    read = {value for maker in makers for value in variables(maker.inputs)}
    sources = [value for value in region.inputs if value in read]
    operands = outside.arrays([*sources, *(node.inputs[slot] for slot in kept)])

    def body(*arrays: Any) -> list[Any]:
        values = Values(zip(sources, arrays, strict=False)).run(makers)
        others = iter(arrays[len(sources) :])
        pairs = zip(node.inputs, is_moved, strict=True)
        return evaluate(
            node.bodies[0].jaxpr, *(values[x] if moved else next(others) for x, moved in pairs)
        )

    if scan := mapped(node):
        takes = [INVARIANT] * len(sources) + [scan.takes[slot] for slot in kept]
        with at_source_of(node.eqn):
            return scan.run(body, operands, takes, scan.gives)
    traced = jax.make_jaxpr(body)(*operands)
    inner, flags = traced.jaxpr, node.params["prevent_cse"]
    if isinstance(flags, tuple):
        flags = (False,) * (len(traced.consts) + len(sources)) + tuple(flags[slot] for slot in kept)
    opened = assemble(
        {}, [*inner.constvars, *inner.invars], inner.eqns, inner.outvars, is_high=inner.is_high
    )
    return replay(node.eqn, [*traced.consts, *operands], jaxpr=opened.jaxpr, prevent_cse=flags)
