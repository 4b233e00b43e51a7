"""Proving that a step treats the rows of a table independently, and running it on a few."""

import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from jax import Array
from jax.extend.core import Var

from jaxgraph._core import Node
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.meshes import SHARDINGS
from jaxgraph._jax.subjaxprs import CALL, nested_equations, subjaxprs
from jaxgraph._jax.types import Value, dtype_of, shape_of, variables
from jaxgraph._primitives import LINEAR, LOOKUPS, REDUCTIONS

from .._lookups import Reads, StepGraph, Sums, find_sums, follow
from .._lookups.addresses import writes_rows
from .._lookups.by_row import params_for_rows, row_operands, run_on_rows
from .._lookups.sums import SCALINGS
from .._report import Unproved


class RowWise:
    """The part of a step whose first `rank` axes are one table's rows. Raises `Unproved`.

    The table's leaves are the arrays of the state that have those rows, the table itself first.
    """

    def __init__(self, step: StepGraph, table: int, rank: int, zeros_count: bool = False) -> None:
        """With `zeros_count`, an array of zeros is taken for a gradient."""
        self.step, self.rank, self._zeros_count = step, rank, zeros_count
        self.lead = shape_of(step.before[table])[:rank]
        self.rows = math.prod(self.lead)
        self.owned: set[Var] = set()
        """The values computed from the table's gradients, rows or state."""
        self.resizable: set[Var] = set()
        """Table-sized values that can be computed for some rows alone, such as `zeros_like`."""
        self.outside: dict[Var, None] = {}
        """The other table-sized values that meet it, such as a rate for each row."""
        self.sums, self.reads = Sums(), Reads()
        self.whole_reads: dict[Var, Node | None] = {}
        """The owned values that a node needs whole. None stands for the step's results."""
        self._grads: list[Var] = []
        self._reductions: set[Node] = set()
        self._exits: list[tuple[Var, Node]] = []
        self._pending: list[Var] = []
        if self.rows < 2:
            raise Unproved("it has a single row, so there is nothing to save.")
        last = step.index.producer(step.after[table])
        if last and writes_rows(last.op) and last.inputs[0] is step.before[table]:
            raise Unproved(
                f"this {last.op} already writes only some of its rows, so it runs as it is.", last
            )
        self._own([step.before[table]])
        while self._pending:
            self._spread(self._pending.pop())

        places = step.index.positions
        self.grads = sorted(self._grads, key=lambda x: places[step.index.producers[x]])
        """The values that are zero in every row but those looked up."""
        self.reductions = sorted(self._reductions, key=places.__getitem__)
        """The nodes that reduce owned values over the rows."""
        others = sorted(step.positions[x] for x in self.owned if x in step.positions)
        self.positions = (table, *(position for position in others if position != table))
        """Where the leaves lie among the arrays of the state."""
        self.before = [step.before[position] for position in self.positions]
        self.after: list[Any] = [step.after[position] for position in self.positions]
        self._check_outside()
        for var, node in self._exits:
            self._leave(var, node)
        for var in self.owned.intersection(variables(step.rest)):
            self._leave(var, None)

    def nodes_behind(self, values: Iterable[Value]) -> list[Node]:
        """The nodes, in order, that compute these values row by row."""
        found, pending = set(), variables(values)
        while pending:
            var = pending.pop()
            is_computed = (var in self.owned or var in self.resizable) and var not in self._grads
            if is_computed and (node := self.step.index.producer(var)) and node not in found:
                found.add(node)
                pending += row_operands(node, self.lead) or ()
        return sorted(found, key=self.step.index.positions.__getitem__)

    def sources(self, values: Sequence[Value]) -> set[Var]:
        """The leaves and gradients from which these are computed row by row."""
        read = [*values, *(value for node in self.nodes_behind(values) for value in node.inputs)]
        return {*self.before, *self.grads}.intersection(variables(read))

    def leaves_behind(self, values: Sequence[Value]) -> set[Var]:
        return self.sources(values).difference(self.grads)

    def needs_gradient(self, value: Value) -> bool:
        return not self.sources([value]).isdisjoint(self.grads)

    def is_stopped(self, value: Value) -> bool:
        return any(node.op == "stop_gradient" for node in self.nodes_behind([value]))

    @functools.cached_property
    def signature(self) -> Hashable:
        """Equal for two tables only if the step does the same to any row of either."""
        if self.outside or self.whole_reads:
            return self
        numbers = {var: number for number, var in enumerate((*self.before, *self.grads))}

        def name(value: Any) -> Hashable:
            is_known = isinstance(value, Var) and value in numbers
            return numbers[value] if is_known else (self.step.identify(value),)

        def described(node: Node) -> Hashable:
            changed = params_for_rows(node, self.rank, 1)
            params = {} if node.op in SHARDINGS else {**node.params, **changed}
            operands = tuple(map(name, node.inputs))
            if node not in self._reductions:
                for var in node.outputs:
                    numbers[var] = len(numbers)
            return node.op, tuple(params.items()), operands

        ends = [*self.after, *(node.inputs[0] for node in self.reductions)]
        work = tuple(map(described, (*self.nodes_behind(ends), *self.reductions)))
        types = tuple((shape_of(var)[self.rank :], dtype_of(var)) for var in numbers)
        return self.rank, len(self.before), work, tuple(map(name, self.after)), types

    def _own(self, values: Iterable[Var]) -> None:
        new = [var for var in dict.fromkeys(values) if var not in self.owned]
        self.owned.update(new)
        self._pending += new

    def _spread(self, var: Var) -> None:
        step = self.step
        for position in step.places_of(var):
            old, new = step.before[position], step.after[position]
            if (shape_of(old), dtype_of(old)) != (shape_of(new), dtype_of(new)):
                raise Unproved(
                    f"the optimizer turns its {old.aval.str_short()} state into "
                    f"{new.aval.str_short()}. Create the state with the type that it will keep."
                )
            for value in variables([old, new]):
                self._claim(value)
        for node in step.index.live_users(var):
            if node.op in REDUCTIONS and set(range(self.rank)) <= set(node.params["axes"]):
                self._reductions.add(node)
            elif var in (operands := row_operands(node, self.lead) or ()):
                self._own(node.outputs)
                for operand in operands:
                    self._claim(operand)
            else:
                self._exits.append((var, node))

    def _claim(self, var: Var) -> None:
        """Trace a table-sized value that meets the table back to where it comes from."""
        pending = [var]
        while pending:
            var = pending.pop()
            if var in self.owned or var in self.resizable or var in self.outside:
                continue
            node = self.step.index.producer(var)
            if var in self.step.positions or (node and self._is_gradient(var, node)):
                self._own([var])
            elif node and (operands := row_operands(node, self.lead)) is not None:
                self.resizable.add(var)
                pending += operands
            else:
                self.outside[var] = None

    def _is_gradient(self, var: Var, producer: Node) -> bool:
        if producer.op in SCALINGS:  # As in a dense step, repeats are summed first.
            return False
        try:
            sums = find_sums(self.step.graph, var, self.rank)
        except Unproved:
            return False
        if not sums.ranks and not self._zeros_count:
            return False
        self.sums.include(sums)
        self._grads.append(var)
        return True

    def _check_outside(self) -> None:
        """Name the cause if the update takes a table-sized value that is no sum of lookups."""
        facts = self.step.index
        read = (value for node in self.nodes_behind(self.after) for value in node.inputs)
        for var in variables([*read, *self.after]):
            node = facts.producer(var)
            if var not in self.outside or node is None or var in facts.constants:
                continue
            inner = (eqn.primitive.name for eqn in nested_equations(node.eqn))
            if (
                subjaxprs(node.eqn)
                and "scatter" not in node.op
                and any(var is x for x in self.after)
            ):
                raise Unproved(
                    f"it is updated inside this {node.op}, where its rows cannot be followed. Give "
                    "the trainer one step on whole arrays; trainer.step works inside a scan, and "
                    "on a table that is sharded by rows.",
                    node,
                )
            if node._is_backward or node.op == CALL or "scatter-add" in inner:
                find_sums(self.step.graph, var, self.rank)
            if not self.grads:
                raise _mixes_rows(node)

    def _leave(self, var: Var, node: Node | None) -> None:
        """Serve a reader of `var` that does not work row by row."""
        reads = node and follow(self.step.graph, node, var, self.rank)
        if reads:
            self.reads.include(reads)
            self._check_view(var)
        elif not self.needs_gradient(var):
            self.whole_reads.setdefault(var, node)
        elif node is None:
            raise Unproved(
                "the step returns all of its gradient or its update, or all of the new table "
                "beside the state. Return a norm of it, or the rows that you need."
            )
        elif node not in self.step.index.ancestors(self.step.after):
            raise Unproved(
                f"this {node.op} needs all rows of its gradient, its update or its new value, for "
                "a metric. Compute that now and then, outside the step.",
                node,
            )
        else:
            raise _mixes_rows(node)

    def _check_view(self, var: Var) -> None:
        """The derivative of a root or a norm, times an idle row's zero, need not be zero."""
        if self.needs_gradient(var) or self.is_stopped(var):
            return
        for node in self.nodes_behind([var]):
            owned = [isinstance(x, Var) and x in self.owned for x in node.inputs]
            is_scaling = (node.op == "mul" and not all(owned)) or (
                node.op == "div" and not owned[1]
            )
            if any(owned) and not (node.op in LINEAR or is_scaling):
                raise Unproved(
                    f"this {node.op} works on every row before the lookup, as a normalization "
                    "does. Apply it to the rows after the lookup.",
                    node,
                )


