"""Doing the work for identical layers once."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.extend.source_info_util import SourceInfo

from jaxgraph._core import Node, Region
from jaxgraph._core.replacement import Pretraced, trace_replacement
from jaxgraph._jax.calls import CallMaker
from jaxgraph._jax.equations import assemble, replay
from jaxgraph._jax.types import Value

# Runs a node on other operands, as `rebind` does.
Bind: TypeAlias = Callable[..., Sequence[Any]]


def structure_of(eqns: Iterable[JaxprEqn], values: Iterable[Value]) -> Hashable:
    """Equal only if the equations do the same, with these values in the same places among them.

    A custom derivative is known by where its function is defined, which is enough for JAX's own.
    """
    numbers: dict[Var, int] = {}

    def place(value: Value) -> Hashable:
        if isinstance(value, Literal):  # By its bits, so that -0.0 is not 0.0.
            return value.aval, np.asarray(value.val).tobytes()
        return numbers.setdefault(value, len(numbers))

    def params(eqn: JaxprEqn) -> Hashable:
        if eqn.primitive.name != "custom_jvp_call":
            return tuple(eqn.params.items())
        body = eqn.params["call_jaxpr"].jaxpr
        return body.debug_info.func_src_info, structure_of(body.eqns, [*body.invars, *body.outvars])

    steps = tuple(
        (eqn.primitive, eqn.ctx, params(eqn), *map(place, eqn.invars), *map(place, eqn.outvars))
        for eqn in eqns
    )
    return steps, tuple(map(place, values)), tuple(value.aval for value in numbers)


class SharedReplacements:
    """Traces one replacement for all identical regions. Each calls it under its own scopes."""

    def __init__(self) -> None:
        self._traced: dict[Hashable, ClosedJaxpr] = {}

    def get(
        self, region: Region, plan: Hashable, make: Callable[[Bind], Callable[..., Any]]
    ) -> Pretraced:
        """`make(bind)` gives the replacement. It may depend on the region's nodes and on `plan`."""
        eqns = [node.eqn for node in region.nodes]
        stacks = [eqn.source_info.name_stack.stack for eqn in eqns]
        scopes = map(set, zip(*stacks, strict=False))
        depth = len(list(itertools.takewhile(lambda names: len(names) == 1, scopes)))

        def bind(node: Node, operands: Sequence[Any], **changes: Any) -> Sequence[Any]:
            source = node.eqn.source_info
            inner = source.replace(name_stack=source.name_stack[depth:])
            return replay(node.eqn.replace(source_info=inner), operands, **changes)

        # With the line, so that what later passes say of the shared nodes is true of each region.
        written = region.nodes[-1].source, *(stack[depth:] for stack in stacks)
        key = structure_of(eqns, (*region.inputs, *region.outputs)), written, plan
        if (body := self._traced.get(key)) is None:
            body = self._traced[key] = trace_replacement(region, make(bind))
        if not depth:
            return Pretraced(body)
        inputs, outputs = ([Var(aval) for aval in x] for x in (body.in_avals, body.out_avals))
        call = self._calls.call("attention", body, inputs, outputs)
        outer = SourceInfo(None, eqns[0].source_info.name_stack[:depth])
        return Pretraced(assemble({}, inputs, [call.replace(source_info=outer)], outputs))

    @cached_property
    def _calls(self) -> CallMaker:
        return CallMaker()
