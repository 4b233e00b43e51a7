"""Moving values and equations between meshes that differ only in the types of their axes.

Under Explicit axes a sharding is part of an array's type, and every operation must say what it
does to it. Code that is to serve both kinds of mesh runs under Auto axes, and converts at its edge.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import (
    AbstractMesh,
    AxisType,
    NamedSharding,
    PartitionSpec,
    get_abstract_mesh,
    use_abstract_mesh,
)

from .equations import replay
from .types import Value, aval_of

NO_MESH = AbstractMesh((), ())
# The primitives that only say how their operand is spread over a mesh.
SHARDINGS = ("reshard", "sharding_constraint")


def typed_sharding(x: Any) -> NamedSharding:
    """The sharding in the type of `x`, which shows its mesh and its Explicit axes."""
    is_array = isinstance(x, jax.Array | jax.ShapeDtypeStruct)
    return jax.typeof(x).sharding if is_array else NamedSharding(NO_MESH, PartitionSpec())


def automatic(mesh: AbstractMesh) -> AbstractMesh:
    """`mesh` with its Explicit axes made Auto."""
    changes = dict.fromkeys(mesh.explicit_axes, AxisType.Auto)
    return mesh.update_axis_types(changes) if changes else mesh


def retype(x: Any, mesh: AbstractMesh, spec: PartitionSpec) -> Any:
    """`x` as a value on `mesh`, with the part of `spec` that names Explicit axes in its type."""
    entries = [tuple(a for a in axes_of(entry) if a in mesh.explicit_axes) for entry in spec]
    spec = spec.update(partitions=[entry or None for entry in entries])
    with use_abstract_mesh(mesh):
        return jax.sharding.reshard(x, NamedSharding(mesh, spec))


def as_automatic(x: Any) -> Any:
    """Take the Explicit axes out of the type of `x`, if they are Auto in the current mesh."""
    here, mesh = get_abstract_mesh(), typed_sharding(x).mesh.abstract_mesh
    if not mesh.explicit_axes or here.empty or here != automatic(mesh):
        return x
    return retype(x, here, PartitionSpec())


def on_automatic_axes(
    function: Callable[..., Sequence[Any]], results: Sequence[Value]
) -> Callable[..., Sequence[Any]]:
    """The function, run with any Explicit axes made Auto.

    Its first results get these values' types. Any others stay Auto, for another such function.
    """

    def run(*arrays: Any) -> Sequence[Any]:
        meshes = [get_abstract_mesh(), *(typed_sharding(x).mesh.abstract_mesh for x in arrays)]
        if (mesh := next((x for x in meshes if x.explicit_axes), None)) is None:
            return function(*arrays)
        with use_abstract_mesh(automatic(mesh)):
            found = function(*map(as_automatic, arrays))
        specs = [aval_of(value).sharding.spec for value in results]
        return [*map(retype, found, [mesh] * len(specs), specs), *found[len(specs) :]]

    return run


def as_jit_places(arrays: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    """The arrays under a jit's `in_shardings` or `out_shardings`, for running its body inline.

    Explicit axes are in the types of the body's values, which `replay_as_typed` follows.
    """

    def place(x: Any, sharding: Any) -> Any:
        if x is None or not isinstance(sharding, NamedSharding) or sharding.mesh.explicit_axes:
            return x
        return jax.lax.with_sharding_constraint(x, sharding)

    return list(map(place, arrays, shardings))


def axes_of(entry: Any) -> tuple[Any, ...]:
    """The mesh axes in one entry of a PartitionSpec."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def is_about_shardings(error: Exception) -> bool:
    """JAX has no one type for the errors of code that meets another kind of mesh."""
    return any(word in str(error).lower() for word in ("mesh", "shard", "partitionspec"))


def replay_as_typed(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """`replay`, for an equation that may have been traced with Explicit axes that are now Auto."""
    here = get_abstract_mesh()
    if here.empty or here.explicit_axes or here.manual_axes:
        return replay(eqn, operands)
    with eqn.ctx.manager:
        there = get_abstract_mesh()

    def as_traced(x: Any, value: Any) -> Any:
        sharding = getattr(value.aval, "sharding", None)
        if isinstance(value, Literal) or sharding is None or typed_sharding(x).mesh.empty:
            return x
        mesh = there if sharding.mesh.empty else sharding.mesh
        return retype(x, mesh, sharding.spec) if mesh.explicit_axes else x

    return list(map(as_automatic, replay(eqn, list(map(as_traced, operands, eqn.invars)))))


def replay_here(eqn: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """`replay` on the current mesh, for an equation with no body and operands of other shapes."""
    here = get_abstract_mesh()
    unplaced = {key: None for key in ("sharding", "out_sharding") if key in eqn.params}
    with eqn.ctx.manager, use_abstract_mesh(here):
        context = type(eqn.ctx)()
    return replay(eqn.replace(params=eqn.params | unplaced, ctx=context), operands)