def _mixes_rows(node: Node) -> Unproved:
    if node.op in LOOKUPS or writes_rows(node.op):
        return Unproved(
            f"the step changes it with this {node.op}, and not by adding an update that is "
            "computed row by row.",
            node,
        )
    return Unproved(
        f"the optimizer applies {node.op} to all of it, which may mix its rows or tell them apart. "
        "Give the table an optimizer that works row by row, with optax.partition.",
        node,
    )


class SomeRows:
    """The step's own equations, run on demand for the rows `ids` alone.

    Replaying them keeps what tracing again on fewer rows would change, such as a mean's divisor.
    `known` has those rows of the leaves and gradients, and `outside` all rows of `RowWise.outside`.
    """

    def __init__(
        self,
        plan: RowWise,
        shared: Values,
        outside: Mapping[Var, Array],
        ids: Array,
        known: Iterable[tuple[Var, Array]],
    ) -> None:
        self._plan, self._shared, self._outside, self._ids = plan, shared, outside, ids
        self._known = dict(known)

    def after_step(self) -> list[Array]:
        return [self[value] for value in self._plan.after]

    def __getitem__(self, var: Any) -> Array:
        if var not in self._known:
            if var in self._plan.outside:
                self._known[var] = self._outside[var].at[self._ids].get(mode="clip")
            else:
                self._run(self._plan.step.index.producers[var])
        return self._known[var]

    def _run(self, node: Node) -> None:
        by_row = row_operands(node, self._plan.lead) or ()
        operands = [self[v] if v in by_row else self._shared[v] for v in node.inputs]
        results = run_on_rows(node, operands, by_row, self._plan.rank, len(self._ids))
        self._known.update(zip(node.outputs, results, strict=True))
