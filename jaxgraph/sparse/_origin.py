"""Telling whether two trainers compute the same, so that one may use the other's state."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxgraph._jax.meshes import typed_sharding

from ._batch import Batch
from ._mesh import MeshPlacement
from ._parameters import Skeleton

# A larger constant is a data set or a frozen model, which would be slow to read.
_LARGEST_CONSTANT = 2**16


@dataclass(frozen=True, eq=False)
class Example:
    """The types of the arguments of `Trainer.init`."""

    skeleton: Skeleton
    placement: MeshPlacement
    trained: list[Any]
    carried: list[Any]
    batch: Batch


@dataclass(frozen=True)
class Origin:
    """The trainer that made a state, as digests of what it computes for one example."""

    loss: str
    optimizer: str
    example: Example = field(compare=False)
    tx: Any = field(compare=False)


def type_of(array: Any) -> jax.ShapeDtypeStruct:
    if isinstance(array, jax.ShapeDtypeStruct):
        return array
    aval, sharding = jax.typeof(array), typed_sharding(array)
    found = jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
    return found if sharding.mesh.empty else found.update(sharding=sharding)


def digest(*jaxprs: ClosedJaxpr) -> str:
    """Equal for programs that differ only in their names and source lines."""
    summary = hashlib.sha256()
    for word in _words(jaxprs):
        summary.update(word.encode() + b"\n")
    return summary.hexdigest()


def _words(part: Any) -> Iterator[str]:
    if isinstance(part, Jaxpr | ClosedJaxpr):
        yield from map(_constant, getattr(part, "consts", ()))
        jaxpr: Any = getattr(part, "jaxpr", part)
        numbers: dict[Any, str] = {}

        def name(value: Any) -> str:
            if isinstance(value, Literal):
                return _constant(value.val)
            return numbers.setdefault(value, f"%{len(numbers)}")

        yield from map(name, (*jaxpr.constvars, *jaxpr.invars))
        for eqn in jaxpr.eqns:
            yield eqn.primitive.name
            yield from map(name, (*eqn.invars, *eqn.outvars))
            yield from _words([x for key, x in sorted(eqn.params.items()) if key != "name"])
        yield from map(name, jaxpr.outvars)
    elif isinstance(part, tuple | list):
        for item in part:
            yield from _words(item)
    elif not callable(part):
        yield re.sub(r"0x[0-9a-f]+", "", repr(part))


def _constant(value: Any) -> str:
    is_unreadable = (
        isinstance(value, jax.core.Tracer | jax.Ref)
        or (isinstance(value, jax.Array) and not value.is_fully_addressable)
        or jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.extended)
    )
    if is_unreadable or np.size(value) > _LARGEST_CONSTANT:
        return str(value.shape)
    return np.asarray(value).tobytes().hex()
