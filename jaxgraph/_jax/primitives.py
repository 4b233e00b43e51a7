"""Which names are those of primitives."""

import gc

from jax import lax
from jax.extend.core import Primitive, primitives

# Defined only once their modules are imported.
_NOT_YET_IMPORTED = frozenset({"corner_pool", "pallas_call", "buffer_callback"})


def exported_names() -> set[str]:
    """Most of JAX's own."""
    values = (*vars(primitives).values(), *vars(lax).values())
    return {value.name for value in values if isinstance(value, Primitive)}


def all_names() -> set[str]:
    """Those of libraries and users too. JAX keeps no list, so this takes a pass over the heap."""
    found = {x.name for x in gc.get_objects() if issubclass(type(x), Primitive)}
    return exported_names() | found | _NOT_YET_IMPORTED
