"""Which tables are sparse, and why the others are not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxgraph._core import Note

from ._walk import Unproved


@dataclass(frozen=True, repr=False)
class Report:
    sparse: tuple[str, ...]
    """The paths of the parameters that take the sparse path."""
    notes: tuple[Note, ...]
    """One for each parameter that is looked up and yet is dense."""
    whole_passes: int = 0
    """How often a `Trainer` has had to visit every row of a sparse table."""

    def __repr__(self) -> str:
        lines = [f"{name} is sparse." for name in self.sparse] + list(map(str, self.notes))
        if self.whole_passes:
            lines.append(f"Passes over a whole table so far: {self.whole_passes}.")
        return "\n".join(lines) or "No parameter is looked up by id, so all are dense."


def write_report(
    names: Sequence[str], tables: Sequence[int], obstacles: Mapping[int, Unproved]
) -> Report:
    notes = tuple(
        Note(f"{names[table]} is dense: {obstacle.reason}", obstacle.node)
        for table, obstacle in sorted(obstacles.items())
    )
    return Report(tuple(names[table] for table in tables), notes)
