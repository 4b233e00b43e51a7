"""Telling whether two programs compute the same, though they were traced from other functions."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxgraph._core.signature import Template
from jaxgraph._jax.subjaxprs import primal_of

from ._batch import Batch

# A larger constant is a data set or a frozen model, which would be slow to read.
_LARGEST_CONSTANT = 2**16


@dataclass(frozen=True)
class Origin:
    """The trainer that made a state, and the types of what its `init` was given."""

    recipe: Any
    form: Template = field(compare=False)
    types: list[Any] = field(compare=False)
    batch: Batch = field(compare=False)


def outline(*jaxprs: ClosedJaxpr) -> tuple[Hashable, ...]:
    """Equal for programs that differ only in names, source lines, callbacks and large constants."""
    return tuple(_words(jaxprs, is_exact=False))


def exact_outline(jaxpr: ClosedJaxpr) -> tuple[Hashable, ...]:
    """Equal only for programs that give the same values, while both are kept alive."""
    return tuple(_words(jaxpr, is_exact=True))


def _words(part: Any, is_exact: bool) -> Iterator[Hashable]:
    if isinstance(part, Jaxpr | ClosedJaxpr):
        yield from (_constant(x, is_exact) for x in getattr(part, "consts", ()))
        yield from _program(getattr(part, "jaxpr", part), is_exact)
    elif isinstance(part, tuple | list):
        yield len(part)
        for item in part:
            yield from _words(item, is_exact)
    elif is_exact:
        yield (type(part), part) if isinstance(part, Hashable) else id(part)
    elif not callable(part):
        yield re.sub(r"0x[0-9a-f]+", "", repr(part))


def _program(jaxpr: Any, is_exact: bool) -> Iterator[Hashable]:
    numbers: dict[Any, int] = {}

    def name(value: Any) -> Hashable:
        if isinstance(value, Literal):
            return value.aval, _constant(value.val, is_exact)
        return value.aval, numbers.setdefault(value, len(numbers))

    yield tuple(map(name, (*jaxpr.constvars, *jaxpr.invars)))
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name, eqn.ctx, *map(name, (*eqn.invars, *eqn.outvars))
        params = [x for key, x in sorted(eqn.params.items()) if key != "name"]
        yield from _words(primal_of(eqn) or params, is_exact)
    yield tuple(map(name, jaxpr.outvars))


def _constant(value: Any, is_exact: bool) -> Hashable:
    is_unreadable = (
        isinstance(value, jax.core.Tracer | jax.Ref)
        or (isinstance(value, jax.Array) and not value.is_fully_addressable)
        or jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.extended)
    )
    if is_unreadable or np.size(value) > _LARGEST_CONSTANT:
        return id(value) if is_exact else value.shape  # type: ignore[no-any-return]
    return np.asarray(value).tobytes()
