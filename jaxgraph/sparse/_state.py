"""What a Trainer carries from step to step."""

from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array

from jaxgraph._jax.meshes import as_automatic

from ._mesh import MeshPlacement
from ._optimizer import HistoryLayout, Ledger
from ._origin import Origin
from ._parameters import Skeleton
from ._report import TableReport
from ._store import Store


@dataclass(frozen=True)
class TrainerPlan:
    """The static part of a state."""

    skeleton: Skeleton
    opt_structure: Any
    layouts: tuple[HistoryLayout, ...]
    """One for each sparse table."""
    placement: MeshPlacement
    origin: Origin
    report: TableReport = field(compare=False)

    @property
    def tables(self) -> list[int]:
        return [layout.positions[0] for layout in self.layouts]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class TrainerState:
    """An opaque pytree. Its rows are stale, so read it through the trainer."""

    _stale: list[Array]
    """The trained parameters, and then the leaves of the optimizer's state."""
    _carried: list[Array]
    """The model's other arrays, and then any state that a checkpoint had for its buffers."""
    _ledgers: list[Ledger]
    _plan: TrainerPlan = field(metadata={"static": True})

    def _opened(self, placement: MeshPlacement) -> tuple[list[Array], dict[int, Store]]:
        """The held arrays and the sparse tables, for use under `placement.automatic()`."""
        held, ledgers = jax.tree.map(as_automatic, (self._stale, self._ledgers))
        return held, {
            table: Store(
                layout, placement.shards(table), ledger, [held[i] for i in layout.positions]
            )
            for table, layout, ledger in zip(
                self._plan.tables, self._plan.layouts, ledgers, strict=True
            )
        }

    @classmethod
    def _of(
        cls,
        held: list[Array],
        carried: list[Array],
        ledgers: list[Ledger],
        plan: TrainerPlan,
        placement: MeshPlacement,
    ) -> "TrainerState":
        """A state from arrays that were computed under `placement.automatic()`."""
        specs = [placement.shards(table).by_row for table in plan.tables]
        held = list(map(placement.hand_over, held, placement.specs))
        return cls(held, carried, list(map(placement.hand_over, ledgers, specs)), plan)

    def __getattr__(self, name: str) -> Any:
        if name in ("params", "opt_state"):
            raise AttributeError(
                f"The rows in a trainer's state are stale. Call trainer.{name}(state)."
            )
        raise AttributeError(f"TrainerState has no attribute {name!r}.")

    def __reduce__(self) -> Any:
        raise TypeError(
            "A trainer's state is not a checkpoint. Save trainer.params(state) and "
            "trainer.opt_state(state), and resume with trainer.init(..., opt_state=)."
        )

    def __deepcopy__(self, _: Any) -> Any:
        return jax.tree.map(jax.numpy.copy, self)

    def __repr__(self) -> str:
        return f"<TrainerState: sparse tables {list(self._plan.report.sparse)}>"
