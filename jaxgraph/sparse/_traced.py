"""Tracing a function of a state, with types that suit it on any kind of mesh."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr
from jax.sharding import NamedSharding, PartitionSpec

from jaxgraph._core.signature import Template, is_array
from jaxgraph._errors import GraphError
from jaxgraph._jax.meshes import is_about_shardings, typed_sharding
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.types import Aval, varying_axes

from ._batch import Batch
from ._mesh import MeshPlacement


@dataclass(frozen=True)
class Traced:
    jaxpr: ClosedJaxpr
    """From the arrays of the state and then of the batch, to those of the result."""
    result: Template


def type_of(array: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype of `array`, and what else is part of its type."""
    found, sharding = unplaced_type(jax.typeof(array)), typed_sharding(array)
    return found if sharding.mesh.empty else found.update(sharding=sharding)


def unplaced_type(aval: Aval) -> jax.ShapeDtypeStruct:
    """Without its sharding. Inside `shard_map` it keeps the axes along which it varies."""
    varying = {}
    if varying_axes(aval):
        varying = {"manual_axis_type": aval.manual_axis_type, "sharding": aval.sharding}
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, **varying)


def trace_on_state(
    function: Callable[[list[Any], Batch], Any],
    types: Sequence[Any],
    batch: Batch,
    placement: MeshPlacement,
    tables: Collection[int] | None = None,
) -> Traced:
    """Trace so that `table[ids]` needs no annotation. `tables` are the sparse arrays, if known."""
    batch, types = jax.tree.map(type_of, batch), list(types)

    def trace(types: list[Any], batch: Batch) -> Traced:
        layouts = []

        def flat(arrays: list[Any], batch: Batch) -> list[Any]:
            layout, results = Template.split(function(arrays, batch), is_array)
            layouts.append(layout)
            return results

        return Traced(jax.make_jaxpr(flat)(types, batch), layouts[-1])

    if not placement.mesh.explicit_axes:
        with placement.automatic():
            return trace(types, batch)
    # Rows will stand in for each lookup, so a sparse table may pose as replicated. An array that
    # is really read must not: it would be gathered on every device.
    everywhere = NamedSharding(placement.mesh, PartitionSpec())
    posing = [
        x.update(sharding=everywhere) if tables is None or n in tables else x
        for n, x in enumerate(types)
    ]
    attempts = [
        (placement.automatic(), jax.tree.map(lambda x: x.update(sharding=None), (types, batch))),
        # The function names Explicit axes, or closes over an array that has them in its type.
        (jax.sharding.use_abstract_mesh(placement.mesh), (types, batch)),
        (jax.sharding.use_abstract_mesh(placement.mesh), (posing, batch)),
    ]
    for context, arguments in attempts:
        try:
            with context:
                return trace(*arguments)
        except Exception as error:
            if not is_about_shardings(error):
                raise
            cause = error
    if isinstance(cause, GraphError):
        raise cause
    raise GraphError(
        f"The function used at {short(current_line())} names an Explicit mesh axis, or closes over "
        f"an array on such a mesh, so it must follow JAX's rules for those: {cause}\n"
        "Annotate that operation, pass the closed-over arrays in the batch, close over NumPy "
        "arrays, or make the axes Auto with jax.make_mesh(..., axis_types=)."
    ) from cause
