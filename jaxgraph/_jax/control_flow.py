"""Running a loop, a branch or a call again, with a function in place of each of its bodies."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from .subjaxprs import scan_counts

# From the body's position in `bodies_of`, its inputs, and the loop's iteration or else None.
RunBody: TypeAlias = Callable[[int, list[Any], Any], list[Any]]


def with_bodies_run_by(
    eqn: JaxprEqn,
    operands: Sequence[Any],
    run: RunBody,
    array_of: Callable[[Any], Any] = lambda x: x,
    most: int | None = None,
) -> list[Any]:
    """The equation's results. An operand may be any pytree whose leaves have its shape, and then
    `array_of` takes the array itself from a condition or from the index of a branch. A loop stops
    after `most` iterations."""
    match eqn.primitive.name:
        case "scan":
            invariants, carry, rows = scan_operands(eqn, operands)

            def step(state: Any, row: Any) -> Any:
                results = run(0, [*invariants, *state[1], *row], state[0])
                return (state[0] + 1, results[: len(carry)]), results[len(carry) :]

            length, reverse = eqn.params["length"], eqn.params["reverse"]
            if most is not None:
                taken = slice(length - most, None) if reverse else slice(most)
                rows, length = jax.tree.map(lambda x: x[taken], rows), most
            (_, last), stacked = lax.scan(step, (jnp.int32(0), carry), rows, length, reverse)
            return [*last, *stacked]
        case "while":
            tested, invariants, carry = while_operands(eqn, operands)

            def goes_on(state: Any) -> Any:
                return array_of(run(0, [*tested, *state[1]], state[0])[0])

            def advance(state: Any) -> Any:
                new = run(1, [*invariants, *state[1]], state[0])
                if eqn.params["cond_jaxpr"].out_avals[0].shape:
                    # Under vmap each row has a condition, and one that is done keeps its state.
                    new = jax.tree.map(partial(_by_row, goes_on(state)), new, state[1])
                return state[0] + 1, new

            def is_due(state: Any) -> Any:
                return goes_on(state).any() & (True if most is None else state[0] < most)

            return lax.while_loop(is_due, advance, (jnp.int32(0), carry))[1]
        case "cond":
            inputs, branches = list(operands[1:]), range(len(eqn.params["branches"]))
            return lax.switch(
                array_of(operands[0]), [partial(run, i, inputs, None) for i in branches]
            )
    return run(0, list(operands), None)


def scan_operands(eqn: JaxprEqn, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Those that are invariant, those that are carried, and those that give a row at a time."""
    return _in_three(operands, *scan_counts(eqn))


def while_operands(
    eqn: JaxprEqn, operands: Sequence[Any]
) -> tuple[list[Any], list[Any], list[Any]]:
    """The invariants of the condition, those of the body, and those that are carried."""
    return _in_three(operands, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])


def _in_three(
    items: Sequence[Any], first: int, second: int
) -> tuple[list[Any], list[Any], list[Any]]:
    return list(items[:first]), list(items[first : first + second]), list(items[first + second :])


def _by_row(takes_new: Any, new: Any, old: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(takes_new, new.shape, range(takes_new.ndim)), new, old)
