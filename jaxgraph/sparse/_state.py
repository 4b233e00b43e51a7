"""What a Trainer carries from step to step."""

from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array

from ._optimizer import Layout, Ledger
from ._parameters import Skeleton
from ._report import Report


@dataclass(frozen=True)
class Plan:
    """The static part of a state."""

    skeleton: Skeleton
    opt_structure: Any
    layouts: tuple[Layout, ...]
    """One for each sparse table."""
    report: Report = field(compare=False)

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
    _ledgers: list[Ledger]
    _plan: Plan = field(metadata={"static": True})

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
