"""What a Trainer carries from step to step."""

import inspect
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec

from jaxgraph._jax.meshes import as_automatic

from ._batch import Fixed
from ._mesh import MeshPlacement
from ._optimizer import Ledger
from ._origin import Origin
from ._report import TableReport
from ._store import Group, Store, leaves_by_position
from ._traced import type_of

_SAVE_INSTEAD = (
    "Save trainer.train_state(state), or trainer.params(state) and trainer.opt_state(state), and "
    "resume with trainer.init."
)
_SAVERS = ("orbax.", "equinox._serialisation")


@dataclass(frozen=True)
class TrainerPlan:
    """The static part of a state. Arrays are known by their position in the plain loop's state."""

    form: Fixed
    """That state without its arrays."""
    names: tuple[str, ...]
    groups: tuple[Group, ...]
    placement: MeshPlacement
    origin: Origin
    report: TableReport = field(compare=False)

    def positions_in(self, pick: Callable[[Any], Any]) -> tuple[Any, list[int]]:
        """What `pick` makes of the plain state with marks for arrays, and those that it took."""
        part = pick(self.form.layout.fill(map(Mark, range(len(self.names)))))
        return part, [x.position for x in jax.tree.leaves(part) if isinstance(x, Mark)]


@dataclass(frozen=True)
class Mark:
    position: int


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class StoreState:
    stale_rows: list[Array]
    ledger: Ledger

    def tree_flatten(self) -> tuple[Any, None]:
        return (self.stale_rows, self.ledger), None

    def tree_flatten_with_keys(self) -> tuple[Any, None]:
        if _caller_outside_jax().startswith(_SAVERS):
            warnings.warn(
                "A sparse trainer's raw state is being saved. The rows of its tables are stale, "
                f"and mean nothing without the rest of it. {_SAVE_INSTEAD}",
                stacklevel=1,
            )
        key = jax.tree_util.GetAttrKey
        return ((key("stale_rows"), self.stale_rows), (key("ledger"), self.ledger)), None

    @classmethod
    def tree_unflatten(cls, _: None, parts: Sequence[Any]) -> "StoreState":
        return cls(*parts)


def _caller_outside_jax() -> str:
    """The module that has asked JAX to take a pytree apart."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    modules = (str(frame.f_globals.get("__name__")) for frame in frames)
    return next((x for x in modules if not x.startswith(("jax.", __name__))), "")


@jax.tree_util.register_dataclass
@dataclass(repr=False, eq=False)
class TrainerState:
    """An opaque pytree. Its rows are stale, so read it through the trainer."""

    _dense: list[Any]
    """The arrays of the plain loop's state, with None for those that are stored."""
    _stored: list[StoreState]
    _plan: TrainerPlan = field(metadata={"static": True})

    def _types(self) -> list[jax.ShapeDtypeStruct]:
        """Those of the arrays of the plain state."""
        types = [None if x is None else type_of(x) for x in self._dense]
        for position, (store, table, leaf) in leaves_by_position(self._stores()).items():
            found, packing = type_of(store.arrays[0]), store.group.layout.packing
            rows = found.sharding and found.sharding.update(
                spec=PartitionSpec(*found.sharding.spec[:1])
            )
            shape = *store.group.leads[table], *packing.shapes[leaf]
            types[position] = found.update(
                shape=shape, dtype=packing.dtypes[leaf], sharding=rows, weak_type=False
            )
        return types  # type: ignore[return-value]

    def _stores(self, placement: MeshPlacement | None = None) -> list[Store]:
        """With a `placement`, for use under `placement.automatic()`."""
        stored = jax.tree.map(as_automatic, self._stored) if placement else self._stored
        shards = (placement or self._plan.placement).shards
        return [
            Store(group, shards(group.members[0][0]), x.ledger, x.stale_rows)
            for group, x in zip(self._plan.groups, stored, strict=True)
        ]

    @classmethod
    def _of(
        cls, arrays: Sequence[Any], stores: Sequence[Store], plan: TrainerPlan, here: MeshPlacement
    ) -> "TrainerState":
        """A state from arrays that were computed under `here.automatic()`."""
        held = leaves_by_position(stores)
        pairs = enumerate(zip(arrays, plan.placement.specs, strict=True))
        dense = [None if n in held else here.hand_over(x, spec) for n, (x, spec) in pairs]
        stored = [here.hand_over(StoreState(x.arrays, x.ledger), x.shards.by_row) for x in stores]
        return cls(dense, stored, plan)

    def __getattr__(self, name: str) -> Any:
        if name in ("params", "opt_state"):
            raise AttributeError(
                f"The rows in a trainer's state are stale. Call trainer.{name}(state)."
            )
        raise AttributeError(
            f"A trainer's state has no attribute {name!r}. Call trainer.train_state(state), "
            f"or for one array trainer.get(state, {name!r})."
        )

    def __reduce__(self) -> Any:
        raise TypeError(f"A trainer's state is not a checkpoint. {_SAVE_INSTEAD}")

    def __copy__(self) -> Any:
        return TrainerState(self._dense, self._stored, self._plan)

    def __deepcopy__(self, _: Any) -> Any:
        return jax.tree.map(jax.numpy.copy, self)

    def __repr__(self) -> str:
        return f"<TrainerState: sparse tables {list(self._plan.report.sparse)}, with stale rows>"
