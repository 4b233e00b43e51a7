"""Choosing the sparse tables of a step, and which of them share a store."""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from jaxgraph._jax.types import shape_of, varying_axes

from . import _cost
from ._lookups import Deadlock, StepGraph
from ._lookups.by_row import WIDE_ROW
from ._mesh import MeshPlacement
from ._optimizer import RowWise, TablePlan
from ._report import Unproved
from ._step import GroupPlan, order_of
from ._store import Group

# Row ids are int32, and one more than the last marks an empty slot.
_MOST_ROWS = 2**31 - 2


class TableChoice:
    """The outcome for each table of a step. `placement` gains the tables' own shardings."""

    def __init__(
        self, step: StepGraph, placement: MeshPlacement, types: Sequence[Any], names: Sequence[str]
    ) -> None:
        self._step, self._plans = step, dict[Hashable, TablePlan]()
        self.obstacles: dict[int, Unproved] = {}
        """Why each dense table is so, by its position in the state."""
        looked_up, tables = step.candidates.positions, list[RowWise]()
        updated = [n for n in looked_up if not step.after or step.after[n] is not step.before[n]]
        self.has_frozen = updated != looked_up
        for position in updated:
            if not any(position in table.positions for table in tables):
                try:
                    tables.append(self._cheapest(position, tables))
                except Unproved as obstacle:
                    self.obstacles[position] = obstacle
        tables = self._worth_it(tables)
        placement = placement.with_hidden_tables([x.positions[0] for x in tables], types, names)
        for table in tables:
            placement.check_table(table.positions[0], names[table.positions[0]])
        self.placement = placement.with_leaves([table.positions for table in tables])
        self.groups = self._grouped(tables)
        for table in tables:
            for position in table.positions[1:]:
                self.obstacles.pop(position, None)

    def _cheapest(self, position: int, others: Sequence[RowWise]) -> RowWise:
        if not self._step.after:
            raise Unproved("the optimizer changes the structure of its state. Keep it fixed.")
        if varying_axes(self._step.before[position].aval):
            raise Unproved(
                "the trainer runs inside a shard_map that checks how values vary. Give that "
                "check_vma=False, or call the trainer outside, on a table that is sharded by rows."
            )
        shape, proved, obstacles = shape_of(self._step.before[position]), [], []
        for rank in range(1, len(shape) + 1):
            if rank == 1 or (math.prod(shape[rank - 1 :]) > WIDE_ROW and _fits(shape[:rank])):
                try:
                    table = _rowwise(self._step, position, rank)
                    proved.append((_cost.sparse_time(table, self._plan(table)), rank, table))
                except Unproved as obstacle:
                    obstacles.append(obstacle)
        if not proved:
            raise next((x for x in obstacles if x.node), obstacles[0])
        *_, table = min(proved)
        if any(not table.owned.isdisjoint(other.owned) for other in others):
            raise Unproved("it shares optimizer state with another table. Give each table its own.")
        return table

    def _plan(self, table: RowWise) -> TablePlan:
        return self._plans[self._kind(table)]

    def _kind(self, table: RowWise) -> Hashable:
        """Equal for tables that can share a plan. The first of a kind is analysed."""
        if table.signature not in self._plans:
            self._plans[table.signature] = TablePlan(table)
        plan = self._plans[table.signature]
        if plan.rowwise is table or not plan.whole_reads:
            return table.signature
        if table not in self._plans:
            self._plans[table] = TablePlan(table)
        return table

    def _worth_it(self, tables: Sequence[RowWise]) -> list[RowWise]:
        savings: dict[Hashable, dict[RowWise, float]] = defaultdict(dict)
        for table in tables:
            saved = _cost.dense_time(table) - _cost.sparse_time(table, self._plan(table))
            if saved > 0:
                savings[self._kind(table)][table] = saved
        kept = {
            table
            for kind, saved in savings.items()
            if sum(saved.values()) > _cost.overhead(self._plans[kind])
            for table in saved
        }
        for table in (table for table in tables if table not in kept):
            count = max(table.reads.count, *(table.sums.counts.get(x, 0) for x in table.grads), 0)
            self.obstacles[table.positions[0]] = Unproved(
                f"that is faster, by an estimate for its {table.rows:,} rows and the {count:,} "
                "that a step looks up."
            )
        return [table for table in tables if table in kept]

    def _grouped(self, tables: Sequence[RowWise]) -> list["GroupPlan"]:
        alike: dict[Hashable, list[list[RowWise]]] = defaultdict(lambda: [[]])
        for table in tables:
            lists = alike[self._kind(table), self.placement.shards(table.positions[0]).axes]
            if lists[-1] and not _fits([sum(x.rows for x in (*lists[-1], table))]):
                lists.append([])
            lists[-1].append(table)
        groups = [self._group(members) for lists in alike.values() for members in lists]
        with contextlib.suppress(Deadlock):
            order_of(self._step, groups)
            return groups
        groups = []
        for table in tables:
            try:
                order_of(self._step, [*groups, group := self._group([table])])
                groups.append(group)
            except Deadlock:
                self.obstacles[table.positions[0]] = Unproved(
                    "the step takes one gradient of it from another, as sharpness-aware "
                    "minimization does, so the rows are not known in time."
                )
        return groups

    def _group(self, members: Sequence[RowWise]) -> GroupPlan:
        plan, rows = self._plan(members[0]), sum(table.rows for table in members)
        plan = plan if plan.rowwise is members[0] else TablePlan(members[0])
        rows //= self.placement.shards(members[0].positions[0]).count
        written = sum(table.sums.counts.get(x, 0) for table in members for x in table.grads)
        layout = plan.layout(rows)
        room = min(max(written * plan.period, 1), rows) if layout.resting else 0
        places, leads = tuple(x.positions for x in members), tuple(x.lead for x in members)
        return GroupPlan(Group(places, leads, layout, room), plan, members)


def prove_again(step: StepGraph, group: Group, shards: int) -> GroupPlan:
    """The plan for a group that was chosen for another batch or loss. Raises `Unproved`."""
    members = [
        _rowwise(step, positions[0], len(lead))
        for positions, lead in zip(group.members, group.leads, strict=True)
    ]
    plan = TablePlan(members[0])
    if plan.whole_reads and (len(members) > 1 or plan.is_swept != group.layout.is_swept):
        node = next(iter(plan.whole_reads.values()))
        raise Unproved(f"{f'this {node.op}' if node else 'its result'} reads all of it.", node)
    layout = plan.layout(sum(table.rows for table in members) // shards)
    if (
        tuple(table.positions for table in members) != group.members
        or any(table.signature != members[0].signature for table in members)
        or dataclasses.replace(layout, watched=group.layout.watched) != group.layout
        or not set(layout.watched) <= set(group.layout.watched)
    ):
        raise Unproved("the step updates it in another way than for the batch given to init.")
    return GroupPlan(group, plan, members)


def _rowwise(step: StepGraph, position: int, rank: int) -> RowWise:
    table = RowWise(step, position, rank)
    return table if table.grads else RowWise(step, position, rank, zeros_count=True)


def _fits(lead: Sequence[int]) -> bool:
    return math.prod(lead) <= _MOST_ROWS
