"""Reading the multipliers of parameters from the nodes that use them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
from jax.extend.core import Jaxpr, Literal, Var
from jax.extend.source_info_util import SourceInfo

from jaxgraph._attrs import plain_key, read_attrs
from jaxgraph._errors import GraphError, did_you_mean
from jaxgraph._jax.operands import operand_flows
from jaxgraph._jax.source import current_line, short, user_line

from .signature import argument_name

if TYPE_CHECKING:
    from .graph import Graph

_KEYS = ("lr_mult", "wd_mult")
# A parameter is still itself after these, so a cast outside a scope does not hide the scope.
_VIEWS = frozenset(
    {"broadcast_in_dim", "convert_element_type", "copy", "device_put", "name", "pvary", "reshape"}
    | {"rev", "sharding_constraint", "slice", "split", "squeeze", "transpose", "unstack"}
)

# For each input, each value that it is used under, and the records of the first such use.
_Uses = dict[Var, dict[Any, tuple[SourceInfo, ...]]]


def multipliers(graph: Graph, key: str, argnum: int) -> Any:
    where = f"At {short(current_line())}, graph.multipliers"
    if plain_key(key) not in _KEYS:
        raise GraphError(
            f"{where} is asked for {key!r}.{did_you_mean(key, _KEYS)} Choose lr_mult or wd_mult."
        )
    key = plain_key(key)
    uses: _Uses = defaultdict(dict)
    _collect(graph.jaxpr.jaxpr, {value: value for value in graph.inputs}, (), key, uses)
    arguments: Any = graph._layouts[0].fill(graph.inputs) if graph._layouts else (graph.inputs, {})
    if not 0 <= argnum < len(arguments[0]):
        raise GraphError(
            f"{where} has argnum={argnum}, but the graph was traced with {len(arguments[0])} "
            "positional arguments. Pass the parameters by position, and give that position."
        )

    def multiplier(path: Any, leaf: Any) -> float | None:
        if not isinstance(leaf, Var):
            return None
        if len(uses[leaf]) > 1:
            name = argument_name(
                (jax.tree_util.SequenceKey(0), jax.tree_util.SequenceKey(argnum), *path)
            )
            found = (f"{key}={v} at {short(user_line(at))}" for v, at in uses[leaf].items())
            raise GraphError(
                f"{name} is used under {' and '.join(found)}. A parameter has one multiplier: "
                "mark its uses alike, or leave all but one unmarked."
            )
        return float(next(iter(uses[leaf]), 1))

    return jax.tree.map_with_path(multiplier, arguments[0][argnum])


def _collect(
    jaxpr: Jaxpr,
    inputs: Mapping[Var, Var],
    enclosing: tuple[SourceInfo, ...],
    key: str,
    uses: _Uses,
) -> None:
    """`inputs` gives, for variables of `jaxpr`, the input of the graph that each one is."""
    origin = dict(inputs)
    for eqn in jaxpr.eqns:
        used = [origin[v] for v in eqn.invars if not isinstance(v, Literal) and v in origin]
        if not used:
            continue
        records = (eqn.source_info, *enclosing)
        if flows := operand_flows(eqn):
            for body, operands in flows:
                pairs = zip(body.invars, operands, strict=True)
                inner = {
                    a: origin[b] for a, b in pairs if not isinstance(b, Literal) and b in origin
                }
                _collect(body, inner, records, key, uses)
        elif (value := read_attrs(r.name_stack for r in reversed(records)).get(key)) is not None:
            for parameter in used:
                uses[parameter].setdefault(value, records)
        elif eqn.primitive.name in _VIEWS and len(eqn.invars) == 1:
            origin.update(dict.fromkeys(eqn.outvars, used[0]))
