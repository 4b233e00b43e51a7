"""Which tables are sparse, and why the others are not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxgraph._core import Node, Note
from jaxgraph._display import abridge, html_table, printable
from jaxgraph._jax.source import short

from ._parameters import Skeleton

_NO_TABLES = "No parameter is looked up by id, so all are dense."
_ALL_FROZEN = "What is looked up by id is not trained, so all is dense."
_IS_DENSE = " is dense: "
_NO_PARAM = "it is not an nnx.Param."
_LINEN_STATISTICS = "params['batch_stats']"


class Unproved(Exception):
    """A table must be dense. Carries the reason and the cure, and the node that is the cause."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.reason, self.node = reason, node


class Remark(NamedTuple):
    name: str
    treatment: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name} is {self.treatment}: {self.reason}"


@dataclass(frozen=True, repr=False)
class TableReport:
    sparse: tuple[str, ...]
    """The paths of the parameters that take the sparse path."""
    notes: tuple[Note, ...]
    """One for each parameter that is looked up and yet is dense."""
    whole_passes: int = 0
    """How often a `Trainer` has had to visit every row of a sparse table."""
    _remarks: tuple[Remark, ...] = ()
    _tables: frozenset[str] = frozenset()
    """The paths of all that are looked up and trained, sparse or dense."""
    _has_frozen: bool = False
    """Whether an array is looked up that is never changed."""

    def __str__(self) -> str:
        lines = [f"{name} is sparse." for name in self.sparse] + list(map(str, self.notes))
        remarks = list(map(str, self._remarks))
        return "\n".join(
            map(printable, (lines or [self._without_tables()]) + remarks + self._passes())
        )

    def __repr__(self) -> str:
        gap = "... {:,} more lines; print the report to see them all".format
        return "\n".join(abridge(str(self).split("\n"), 40, gap))

    def _repr_html_(self) -> str:
        # What needs attention comes first.
        rows: list[Sequence[str]] = []
        for note in self.notes:
            name, _, reason = note.message.partition(_IS_DENSE)
            rows.append((name, "dense", reason, short(note.source) if note.source else ""))
        rows += [(name, "sparse", "", "") for name in self.sparse]
        counts = f"Tables: {len(self.sparse):,} sparse, {len(self.notes):,} dense."
        caption = " ".join([counts if rows else self._without_tables(), *self._passes()])
        rows += [(*remark, "") for remark in self._remarks]
        shown = abridge(rows, 500, lambda n: (f"... {n:,} more",))
        width = 4 if self.notes or self._remarks else 2
        header = ("parameter", "update", "reason", "source")
        return html_table(caption, header[:width], (row[:width] for row in shown))

    def _without_tables(self) -> str:
        return _ALL_FROZEN if self._has_frozen else _NO_TABLES

    def _passes(self) -> list[str]:
        return [f"Passes over a whole table so far: {self.whole_passes}."] * (self.whole_passes > 0)


def write_report(
    names: Sequence[str],
    tables: Sequence[int],
    obstacles: Mapping[int, Unproved],
    remarks: tuple[Remark, ...] = (),
) -> TableReport:
    notes = tuple(
        Note(f"{names[table]}{_IS_DENSE}{obstacle.reason}", obstacle.node)
        for table, obstacle in sorted(obstacles.items())
    )
    every = frozenset(names[table] for table in (*tables, *obstacles))
    return TableReport(tuple(names[table] for table in tables), notes, 0, remarks, every)


def buffer_remarks(skeleton: Skeleton) -> tuple[Remark, ...]:
    """For the arrays that may not be meant as parameters."""
    remarks = [Remark(name, "held fixed", _NO_PARAM) for name in skeleton.buffers]
    if any(name.startswith(_LINEN_STATISTICS) for name in skeleton.names):
        why = "to jax.grad it is a parameter. To hold it fixed, pass it in the batch instead."
        remarks.append(Remark(_LINEN_STATISTICS, "trained", why))
    return tuple(remarks)
