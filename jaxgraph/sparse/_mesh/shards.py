"""How one table's rows are divided among the devices."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


@dataclass(frozen=True)
class Shards:
    """Equal runs of rows along the mesh's `axes`, each copied along the other axes."""

    mesh: AbstractMesh
    axes: tuple[str, ...]

    @property
    def count(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def devices(self) -> int:
        return max(self.mesh.size, 1)

    @property
    def copy_axes(self) -> tuple[str, ...]:
        return tuple(axis for axis in self.mesh.axis_names if axis not in self.axes)

    @property
    def by_row(self) -> PartitionSpec:
        """For an array of which each shard has a part."""
        return PartitionSpec(self.axes or None)

    @property
    def by_device(self) -> PartitionSpec:
        """For an array of which each device has a part."""
        return PartitionSpec((*self.copy_axes, *self.axes) or None)

    def on_each(self, local: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """`local` as a function of whole arrays, which are split as `inputs` and `outputs` say."""
        if self.devices == 1:
            return local
        return jax.shard_map(
            local, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def everywhere(self, array: Array) -> Array:
        if self.devices == 1:
            return array
        return jax.lax.with_sharding_constraint(array, NamedSharding(self.mesh, PartitionSpec()))

    def padded(self, array: Array, fill: Any) -> Array:
        """`array`, made long enough to divide among the devices."""
        missing = -len(array) % self.devices
        widths = [(0, missing)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, widths, constant_values=fill) if missing else array
