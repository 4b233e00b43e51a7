"""Running, copying and assembling equations."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jax.core import Tracer, eval_jaxpr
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

from .tracing import is_debugging_numbers, is_staging
from .types import Value, as_array, is_ref

_DEBUG_INFO = DebugInfo("jaxgraph", "graph", None, None)


def replay(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """Apply an equation to new operands, with the scopes and settings it was traced under."""
    stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    context = source_info_util.user_context(eqn.source_info.traceback, name_stack=stack)
    with context, eqn.ctx.manager:
        out = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return out if eqn.primitive.multiple_results else [out]


def evaluate(closed: ClosedJaxpr, *args: Any) -> list[Any]:
    """Run a jaxpr. Literal and constant outputs come back as arrays too."""
    if is_debugging_numbers() and not is_staging():
        outputs = _evaluate_unfused(closed.jaxpr, closed.consts, args)
    else:
        outputs = eval_jaxpr(closed.jaxpr, closed.consts, *args)
    return [as_array(x, aval) for x, aval in zip(outputs, closed.out_avals, strict=True)]


def _evaluate_unfused(jaxpr: Jaxpr, constants: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """JAX cannot look for a NaN inside a bare `jit` equation, and raises an internal error."""
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *args), strict=True))

    def read(wanted: Iterable[Value]) -> list[Any]:
        return [v.val if isinstance(v, Literal) else values[v] for v in wanted]

    for eqn in jaxpr.eqns:
        operands = read(eqn.invars)
        body = eqn.params.get("jaxpr") if eqn.primitive.name == "jit" else None
        if not any(isinstance(x, Tracer) for x in operands):
            body = body or eqn.params.get("call_jaxpr")
        results = evaluate(body, *operands) if body else replay(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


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


def visible_effects(closed: ClosedJaxpr) -> frozenset[Effect]:
    """The effects that a caller sees, which leave out the use of the jaxpr's own Refs."""
    return frozenset(e for e in closed.effects if type(e).__name__ != "InternalMutableArrayEffect")
