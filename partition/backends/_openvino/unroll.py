"""Unrolling a scan over stacked layers, so that each layer's weights are constants."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Var

from jaxgraph._analysis import index
from jaxgraph._core import Graph, Node, Region
from jaxgraph._jax.interpreter import Values, rebind
from jaxgraph._jax.subjaxprs import scan_counts, subjaxprs
from jaxgraph._jax.types import conform, dtype_of, shape_of, size_of, variables
from jaxgraph._primitives import CONTRACTIONS


def scans_weights(graph: Graph, scan: Node) -> bool:
    """Whether unrolling it would give a matmul or convolution frozen weights."""
    (body,), constants = scan.bodies, index(graph).constants
    invariants, carried = scan_counts(scan.eqn)
    pairs = zip(body.inputs, scan.inputs, strict=True)
    known = {inner for inner, outer in pairs if isinstance(outer, Literal) or outer in constants}
    state = body.inputs[invariants : invariants + carried]
    known -= {value for value in state if shape_of(value)}
    # Of the state, only counters are known: those that are computed from what is known.
    while lost := _unknown_state(body, state, known):
        known -= lost
    stacks = {
        value
        for position, value in enumerate(body.inputs)
        if value in known and (position < invariants or len(shape_of(value)) >= 2)
    }
    moving = known - {*body.inputs[:invariants]}
    return scan.params["length"] > 0 and _has_layer(body.jaxpr.jaxpr, known, moving, stacks)


def _unknown_state(body: Graph, state: Sequence[Var], known: set[Var]) -> set[Var]:
    reached = {*known, *body._fixed}
    for node in body.nodes:
        if reached.issuperset(variables(node.inputs)) and not node.eqn.effects:
            reached.update(node.outputs)
    pairs = zip(state, body.outputs, strict=False)
    return {old for old, new in pairs if old in known and not reached.issuperset(variables([new]))}


def _has_layer(jaxpr: Any, known: set[Var], moving: set[Var], stacks: set[Var]) -> bool:
    """Whether data is multiplied by a matrix that is `known`, and comes from one of the `stacks`
    and from something `moving`."""
    known, moving, stacks = {*known, *jaxpr.constvars}, set(moving), set(stacks)
    for eqn in jaxpr.eqns:
        operands = variables(eqn.invars)
        if known.issuperset(operands) and not eqn.effects:
            known.update(eqn.outvars)
            moving.update(eqn.outvars if moving.intersection(operands) else ())
            # A stack is cut up or converted, and does not grow.
            sources = [size_of(value) for value in stacks.intersection(operands)]
            stacks.update(x for x in eqn.outvars if size_of(x) <= max(sources, default=-1))
        elif eqn.primitive.name in CONTRACTIONS:
            if any(
                x in known and x in moving and x in stacks and len(shape_of(x)) >= 2
                for x in operands
            ):
                return True
        else:
            for body in subjaxprs(eqn):
                pairs = list(zip(body.invars[::-1], eqn.invars[::-1], strict=False))
                inner = [
                    {a for a, b in pairs if isinstance(b, Var) and b in values}
                    for values in (known, moving, stacks)
                ]
                if inner[1] and _has_layer(body, *inner):
                    return True
    return False


def unrolled(region: Region, *inputs: Any) -> list[Any]:
    def unroll(scan: Node, operands: list[Any]) -> list[Any]:
        (body,), length = scan.bodies, scan.params["length"]
        invariants, carried = scan_counts(scan.eqn)
        fixed, state = operands[:invariants], operands[invariants : invariants + carried]
        stacked = operands[invariants + carried :]
        caches = _updated_stacks(body, invariants + carried, carried)
        turns: dict[int, list[Any]] = {}
        for turn in range(length)[:: -1 if scan.params["reverse"] else 1]:

            def in_stack(node: Node, operands: list[Any], turn: int = turn) -> Sequence[Any]:
                if node not in caches:
                    return rebind(node, operands)
                place = caches[node]
                stacked[place] = _update_in_stack(node, stacked[place], turn, operands)
                return [lax.index_in_dim(stacked[place], turn, keepdims=False)]

            slices = [lax.index_in_dim(x, turn, keepdims=False) for x in stacked]
            given = zip((*fixed, *state, *slices), body.inputs, strict=True)
            values = Values.of(body.jaxpr, [conform(x, value.aval) for x, value in given])
            results = values.run(body.nodes, in_stack).arrays(body.outputs)
            state, turns[turn] = results[:carried], results[carried:]
        whole = {node.outputs[0]: stacked[place] for node, place in caches.items()}
        return state + [
            whole[value]
            if isinstance(value, Var) and value in whole
            else jnp.stack([turns[turn][position] for turn in range(length)])
            for position, value in enumerate(body.outputs[carried:])
        ]

    return region._run(inputs, unroll)


def _updated_stacks(body: Graph, first: int, carried: int) -> dict[Node, int]:
    """The writes to a slice of a scanned cache that the scan stacks again, and to which cache."""
    slices = {value: place for place, value in enumerate(body.inputs[first:])}
    facts, found = index(body), {}
    for value in dict.fromkeys(variables(body.outputs[carried:])):
        node = facts.producer(value)
        if node and node.op in ("dynamic_update_slice", "scatter"):
            cache = node.inputs[0]
            is_plain = (
                node.op != "scatter" or not node.params["dimension_numbers"].operand_batching_dims
            )
            if (
                isinstance(cache, Var)
                and cache in slices
                and facts.users(cache) == [node]
                and is_plain
            ):
                found[node] = slices[cache]
    return found


def _update_in_stack(node: Node, stack: Any, turn: int, operands: list[Any]) -> Any:
    if node.op == "dynamic_update_slice":
        _, update, *starts = operands
        first: Any = np.asarray(turn, dtype_of(node.inputs[2]) if starts else np.int32)
        return rebind(node, [stack, update[None], first, *starts])[0]
    _, indices, update = operands
    numbers = node.params["dimension_numbers"]
    numbers = numbers._replace(
        inserted_window_dims=(0, *(axis + 1 for axis in numbers.inserted_window_dims)),
        scatter_dims_to_operand_dims=(0, *(a + 1 for a in numbers.scatter_dims_to_operand_dims)),
    )
    first = jnp.full((*indices.shape[:-1], 1), turn, indices.dtype)
    indices = jnp.concatenate([first, indices], -1)
    return rebind(node, [stack, indices, update], dimension_numbers=numbers)[0]
