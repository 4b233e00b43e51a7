"""Finding the state in which an optimizer holds a row's update back for a later step.

Such a row is usually idle on that step, so a lazy update would never apply it. Momentum also
outlives its gradient, but acts on every step. What marks an accumulator is a switch between its
state and the update: a value that is zero, or picks another branch, on steps that keep recurring.
"""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.subjaxprs import is_call, subjaxprs
from jaxgraph._jax.types import aval_of
from jaxgraph._primitives import COMPARISONS, IDENTITIES, VIEWS

_COPIES = IDENTITIES | VIEWS | {"broadcast_in_dim"}
_GRADIENT, _PARAMETER, _NOISE = "gradient", "parameter", "noise"


@dataclass(frozen=True)
class _Flow:
    """What is known of one value. Leaves of the state are named by their positions."""

    data: frozenset[Hashable] = frozenset()
    """The gradients, parameters, noise and leaves with a table's rows that it is computed from."""
    gated: frozenset[Hashable] = frozenset()
    """Those of them that reach it through a switch."""
    counters: frozenset[int] = frozenset()
    """The scalar leaves that it is computed from."""
    tested: frozenset[int] = frozenset()
    """Those of them that were compared or flipped on the way, as one that starts over is."""
    recurs: bool = False
    is_switch: bool = False
    constant: Any = None
    copy_of: int | None = None
    """The leaf that it equals."""
    skips: int | None = None
    """The leaf that it equals while a switch is off."""


_SWITCH = _Flow(recurs=True, is_switch=True)


@dataclass(frozen=True)
class HeldBack:
    leaves: frozenset[int]
    accumulators: frozenset[int]
    """Those that are emptied when they act, in an update that needs nothing but gradients."""


def find_held_back(
    jaxpr: Jaxpr, grads: int, state: int, tables: Iterable[int], row_leaves: Collection[int]
) -> HeldBack:
    """Read a jaxpr from (grads, state, params, flags) to (updates, state), given leaf counts."""

    def run(cycling: Collection[int]) -> list[_Flow]:
        inputs = []
        for leaf, var in enumerate(jaxpr.invars, -grads):
            is_flag = aval_of(var).dtype == bool
            if leaf < 0:
                inputs.append(_Flow(frozenset({_GRADIENT})))
            elif leaf >= state:
                inputs.append(_SWITCH if is_flag else _Flow(frozenset({_PARAMETER})))
            elif leaf in row_leaves:
                inputs.append(_Flow(frozenset({leaf}), copy_of=leaf))
            else:
                recurs = leaf in cycling
                counters = frozenset({leaf} if aval_of(var).size == 1 else ())
                inputs.append(_Flow(counters=counters, recurs=recurs, is_switch=recurs and is_flag))
        return _run(jaxpr, inputs)

    outputs = run([n for n, new in enumerate(run(())[grads:]) if new.recurs or n in new.tested])
    held, accumulators = set(), set()
    for update in (outputs[table] for table in tables):
        for leaf in (leaf for leaf in row_leaves if leaf in update.data):
            new = outputs[grads + leaf]
            is_fed = not new.data.isdisjoint({_GRADIENT, _PARAMETER})
            # An optimizer that is skipped on some steps stores nothing on them. Slow weights
            # look the same, but the parameters move away from them meanwhile.
            is_skipped = new.skips == leaf and _PARAMETER not in new.data
            is_switched = leaf in update.gated and is_fed and not is_skipped
            is_late = _GRADIENT not in update.data and is_fed
            if is_switched or is_late or new.constant == 0:
                held.add(leaf)
            if is_switched and leaf in new.gated and update.data.isdisjoint({_PARAMETER, _NOISE}):
                accumulators.add(leaf)
    return HeldBack(frozenset(held), frozenset(accumulators))


def _run(jaxpr: Jaxpr, inputs: Sequence[_Flow]) -> list[_Flow]:
    values = Values(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))
    return list(map(_as_flow, values.run(jaxpr.eqns, _results).read(jaxpr.outvars)))


def _as_flow(x: Any) -> _Flow:
    """Besides flows there are literals, and None for a closed-over array."""
    if isinstance(x, _Flow):
        return x
    return _Flow() if x is None or np.ndim(x) else _Flow(constant=np.asarray(x).item())


