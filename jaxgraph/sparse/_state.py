"""What a Trainer carries from step to step."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import NamedSharding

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
        """What `pick` makes of the plain state with marks for its arrays, and those that it took."""
        part = pick(self.form.layout.fill(map(Mark, range(len(self.names)))))
        return part, [x.position for x in jax.tree.leaves(part) if isinstance(x, Mark)]


@dataclass(frozen=True)
class Mark:
    position: int


class Stored(NamedTuple):
    stale_rows: list[Array]
    ledger: Ledger


@jax.tree_util.register_pytree_with_keys_class
class TrainerState:
    """An opaque pytree. Its rows are stale, so read it through the trainer."""

    __slots__ = ("_dense", "_plan", "_stored")

    def __init__(self, dense: list[Any], stored: list[Stored], plan: TrainerPlan) -> None:
        """`dense` has the arrays of the plain state, with None for those that are `stored`."""
        self._dense, self._stored, self._plan = dense, stored, plan

    def tree_flatten(self) -> tuple[Any, TrainerPlan]:
        return (self._dense, self._stored), self._plan

    def tree_flatten_with_keys(self) -> tuple[Any, TrainerPlan]:
        frame = inspect.currentframe()
        while (frame := frame and frame.f_back) and self._stored:
            module = frame.f_globals.get("__name__", "")
            if module.startswith(_SAVERS):
                warnings.warn(
                    "A sparse trainer's raw state is being saved. The rows of its tables are "
                    f"stale, and mean nothing without the rest of it. {_SAVE_INSTEAD}",
                    stacklevel=1,
                )
            if not module.startswith("jax."):
                break
        key = jax.tree_util.GetAttrKey
        return ((key("_dense"), self._dense), (key("_stored"), self._stored)), self._plan

    @classmethod
    def tree_unflatten(cls, plan: TrainerPlan, parts: Sequence[Any]) -> "TrainerState":
        return cls(parts[0], parts[1], plan)

    def _types(self) -> list[jax.ShapeDtypeStruct]:
        """Those of the arrays of the plain state."""
        types = [None if x is None else type_of(x) for x in self._dense]
        for position, (store, table, leaf) in leaves_by_position(self._stores()).items():
            found, lead = type_of(store.leaves[leaf]), store.group.leads[table]
            placed = found.sharding and NamedSharding(
                found.sharding.mesh, found.sharding.spec.update(partitions=found.sharding.spec[:1])
            )
            types[position] = found.update(shape=(*lead, *found.shape[1:]), sharding=placed)
        return types  # type: ignore[return-value]

    def _stores(self, placement: MeshPlacement | None = None) -> list[Store]:
        """With a `placement`, for use under `placement.automatic()`."""
        stored = jax.tree.map(as_automatic, self._stored) if placement else self._stored
        shards = (placement or self._plan.placement).shards
        return [
            Store(group, shards(group.members[0][0]), ledger, leaves)
            for group, (leaves, ledger) in zip(self._plan.groups, stored, strict=True)
        ]

    @classmethod
    def _of(
        cls, arrays: Sequence[Any], stores: Sequence[Store], plan: TrainerPlan, here: MeshPlacement
    ) -> "TrainerState":
        """A state from arrays that were computed under `here.automatic()`."""
        held = leaves_by_position(stores)
        pairs = enumerate(zip(arrays, plan.placement.specs, strict=True))
        dense = [None if n in held else here.hand_over(x, spec) for n, (x, spec) in pairs]
        stored = [here.hand_over(Stored(x.leaves, x.ledger), x.shards.by_row) for x in stores]
        return cls(dense, stored, plan)

    def __getattr__(self, name: str) -> Any:
        if name in ("params", "opt_state"):
            raise AttributeError(
                f"The rows in a trainer's state are stale. Call trainer.{name}(state)."
            )
        raise AttributeError(
            f"A trainer's state has no attribute {name!r}. Read it with trainer.train_state(state), "
            f"or one array of it with trainer.get(state, {name!r})."
        )

    def __reduce__(self) -> Any:
        raise TypeError(f"A trainer's state is not a checkpoint. {_SAVE_INSTEAD}")

    def __copy__(self) -> Any:
        return TrainerState(self._dense, self._stored, self._plan)

    def __deepcopy__(self, _: Any) -> Any:
        return jax.tree.map(jax.numpy.copy, self)

    def __repr__(self) -> str:
        return f"<TrainerState: sparse tables {list(self._plan.report.sparse)}, with stale rows>"
