"""Nodes that treat each row by itself, and running them on a few rows.

An array's first `rank` axes number its rows. Some of its rows are held as `(count, *row_shape)`.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

from jax import lax
from jax.extend.core import Var

from jaxgraph._core import Node
from jaxgraph._jax.meshes import SHARDINGS, replay_here
from jaxgraph._jax.types import Value, shape_of, size_of, variables
from jaxgraph._primitives import ELEMENTWISE, REDUCTIONS, AxisUse, Fate, axis_map

# `pvary` needs the user's shard_map around it, and scalars are folded outside every mesh.
BY_ELEMENT = ELEMENTWISE - {"pvary"}
RESHAPING = frozenset({"broadcast_in_dim", "reshape", "squeeze"})
COLUMN_MOVES = frozenset({"slice", "pad", "concatenate", "split"})
REPLAYABLE = BY_ELEMENT | RESHAPING | REDUCTIONS | COLUMN_MOVES | frozenset(SHARDINGS)
# If a row has more numbers than this, its next axis may number rows too, as in a stack of tables.
WIDE_ROW = 256


def row_count(value: Value, rank: int) -> int:
    return math.prod(shape_of(value)[:rank])


def row_operands(node: Node, lead: tuple[int, ...]) -> list[Var] | None:
    """The operands whose row i alone feeds row i of the result, while the others are the same for
    every row. None if it is not so, or if the result's rows do not have the shape `lead`."""
    rank = len(lead)
    if node.op not in REPLAYABLE or shape_of(node.outputs[0])[:rank] != lead:
        return None
    kept, by_row = tuple(AxisUse(Fate.KEPT, axis) for axis in range(rank)), []
    for value, uses in zip(node.inputs, axis_map(node.eqn) or (), strict=True):
        if uses[:rank] == kept:
            by_row.append(value)
            continue
        for use, size in zip(uses, shape_of(value), strict=True):
            is_kept = use.fate is Fate.KEPT and (size == 1 or (use.result or 0) >= rank)
            if not is_kept and use.fate is not Fate.STRETCHED:
                return None
    return variables(by_row)


def regrouped_rank(node: Node, known: Value, rank: int, other: Value) -> int | None:
    """For a node that only changes a shape: how many axes of `other` hold the rows of `known`."""
    if node.op not in RESHAPING or size_of(known) != size_of(other):
        return None
    if node.op == "reshape" and node.params["dimensions"] is not None:
        return None
    ranks = range(len(shape_of(other)) + 1)
    return next((n for n in ranks if row_count(other, n) == row_count(known, rank)), None)


def params_for_rows(node: Node, rank: int, count: int) -> dict[str, Any]:
    """The parameters that name the number of rows, for `count` rows along the first axis."""
    lead, params = (count, *[1] * (rank - 1)), node.params
    if node.op == "slice":
        return {
            "limit_indices": (*lead, *params["limit_indices"][rank:]),
            "strides": params["strides"] and (*[1] * rank, *params["strides"][rank:]),
        }
    name = {"broadcast_in_dim": "shape", "reshape": "new_sizes"}.get(node.op)
    return {name: (*lead, *shape_of(node.outputs[0])[rank:])} if name else {}


def run_on_rows(
    node: Node, operands: Sequence[Any], by_row: Collection[Value], rank: int, count: int
) -> list[Any]:
    """The node's results on `count` rows, which are all that it gets of the operands `by_row`."""
    if node.op in SHARDINGS:  # A table's rows are placed by those who hold them.
        return list(operands)
    lead, changes = (count, *[1] * (rank - 1)), params_for_rows(node, rank, count)
    operands = [
        x.reshape(*lead, *x.shape[1:]) if value in by_row and rank > 1 else x
        for x, value in zip(operands, node.inputs, strict=True)
    ]
    results: Sequence[Any]
    if node.op == "broadcast_in_dim":
        dimensions = node.params["broadcast_dimensions"]
        results = [lax.broadcast_in_dim(operands[0], changes["shape"], dimensions)]
    elif node.op in RESHAPING:
        results = operands
    else:
        results = replay_here(node.eqn.replace(params=node.eqn.params | changes), operands)
    pairs = zip(results, node.outputs, strict=True)
    return [x.reshape(count, *shape_of(value)[rank:]) for x, value in pairs]
