"""Doing the work for identical layers once."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.extend.source_info_util import NameStack, SourceInfo

from jaxgraph._attrs import read_attrs
from jaxgraph._core import Node, Region
from jaxgraph._core.replacement import Pretraced, trace_replacement
from jaxgraph._jax.calls import CallMaker
from jaxgraph._jax.equations import assemble, replay
from jaxgraph._jax.types import Value

# Runs a node on other operands, as `rebind` does.
Bind: TypeAlias = Callable[..., Sequence[Any]]


def operation_of(eqn: JaxprEqn) -> Hashable:
    """Equal only for equations that do the same to their operands.

    A custom derivative is known by where its function is defined, which is enough for JAX's own.
    """
    if eqn.primitive.name != "custom_jvp_call":
        return eqn.primitive, eqn.ctx, *eqn.params.items()
    body = eqn.params["call_jaxpr"].jaxpr
    ends = (*body.invars, *body.outvars)
    return eqn.ctx, body.debug_info.func_src_info, structure_of(body.eqns, ends)


def structure_of(eqns: Iterable[JaxprEqn], values: Iterable[Value]) -> Hashable:
    """Equal only if the equations do the same, with these values in the same places among them."""
    numbers: dict[Var, int] = {}

    def place(value: Value) -> Hashable:
        if isinstance(value, Literal):  # By its bits, so that -0.0 is not 0.0.
            return value.aval, np.asarray(value.val).tobytes()
        return numbers.setdefault(value, len(numbers))

    steps = tuple((operation_of(eqn), *map(place, (*eqn.invars, *eqn.outvars))) for eqn in eqns)
    return steps, tuple(map(place, values)), tuple(value.aval for value in numbers)


class SharedReplacements:
    """Traces one replacement for all identical regions. Each calls it under its own scopes."""

    def __init__(self) -> None:
        self._traced: dict[Hashable, ClosedJaxpr] = {}

    def get(
        self,
        region: Region,
        core: Iterable[Node],
        plan: Hashable,
        make: Callable[[Bind], Callable[..., Any]],
    ) -> Pretraced:
        """`make(bind)` gives the replacement. It may depend on the region's nodes and on `plan`.

        The scopes are those of the `core` nodes, since a mask may be made outside its layer.
        """
        eqns = [node.eqn for node in region.nodes]
        scopes, around_all = _common_scopes(core), _common_scopes(region.nodes)
        if read_attrs([scopes[len(around_all) :]]):  # The other nodes must not inherit these.
            scopes = around_all

        def own_scopes(eqn: JaxprEqn) -> NameStack:
            names = eqn.source_info.name_stack
            is_inside = names.stack[: len(scopes)] == scopes.stack
            return names[len(scopes if is_inside else around_all) :]

        def bind(node: Node, operands: Sequence[Any], **changes: Any) -> Sequence[Any]:
            source = node.eqn.source_info.replace(name_stack=own_scopes(node.eqn))
            return replay(node.eqn.replace(source_info=source), operands, **changes)

        # With the line, so that what later passes say of the shared nodes is true of each region.
        written = region.nodes[-1].source, *(own_scopes(eqn).stack for eqn in eqns)
        key = structure_of(eqns, (*region.inputs, *region.outputs)), written, plan
        if (body := self._traced.get(key)) is None:
            body = self._traced[key] = trace_replacement(region, make(bind))
        if not scopes:
            return Pretraced(body)
        inputs, outputs = ([Var(aval) for aval in x] for x in (body.in_avals, body.out_avals))
        call = self._calls.call("attention", body, inputs, outputs)
        call = call.replace(source_info=SourceInfo(None, scopes))
        return Pretraced(assemble({}, inputs, [call], outputs))

    @cached_property
    def _calls(self) -> CallMaker:
        return CallMaker()


def _common_scopes(nodes: Iterable[Node]) -> NameStack:
    stacks = (node.eqn.source_info.name_stack.stack for node in nodes)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*stacks, strict=False))
    return NameStack(tuple(names[0] for names in shared))
