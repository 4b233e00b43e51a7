"""Running, copying and assembling equations."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from jax.core import Tracer
from jax.extend import source_info_util
from jax.extend.core import (
    ClosedJaxpr,
    DebugInfo,
    Effect,
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
)

from .types import Value, is_ref, shape_of

_DEBUG_INFO = DebugInfo("jaxgraph", "graph", None, None)


def at_source_of(eqn: JaxprEqn) -> AbstractContextManager[Any]:
    """Gives what is traced the equation's source line and scopes."""
    stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=stack)


def replay(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """Apply an equation to new operands and parameters, under its own scopes and settings."""
    with at_source_of(eqn), eqn.ctx.manager:
        out = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
    return out if eqn.primitive.multiple_results else [out]


def _ref_of(effect: Effect) -> Var | None:
    return getattr(effect, "input", None)


def rewire(
    eqn: JaxprEqn,
    inputs: list[Value],
    outputs: list[Var] | None = None,
    source_info: source_info_util.SourceInfo | None = None,
) -> JaxprEqn:
    """A copy of an equation on other values. An effect names its Ref, so it moves too."""
    effects = eqn.effects
    if effects:
        moved = {id(old): new for old, new in zip(eqn.invars, inputs, strict=True)}
        effects = {
            effect.replace(moved[id(ref)]) if (ref := _ref_of(effect)) else effect  # type: ignore[attr-defined]
            for effect in effects
        }
    return eqn.replace(invars=inputs, outvars=outputs, effects=effects, source_info=source_info)


def is_ordered(eqn: JaxprEqn) -> bool:
    """Whether the equation must keep its place among the others that have effects."""
    # A collective's effect only records the axis that it uses.
    if any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects):
        return True
    return ends_or_starts_ref(eqn)


def ends_or_starts_ref(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return name in ("freeze", "free_ref") or (bool(eqn.outvars) and is_ref(eqn.outvars[0]))


def moves_between_devices(eqn: JaxprEqn) -> bool:
    """Whether it is a transfer, which means something else inside a jit."""
    return eqn.primitive.name == "device_put" and any(d is not None for d in eqn.params["devices"])


def unusual_shapes(eqn: JaxprEqn) -> str | None:
    """Why the equation's arrays cannot be cut up and rearranged, if they cannot."""
    values = [*eqn.invars, *eqn.outvars]
    sizes = [size for value in values for size in shape_of(value)]
    if not all(isinstance(size, int) for size in sizes):
        return "it has a symbolic shape"
    if 0 in sizes:
        return "it has an empty array"
    shardings = [getattr(value.aval, "sharding", None) for value in values]
    if any(axis is not None for s in shardings if s is not None for axis in s.spec):
        return "it has an explicitly sharded array"
    return None


def assemble(
    constants: Mapping[Var, Any],
    inputs: Sequence[Var],
    eqns: Iterable[JaxprEqn],
    outputs: Sequence[Value],
    *,
    is_high: bool = False,
) -> ClosedJaxpr:
    """Build a jaxpr without tracing. `is_high` says that it may hold hijax primitives."""
    eqns = list(eqns)
    effects = {effect for eqn in eqns for effect in eqn.effects}
    if effects:
        visible = {None, *constants, *inputs}
        effects = {effect for effect in effects if _ref_of(effect) in visible}
    jaxpr = Jaxpr(list(constants), inputs, outputs, eqns, effects, _DEBUG_INFO, is_high)
    return ClosedJaxpr(jaxpr, list(constants.values()))


def bind_inputs(closed: ClosedJaxpr, values: Mapping[int, Any]) -> ClosedJaxpr:
    """Turn the inputs at these positions into constants, and drop the constants left unused."""
    jaxpr = closed.jaxpr
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    constants |= {jaxpr.invars[position]: value for position, value in values.items()}
    reads = [*jaxpr.outvars, *(value for eqn in jaxpr.eqns for value in eqn.invars)]
    used = {value for value in reads if not isinstance(value, Literal)}
    return assemble(
        {var: value for var, value in constants.items() if var in used},
        [var for var in jaxpr.invars if var not in constants],
        jaxpr.eqns,
        jaxpr.outvars,
        is_high=jaxpr.is_high,
    )


def without_tracers(closed: ClosedJaxpr) -> tuple[ClosedJaxpr, list[Any]]:
    """The jaxpr with the tracers that it closes over as its first inputs, and those tracers."""
    jaxpr = closed.jaxpr
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    tracers = {var: constants.pop(var) for var, x in [*constants.items()] if isinstance(x, Tracer)}
    inputs = [*tracers, *jaxpr.invars]
    opened = assemble(constants, inputs, jaxpr.eqns, jaxpr.outvars, is_high=jaxpr.is_high)
    return opened if tracers else closed, list(tracers.values())


def visible_effects(closed: ClosedJaxpr) -> frozenset[Effect]:
    """The effects that a caller sees, which leave out the use of the jaxpr's own Refs."""
    return frozenset(e for e in closed.effects if type(e).__name__ != "InternalMutableArrayEffect")
