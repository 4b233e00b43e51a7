"""Proving that an optimizer treats the rows of a table independently, and running it on a few."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array, lax
from jax.extend.core import Var

from jaxgraph._core import Node
from jaxgraph._jax.interpreter import Values
from jaxgraph._jax.meshes import replay_here
from jaxgraph._jax.types import Value, dtype_of, shape_of, variables
from jaxgraph._primitives import ELEMENTWISE, REDUCTIONS, AxisUse, Fate, axis_map

from .._report import Unproved
from .traced import TracedUpdate

# `pvary` needs the user's shard_map around it, and scalars are folded outside every mesh.
BY_ELEMENT = ELEMENTWISE - {"pvary"}
RESHAPING = frozenset({"broadcast_in_dim", "reshape", "squeeze"})
# What `SomeRows` can run on fewer rows, and `IdleForms` can follow.
REPLAYABLE = BY_ELEMENT | RESHAPING | REDUCTIONS


class RowWise:
    """The part of an update that has one table's rows as its first axis. Raises `Unproved`."""

    def __init__(self, update: TracedUpdate, table: int) -> None:
        self.update, self.grad = update, update.grads[table]
        self.rows = shape_of(self.grad)[0]
        self.owned: set[Var] = {self.grad, update.held[table]}
        """The values computed from the table's gradient, rows or state."""
        self.resizable: set[Var] = set()
        """Table-sized values that can be computed for some rows alone, such as `zeros_like`."""
        self.outside: dict[Var, None] = {}
        """The other table-sized values that meet it, such as a rate for each row."""
        self.reductions: dict[Node, None] = {}
        """The nodes, in order, that reduce owned values over the rows."""
        if not update.keeps_structure:
            raise Unproved("the optimizer changes the structure of its state. Keep it fixed.")
        if self.rows < 2:
            raise Unproved("it has a single row, so there is nothing to save.")
        size = -1
        while size != len(self.owned):
            size = len(self.owned)
            self._spread()
        self.positions = tuple(i for i, var in enumerate(update.held) if var in self.owned)
        """Where the table, and then its state, lie among the held arrays."""
        self.before = [update.held[position] for position in self.positions]
        self.after = [update.graph.outputs[position] for position in self.positions]
        for old, new in zip(self.before, self.after, strict=True):
            if (shape_of(old), dtype_of(old)) != (shape_of(new), dtype_of(new)):
                raise Unproved(
                    f"the optimizer turns its {old.aval.str_short()} state into "
                    f"{new.aval.str_short()}. Create the state with the type that it will keep."
                )

    def row_operands(self, node: Node) -> list[Var] | None:
        """The operands whose row i alone feeds row i of the result; None if it mixes rows."""
        if node.op not in REPLAYABLE or shape_of(node.outputs[0])[:1] != (self.rows,):
            return None
        operands = list(zip(node.inputs, axis_map(node.eqn) or (), strict=True))
        by_row = [value for value, uses in operands if uses[:1] == (AxisUse(Fate.KEPT, 0),)]
        if by_row:
            return variables(by_row)
        # Otherwise all rows must be the same: no axis may turn into them, whole or in part.
        is_broadcast = all(
            use.fate is Fate.STRETCHED or (use.fate is Fate.KEPT and use.result != 0)
            for _, uses in operands
            for use in uses
        )
        return [] if is_broadcast else None

    def leaves_behind(self, values: Sequence[Value]) -> set[Var]:
        """Those of `before` from which these are computed row by row."""

        def is_owned(node: Node) -> bool:
            return not self.owned.isdisjoint(node.outputs)

        nodes = filter(is_owned, self.update.index.ancestors(values, is_owned))
        read = [*values, *(value for node in nodes for value in node.inputs)]
        return set(self.before).intersection(variables(read))

    def _spread(self) -> None:
        for node in self.update.index.live:
            owned = self.owned.intersection(variables(node.inputs))
            if not owned:
                continue
            if node.op in REDUCTIONS and 0 in node.params["axes"]:
                self.reductions[node] = None
                continue
            operands = self.row_operands(node)
            if operands is None or not owned.issubset(operands):
                raise Unproved(
                    f"the optimizer applies {node.op} to it, which may mix its rows. Give the "
                    "table an optimizer that works row by row, with optax.partition.",
                    node,
                )
            self.owned.update(node.outputs)
            for operand in operands:
                self._claim(operand, node)
        for old, new in zip(self.update.held, self.update.graph.outputs, strict=True):
            if old in self.owned or (isinstance(new, Var) and new in self.owned):
                writer = self.update.index.producer(new)
                for var in variables([old, new]):
                    self._claim(var, writer)

    def _claim(self, var: Var, user: Node | None) -> None:
        """Trace a table-sized value that meets the table back to where it comes from."""
        if var in self.owned or var in self.resizable:
            return
        if self.update.is_parameter(var):
            raise Unproved(
                "the optimizer combines it with another parameter, element by element. "
                "Give the table an optimizer of its own, with optax.partition.",
                user,
            )
        if var in self.update.held:
            self.owned.add(var)
        elif (node := self.update.index.producer(var)) and self.row_operands(node) is not None:
            self.resizable.add(var)
            for operand in self.row_operands(node) or ():
                self._claim(operand, user)
        else:
            self.outside[var] = None


class SomeRows:
    """The optimizer's own equations, run on demand for the rows `ids` alone.

    Replaying them keeps what tracing again on fewer rows would change, such as a mean's divisor.
    `outside` holds this shard's rows of `RowWise.outside`.
    """

    def __init__(
        self,
        plan: RowWise,
        shared: Values,
        outside: Mapping[Var, Array],
        ids: Array,
        grad: Array,
        leaves: Sequence[Array],
    ) -> None:
        self._plan, self._shared, self._outside, self._ids = plan, shared, outside, ids
        self._known: dict[Value, Array] = {plan.grad: grad}
        self._known.update(zip(plan.before, leaves, strict=True))

    def after_step(self) -> list[Array]:
        return [self[value] for value in self._plan.after]

    def __getitem__(self, var: Any) -> Array:
        if var not in self._known:
            if var in self._plan.owned or var in self._plan.resizable:
                self._known[var] = self._run(self._plan.update.index.producers[var])
            else:
                self._known[var] = self._outside[var].at[self._ids].get(mode="clip")
        return self._known[var]

    def _run(self, node: Node) -> Any:
        by_row = self._plan.row_operands(node) or ()
        operands = [self[v] if v in by_row else self._shared[v] for v in node.inputs]
        shape = (len(self._ids), *shape_of(node.outputs[0])[1:])
        if node.op == "broadcast_in_dim":
            return lax.broadcast_in_dim(operands[0], shape, node.params["broadcast_dimensions"])
        if node.op in RESHAPING:
            return operands[0].reshape(shape)
        return replay_here(node.eqn, operands)[0]
