"""Where the parameters and the optimizer's state live on a mesh."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxgraph._core import Graph
from jaxgraph._errors import GraphError
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.meshes import NO_MESH, as_automatic, automatic, axes_of, retype, typed_sharding
from jaxgraph._jax.source import current_line, short

from .shards import Shards

_BY_ROWS = "jax.device_put(table, NamedSharding(mesh, PartitionSpec(axis)))"


@dataclass(frozen=True)
class MeshPlacement:
    mesh: AbstractMesh
    specs: tuple[PartitionSpec | None, ...]
    """One for each held array. None leaves the choice to the compiler."""

    def beside(self, *arrays: Any) -> MeshPlacement:
        """With no mesh of its own, it takes that of `arrays` or of the context."""
        if not self.mesh.empty:
            return self
        meshes = [typed_sharding(x).mesh for x in jax.tree.leaves(arrays)]
        meshes = [mesh for mesh in (*meshes, jax.sharding.get_abstract_mesh()) if not mesh.empty]
        # Inside the user's own shard_map, each device trains the block that it sees.
        is_on_mesh = meshes and not any(mesh.manual_axes for mesh in meshes)
        return replace(self, mesh=meshes[0].abstract_mesh) if is_on_mesh else self

    def automatic(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which the trainer computes, where shardings are not part of types."""
        if self.mesh.empty:
            return contextlib.nullcontext()
        return jax.sharding.use_abstract_mesh(automatic(self.mesh))

    def shards(self, position: int) -> Shards:
        return Shards(automatic(self.mesh), _row_axes(self.specs[position]))

    def pin(self, array: Any, spec: PartitionSpec | None) -> Any:
        if self.mesh.size <= 1 or spec is None:
            return array
        return jax.lax.with_sharding_constraint(array, NamedSharding(automatic(self.mesh), spec))

    def hand_over(self, arrays: Any, spec: PartitionSpec | None) -> Any:
        """Pin results, and give them the types that the user's mesh calls for."""

        def placed(x: Any) -> Any:
            x = self.pin(x, spec)
            return retype(x, self.mesh, spec or PartitionSpec()) if self.mesh.explicit_axes else x

        return jax.tree.map(lambda x: placed(x) if isinstance(x, jax.Array) else x, arrays)

    def with_hidden_tables(
        self, tables: Collection[int], trained: Sequence[Any], names: Sequence[str]
    ) -> MeshPlacement:
        """A trace hides shardings along Auto axes. Spread such tables as far as they divide."""
        specs = list(self.specs)
        for table in tables:
            if specs[table] is None and self.mesh.size > 1:
                specs[table] = self._most_shards(trained[table])
                if not _row_axes(specs[table]) and self.mesh.auto_axes:
                    warnings.warn(
                        f"{names[table]}, passed at {short(current_line())}, is held whole on each "
                        f"device: its {trained[table].shape[0]} rows do not divide along any axis "
                        f"of the mesh. Pad it to a multiple of {self.mesh.size} rows, or call init "
                        "outside jit, where it keeps the sharding that it has.",
                        stacklevel=2,
                    )
        return replace(self, specs=tuple(specs))

    def check_table(self, position: int, name: str) -> None:
        spec = self.specs[position] or PartitionSpec()
        kinds = {axis in self.mesh.explicit_axes for axis in _row_axes(spec)}
        if len(kinds) > 1:
            raise GraphError(
                f"{name}, passed at {short(current_line())}, has the sharding {spec}, which splits "
                "its rows along both Auto and Explicit axes. JAX would gather the Auto ones on "
                "every step. Give these axes one type, with jax.make_mesh(..., axis_types=)."
            )
        if any(self.mesh.shape[axis] > 1 for entry in spec[1:] for axis in axes_of(entry)):
            raise GraphError(
                f"{name}, passed at {short(current_line())}, has the sharding {spec}, which puts "
                "parts of a row on different devices. A sparse table is sharded by rows, along "
                f"its first axis alone: {_BY_ROWS}."
            )

    def with_state(self, params: Any, opt_state: Any, others: Sequence[Any]) -> MeshPlacement:
        """Add an optimizer's state for these parameters, and others, which stay as they lie."""
        found = [*zip(jax.tree.leaves_with_path(params), self.specs, strict=True)]
        specs = [_like_its_parameter(*x, found) for x in jax.tree.leaves_with_path(opt_state)]
        for array in others:
            sharding = (
                typed_sharding(array)
                if isinstance(array, jax.core.Tracer)
                else getattr(array, "sharding", None)
            )
            is_here = (
                isinstance(sharding, NamedSharding) and sharding.mesh.abstract_mesh == self.mesh
            )
            specs.append(_spec_of(array, sharding) if is_here else PartitionSpec())
        return replace(self, specs=(*self.specs, *(None if self.mesh.empty else x for x in specs)))

    def with_leaves(self, tables: Iterable[Sequence[int]]) -> MeshPlacement:
        """Put the other leaves of each sparse table where its first one is."""
        rows = {leaf: self.shards(table).by_row for table, *leaves in tables for leaf in leaves}
        specs = (rows.get(n, spec) for n, spec in enumerate(self.specs))
        return self if self.mesh.empty else replace(self, specs=tuple(specs))

    def typed(self, array: jax.ShapeDtypeStruct, spec: PartitionSpec | None) -> Any:
        """The type that `hand_over` gives an array."""
        if not self.mesh.explicit_axes:
            return array
        entries = [tuple(a for a in axes_of(x) if a in self.mesh.explicit_axes) for x in spec or ()]
        return array.update(
            sharding=NamedSharding(self.mesh, PartitionSpec(*(x or None for x in entries)))
        )

    def _most_shards(self, table: Any) -> PartitionSpec:
        axes = _row_axes(typed_sharding(table).spec)
        for axis in () if axes else self.mesh.auto_axes:
            if table.shape[0] % math.prod(self.mesh.shape[a] for a in (*axes, axis)) == 0:
                axes += (axis,)
        return PartitionSpec(axes or None)