def _results(eqn: JaxprEqn, given: list[Any]) -> list[_Flow]:
    operands = list(map(_as_flow, given))
    if eqn.primitive.name == "cond":
        branches = zip(*(_run(body, operands[1:]) for body in subjaxprs(eqn)), strict=True)
        return [_choose(operands[0], cases) for cases in branches]
    if is_call(eqn):
        return _run(subjaxprs(eqn)[0], operands)
    return [_apply(eqn, operands) for _ in eqn.outvars]


def _apply(eqn: JaxprEqn, operands: Sequence[_Flow]) -> _Flow:
    name = eqn.primitive.name
    if name in _COPIES:
        return operands[0]
    if name == "eq" and all(x.constant is not None for x in operands):
        return _Flow(constant=operands[0].constant == operands[1].constant)
    if name == "select_n":
        return _choose(operands[0], operands[1:])
    if name == "rem" and operands[1].constant == 1 and type(operands[1].constant) is int:
        return _Flow(constant=0)  # A period of one step holds nothing back.
    result = _merge(operands)
    is_bool = getattr(eqn.outvars[0].aval, "dtype", None) == np.bool_
    if name == "random_bits" and aval_of(eqn.outvars[0]).size > 1:
        return replace(result, data=result.data | {_NOISE})
    if name in ("rem", "random_bits") or (name == "and" and not is_bool):
        is_parity = operands[-1].constant == (2 if name == "rem" else 1) and not result.data
        result = replace(result, recurs=not result.data, is_switch=is_parity)
    if name in COMPARISONS and not _is_overflow_test(eqn, operands):
        # Comparing a counter with itself, as in `(n + 1) // k > n // k`, is a remainder too.
        is_integer = jnp.issubdtype(aval_of(eqn.invars[0]).dtype, jnp.integer)
        is_remainder = is_integer and bool(operands[0].counters & operands[1].counters)
        recurs = (result.recurs or is_remainder) and not result.data
        return replace(result, tested=result.counters, recurs=recurs, is_switch=recurs)
    if name in ("not", "xor", "neg", "sub"):
        result = replace(result, tested=result.tested | operands[-1].counters)
    if name in ("mul", "and", "or", "not", "neg", "clamp"):
        passes_switch = any(x.is_switch for x in operands)
    else:
        is_complement = name == "sub" and operands[0].constant == 1 and operands[1].is_switch
        passes_switch = is_complement or (name == "div" and operands[0].is_switch)
    if passes_switch:
        return replace(result, gated=result.data, is_switch=is_bool or not result.data)
    if name == "mul" and any(x.constant == 0 for x in operands):
        return _Flow(constant=0)
    return result


def _choose(index: _Flow, cases: Sequence[_Flow]) -> _Flow:
    if index.constant in range(len(cases)):
        return cases[int(index.constant)]
    if all(case == cases[0] for case in cases):
        return cases[0]
    recurs = any(case.recurs for case in cases)
    result = replace(_merge([index, *cases]), recurs=recurs and not _merge(cases).data)
    if not index.is_switch:
        return replace(result, is_switch=any(case.is_switch for case in cases))
    skips = next((case.copy_of for case in cases if case.copy_of is not None), None)
    return replace(
        result,
        gated=result.data,
        is_switch=not result.data and any(x.constant == 0 or x.is_switch for x in cases),
        skips=None if skips in result.gated else skips,
    )


def _merge(flows: Sequence[_Flow]) -> _Flow:
    data, gated, counters, tested = (
        frozenset().union(*(getattr(flow, field) for flow in flows))
        for field in ("data", "gated", "counters", "tested")
    )
    return _Flow(data, gated, counters, tested, not data and any(flow.recurs for flow in flows))


def _is_overflow_test(eqn: JaxprEqn, operands: Sequence[_Flow]) -> bool:
    """Optax stops its counters at the largest number of their type."""
    dtype = aval_of(eqn.invars[0]).dtype
    return jnp.issubdtype(dtype, jnp.integer) and operands[1].constant == jnp.iinfo(dtype).max
