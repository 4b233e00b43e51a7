"""Reading the multipliers of parameters from the nodes that use them."""

from collections import defaultdict
from collections.abc import Mapping, Set
from numbers import Integral
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, Literal, Var
from jax.extend.source_info_util import SourceInfo

from jaxgraph._attrs import AttrValue, plain_key, read_settings
from jaxgraph._errors import GraphError, did_you_mean
from jaxgraph._jax.source import current_line, short, user_line
from jaxgraph._jax.subjaxprs import operand_flows
from jaxgraph._primitives import MOVES

from .signature import argument_name
from .view import GraphView

_KEYS = ("lr_mult", "wd_mult")
# A parameter is still itself after these, so a cast outside a scope does not hide the scope.
_VIEWS = MOVES - {"pad", "stop_gradient", "tile"}

# For each input, each value that it is used under, and the records of the first such use.
_Uses = dict[Var, dict[Any, tuple[SourceInfo, ...]]]


class _View(NamedTuple):
    """A value that is nothing but parameters, and the scopes in which it was first marked."""

    parameters: frozenset[Var]
    settings: tuple[AttrValue, ...] = ()
    records: tuple[SourceInfo, ...] = ()


def multipliers(graph: GraphView, key: str, argnum: int) -> Any:
    where = f"At {short(current_line())}, graph.multipliers"
    if plain_key(str(key)) not in _KEYS:
        raise GraphError(
            f"{where} is asked for {key!r}.{did_you_mean(str(key), _KEYS)} "
            "Choose lr_mult or wd_mult."
        )
    key = plain_key(key)
    arguments: Any = (
        graph._templates[0].fill(graph.inputs) if graph._templates else (graph.inputs, {})
    )
    if isinstance(argnum, bool) or not (
        isinstance(argnum, Integral) and 0 <= argnum < len(arguments[0])
    ):
        raise GraphError(
            f"{where} has argnum={argnum!r}, but the graph was traced with {len(arguments[0])} "
            "positional arguments. Pass the parameters by position, and give that position."
        )
    uses: _Uses = defaultdict(dict)
    leaves = jax.tree.leaves(arguments[0][argnum])
    views = {leaf: _View(frozenset([leaf])) for leaf in leaves if isinstance(leaf, Var)}
    jaxpr = graph.jaxpr.jaxpr
    _collect(jaxpr, views, {*jaxpr.invars, *jaxpr.constvars}, (), key, uses)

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
    given: Mapping[Var, _View],
    data: Set[Var],
    enclosing: tuple[SourceInfo, ...],
    key: str,
    uses: _Uses,
) -> None:
    """Of the inputs of `jaxpr`, those `given` are parameters, and `data` are no mere counters."""
    views, data = dict(given), set(data)
    for eqn in jaxpr.eqns:
        operands = [value for value in eqn.invars if not isinstance(value, Literal)]
        if not data.isdisjoint(operands):
            data.update(eqn.outvars)
        if not (used := [views[value] for value in operands if value in views]):
            continue
        records = (eqn.source_info, *enclosing)
        if flows := operand_flows(eqn):
            for body, passed in flows:
                pairs = zip(body.invars, passed, strict=True)
                outer = {a: b for a, b in pairs if not isinstance(b, Literal)}
                inner = {a: views[b] for a, b in outer.items() if b in views}
                _collect(body, inner, {a for a in outer if outer[a] in data}, records, key, uses)
            continue
        settings = read_settings((record.name_stack for record in reversed(records)), key)
        # A scope within the one that marked a view wins; any other comes too late.
        used = [
            _View(view.parameters, settings, records)
            if settings[: len(view.settings)] == view.settings
            else view
            for view in used
        ]
        # ws[i] in a loop is a layer's weights, but table[token] is an activation.
        picks_layer = eqn.primitive.name == "dynamic_slice" and data.isdisjoint(operands[1:])
        is_view = eqn.primitive.name in _VIEWS and len(used) == len(eqn.invars)
        if (is_view or picks_layer) and len({view.settings for view in used}) == 1:
            parameters = frozenset().union(*(view.parameters for view in used))
            views.update(dict.fromkeys(eqn.outvars, used[0]._replace(parameters=parameters)))
        else:
            _record(used, uses)
    results = (value for value in jaxpr.outvars if not isinstance(value, Literal))
    _record([views[value] for value in results if value in views], uses)


def _record(views: list[_View], uses: _Uses) -> None:
    for view in views:
        for parameter in view.parameters if view.settings else ():
            uses[parameter].setdefault(view.settings[-1], view.records)