def find_placement(
    names: Sequence[str], trained: Sequence[Any]
) -> tuple[MeshPlacement, Mesh | None]:
    """The placement of the parameters, and their devices unless a trace hides those."""
    meshes: dict[Any, str] = {}
    specs: list[PartitionSpec | None] = []
    for name, array in zip(names, trained, strict=True):
        is_traced = isinstance(array, jax.core.Tracer)
        sharding = typed_sharding(array) if is_traced else getattr(array, "sharding", None)
        _check_kind(name, sharding)
        if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
            specs.append(PartitionSpec())
        elif sharding.mesh.manual_axes:
            return MeshPlacement(NO_MESH, (None,) * len(trained)), None
        else:
            meshes.setdefault(sharding.mesh, name)
            specs.append(_spec_of(array, sharding))
    devices = [mesh for mesh in meshes if isinstance(mesh, Mesh)]
    if len(devices) > 1 or len({mesh.abstract_mesh for mesh in meshes}) > 1:
        (one, first), *_, (other, second) = meshes.items()
        raise GraphError(
            f"{first} and {second}, passed at {short(current_line())}, are on different meshes, "
            f"{one} and {other}, or on devices in another order. Put all parameters on one mesh."
        )
    if not meshes:
        return MeshPlacement(NO_MESH, (None,) * len(trained)), None
    return MeshPlacement(next(iter(meshes)).abstract_mesh, tuple(specs)), next(iter(devices), None)


def move(array: Any, mesh: Mesh, spec: PartitionSpec | None) -> Any:
    """Put an array on the mesh part by part. With no `spec`, one that is there stays as it is."""
    if not isinstance(array, jax.Array | np.ndarray) or isinstance(array, jax.core.Tracer):
        return array
    if spec is None and getattr(getattr(array, "sharding", None), "mesh", None) == mesh:
        return array
    return jax.device_put(array, NamedSharding(mesh, spec or PartitionSpec()))


def automatic_values(graph: Graph, inputs: Sequence[Any]) -> Values:
    """The start of a run under `MeshPlacement.automatic`, of a graph that was traced anywhere."""
    given = {**graph._closed_over, **dict(zip(graph.inputs, inputs, strict=True))}
    return Values((var, as_automatic(x)) for var, x in given.items())


def _check_kind(name: str, sharding: Any) -> None:
    if isinstance(sharding, NamedSharding):
        kind, mesh = sharding.memory_kind, sharding.mesh
        if sharding.spec.unreduced or sharding.spec.reduced:
            fault = f"has the sharding {sharding.spec}, which is part of a sum over devices"
        elif isinstance(mesh, Mesh) and kind != NamedSharding(mesh, sharding.spec).memory_kind:
            fault = f"is in {kind} memory, where its rows cannot be updated in place"
        else:
            return
    elif sharding is not None and sharding.num_devices > 1:
        fault = f"has a {type(sharding).__name__}, which names no mesh"
    else:
        return
    raise GraphError(f"{name}, passed at {short(current_line())}, {fault}. Use {_BY_ROWS}.")


def _spec_of(array: Any, sharding: Any) -> PartitionSpec | None:
    is_hidden = isinstance(array, jax.core.Tracer) and sharding.mesh.auto_axes
    return None if is_hidden else sharding.spec


def _row_axes(spec: PartitionSpec | None) -> tuple[str, ...]:
    return axes_of(spec[0]) if spec else ()


def _like_its_parameter(path: Any, leaf: Any, params: Sequence[Any]) -> PartitionSpec | None:
    """Optax keeps state in trees shaped like the parameters, so the end of a path names one."""
    named = [(x, spec) for (end, x), spec in params if path[len(path) - len(end) :] == end]
    for parameter, spec in (*named, *((x, spec) for (_, x), spec in params)):
        if parameter.shape == leaf.shape:
            return spec
    for parameter, spec in named:
        if parameter.shape[:1] == leaf.shape[:1]:
            return None if spec is None else PartitionSpec(_row_axes(spec) or None)
    return PartitionSpec()
