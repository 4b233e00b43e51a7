"""Arrays with their tags. Outside a loop, a tag takes memory only if an array has several."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from .ranking import MASK, OTHER, Stamp
from .spread import COPIES, FINITE, READS_ALL, inherited


class Tagged(NamedTuple):
    value: Any
    tags: Any = None
    """None if it is finite; an `int` if all its other numbers have that tag; or one for each."""

    def dense(self) -> Any:
        if self.tags is None:
            return jnp.full_like(self.value, FINITE, jnp.int32)
        if jnp.ndim(self.tags):
            return self.tags
        return jnp.where(jnp.isfinite(self.value), FINITE, self.tags).astype(jnp.int32)

    def lowest(self) -> int:
        if self.tags is None or isinstance(self.tags, int):
            return int(FINITE) if self.tags is None else self.tags
        return int(_range(self.tags[...])[0])


def can_be_nan(x: Any) -> bool:
    aval = jax.typeof(x)
    return not isinstance(aval, jax.ref.AbstractRef) and bool(
        jnp.issubdtype(getattr(aval, "dtype", bool), jnp.inexact)
    )


def is_finite(x: Any) -> bool:
    # XLA sums several times as fast as it tests. A sum may overflow, though.
    return not can_be_nan(x) or bool(np.isfinite(_total(x)) or _finite_parts(x)[0])


@jax.jit
def _total(x: Any) -> Any:
    return x.sum(dtype=jnp.complex64 if jnp.iscomplexobj(x) else jnp.float32)


@jax.jit
def _finite_parts(x: Any) -> tuple[Any, Any]:
    """Whether all of it is finite, and whether any is."""
    return jnp.isfinite(x).all(), jnp.isfinite(x).any()


def stamped(value: Any, received: Any, stamp: Stamp) -> Any:
    """The tags of a result, from those that it has received from its operands."""
    is_nan = jnp.isnan(value)
    own = jnp.where(is_nan, stamp.nan, stamp.infinity)
    if 1 < value.size < OTHER:
        places = jnp.arange(value.size, dtype=jnp.int32).reshape(value.shape)
        own += places * stamp.per_index * (own % MASK != OTHER)
    is_new = (received == FINITE) | (is_nan & (received >= MASK))
    return jnp.where(jnp.isfinite(value), FINITE, jnp.where(is_new, own, received)).astype(
        jnp.int32
    )


@dataclasses.dataclass(frozen=True)
class TagRule:
    """Equal for equations that do the same, so that layers share what is compiled."""

    eqn: JaxprEqn = dataclasses.field(compare=False)
    signature: object
    cotangent: int | None
    """The position of that operand, if the node is a trap."""
    reads_constant: bool = dataclasses.field(compare=False)
    """It has an operand that the code writes as NaN or infinity, which has no tags."""

    @classmethod
    def of(cls, eqn: JaxprEqn, cotangent: int | None, reads_constant: bool) -> Self:
        types = tuple(value.aval for value in eqn.invars)
        return cls(
            eqn, (eqn.primitive, tuple(eqn.params.items()), types), cotangent, reads_constant
        )

    def __call__(self, operands: Sequence[Tagged], result: Any, position: int, stamp: Stamp) -> Any:
        tags = [None if x.tags is None else x.dense() for x in operands]
        received = inherited(self.eqn, [x.value for x in operands], tags)[position]
        tags = stamped(result, received, stamp)
        if self.cotangent is None:
            return tags
        # The zero may have become NaN in an earlier trap, as in the derivative of a quotient.
        cotangent = operands[self.cotangent]
        earlier = cotangent.dense()
        is_masked = (cotangent.value == 0) | ((earlier < OTHER) & (earlier % stamp.traps != 0))
        is_caught = is_masked & (tags < OTHER) & (tags % stamp.traps == 0)
        return jnp.where(is_caught, tags + stamp.trap, tags)


def tagged_result(
    rule: TagRule, operands: Sequence[Tagged], result: Any, position: int, stamp: Stamp
) -> Tagged:
    """For arrays that are at hand. The tags are first only summed up, which takes no memory."""
    if is_finite(result):
        return Tagged(result)
    if (tag := _common_tag(rule, operands)) is not None:
        return Tagged(result, tag)
    lowest, highest = _range_by(rule, operands, result, position, stamp).tolist()
    if lowest == highest:
        return Tagged(result, lowest)
    return Tagged(result, _tags_by(rule, operands, result, position, stamp))


def _common_tag(rule: TagRule, operands: Sequence[Tagged]) -> int | None:
    """The tag of the whole result, if it is plain to see. That saves compiling the rule."""
    name, tagged = rule.eqn.primitive.name, [x for x in operands if x.tags is not None]
    if not tagged or rule.cotangent is not None or any(jnp.ndim(x.tags) for x in tagged):
        return None
    lowest = min(tagged, key=lambda x: x.tags)
    if name in COPIES and name != "gather" and not rule.reads_constant:
        return lowest.tags if all(x.tags == lowest.tags for x in tagged) else None
    is_flooded = name in READS_ALL and lowest.tags < MASK and not _finite_parts(lowest.value)[1]
    return lowest.tags if is_flooded else None


def settled(x: Tagged) -> Tagged:
    """With tags that take as little memory as they can."""
    if x.tags is None or isinstance(x.tags, int) or not can_be_nan(x.value):
        return x
    lowest, highest = _range(x.tags).tolist()
    return x._replace(tags=None if lowest == FINITE else lowest if lowest == highest else x.tags)


def healed(x: Tagged) -> Tagged:
    """With a finite number in place of each that comes from an origin that is not asked about."""
    if x.tags is None or (isinstance(x.tags, int) and x.tags != OTHER):
        return x
    if isinstance(x.tags, int):
        return Tagged(_finite_or_one(x.value))
    if isinstance(x.tags, jax.core.Tracer):
        return _without_others(x)
    return x if _range(x.tags).tolist()[1] < OTHER else settled(_without_others(x))


@jax.jit
def _finite_or_one(x: Any) -> Any:
    return jnp.where(jnp.isfinite(x), x, 1)


@jax.jit
def _without_others(x: Tagged) -> Tagged:
    is_other = (tags := x.dense()) == OTHER
    return Tagged(jnp.where(is_other, 1, x.value), jnp.where(is_other, FINITE, tags))


@jax.jit
def _range(tags: Any) -> Any:
    return jnp.stack(
        [tags.min(initial=FINITE), jnp.where(tags == FINITE, -1, tags).max(initial=-1)]
    )


_tags_by = jax.jit(TagRule.__call__, static_argnums=(0, 3))


@partial(jax.jit, static_argnums=(0, 3))
def _range_by(rule: TagRule, *arguments: Any) -> Any:
    return _range(rule(*arguments))
