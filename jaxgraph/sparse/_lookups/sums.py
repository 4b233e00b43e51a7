"""Proving that a value is zero but for some rows, as the gradient of a lookup is."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.extend.core import Literal, Var

from jaxgraph._analysis import index
from jaxgraph._core import Graph, Node
from jaxgraph._jax.meshes import NO_MESH, SHARDINGS, replay_here
from jaxgraph._jax.subjaxprs import CALL, equations, nested_equations, scan_counts
from jaxgraph._jax.types import Value, dtype_of, is_float, shape_of, size_of
from jaxgraph._primitives import CONTRACTIONS, IDENTITIES

from .._report import Unproved
from .addresses import PUTS_SUBARRAYS, TAKES_SUBARRAYS, IndexedWindows, subarrays_of, writes_rows
from .by_row import BY_ELEMENT, RESHAPING, regrouped_rank, row_count
from .reads import is_holder

ADDITIONS = ("add", "add_any")
# Each is linear in its first operand, and works on each number by itself.
SCALINGS = frozenset({"convert_element_type", "neg", "mul", "div", *SHARDINGS}) | (
    IDENTITIES - {"pvary"}
)


@dataclass
class Sums:
    """Values that are held as lists of rows with their ids, and never whole."""

    ranks: dict[Var, int] = field(default_factory=dict)
    counts: dict[Var, int] = field(default_factory=dict)
    """The length of each one's list."""
    zeros: set[Var] = field(default_factory=set)
    """Those whose list is empty. Other nodes may still read one whole."""

    def include(self, other: Sums) -> None:
        self.ranks |= other.ranks
        self.counts |= other.counts
        self.zeros |= other.zeros


def find_sums(graph: Graph, value: Value, rank: int) -> Sums:
    """`value` and the terms that only it uses. Raises `Unproved` at a term that fills every row."""
    found = Sums()
    _Search(graph, found).add(value, rank, None)
    return found


def known_number(graph: Graph, value: Value) -> float | None:
    """The one number that fills `value` on every call, if that can be seen."""
    if isinstance(value, Literal):
        return np.asarray(value.val).item() if size_of(value) == 1 else None
    facts = index(graph)
    if value not in facts.constants:
        return None
    if (node := facts.producer(value)) is None:
        return np.asarray(graph._fixed[value]).item() if size_of(value) == 1 else None
    if node.op in RESHAPING or node.op in (*SHARDINGS, "pvary"):
        return known_number(graph, node.inputs[0])
    numbers = [known_number(graph, x) for x in node.inputs] if node.op in BY_ELEMENT else [None]
    return None if None in numbers else folded(node, *numbers)


def folded(node: Node, *numbers: float | None) -> float:
    """An elementwise node's result for these Python numbers."""
    with jax.sharding.use_abstract_mesh(NO_MESH), jax.ensure_compile_time_eval():
        typed = [
            np.asarray(x).astype(dtype_of(v)) for x, v in zip(numbers, node.inputs, strict=True)
        ]
        return np.asarray(replay_here(node.eqn, typed)[0]).item()  # type: ignore[no-any-return]


class _Search:
    def __init__(self, graph: Graph, found: Sums, zeros: Collection[Var] = ()) -> None:
        self._graph, self._facts, self._found, self._zeros = graph, index(graph), found, zeros

    def add(self, value: Value, rank: int, user: Node | None, carry: Var | None = None) -> int:
        """Record `value`, and return its count. `carry` may be among its terms, unscaled."""
        if not isinstance(value, Var):
            raise _fills_every_row(user)
        node = self._facts.producer(value)
        if self._is_zero(value):
            self._found.zeros.add(value)
            return 0
        if value is carry:
            count = 0
        elif node and is_float(value):
            count = self._add_node(node, value, rank, carry)
        else:
            raise _fills_every_row(node or user)
        if user and not self._is_private(value):
            raise Unproved(
                f"a part of its gradient is used in this {user.op} and also elsewhere. Use only "
                "the whole gradient.",
                user,
            )
        self._found.ranks[value], self._found.counts[value] = rank, count
        return count

    def _is_zero(self, value: Value) -> bool:
        return (isinstance(value, Var) and value in self._zeros) or (
            known_number(self._graph, value) == 0
        )

    def _is_private(self, var: Var) -> bool:
        uses = [x for node in self._facts.live_users(var) for x in node.inputs]
        return sum(x is var for x in (*uses, *self._graph.outputs)) == 1

    def _add_node(self, node: Node, result: Var, rank: int, carry: Var | None) -> int:
        term, inputs = functools.partial(self.add, user=node), node.inputs
        adds = node.op == "scatter-add" or (
            node.op == "scatter" and node.params["unique_indices"] and self._is_zero(inputs[0])
        )
        if adds and IndexedWindows.handles(node):
            return term(inputs[0], rank, carry=carry) + IndexedWindows(node, rank).count
        if node.op in ADDITIONS and shape_of(inputs[0]) == shape_of(inputs[1]):
            return sum(term(x, rank, carry=carry) for x in inputs)
        if node.op in SCALINGS:
            scaled = [x for x in inputs if size_of(x) > 1]
            factors = [known_number(self._graph, x) for x in inputs if size_of(x) <= 1]
            is_linear = len(scaled) == 1 and (node.op == "mul" or scaled[0] is inputs[0])
            if is_linear and all(x and math.isfinite(abs(x)) for x in factors):
                return term(scaled[0], rank)
        if (
            regrouped := regrouped_rank(node, result, rank, inputs[0]) if inputs else None
        ) is not None:
            return term(inputs[0], regrouped)
        if node.op == "reduce_sum" and tuple(node.params["axes"]) == (0,):
            return term(inputs[0], rank + 1)
        if node.op in PUTS_SUBARRAYS:
            return self._add_subarrays(node, rank)
        if is_holder(node):
            return self._add_bodies(node, node.outputs.index(result), rank, carry)
        if node.op == "transpose":  # It fills every row too, but what it transposes is the cause.
            _Search(self._graph, Sums()).add(inputs[0], rank, node)
        raise _fills_every_row(node)

    def _add_subarrays(self, node: Node, rank: int) -> int:
        around = {"pad": node.inputs[1:], "dynamic_update_slice": node.inputs[:1]}.get(node.op, ())
        subarrays, count, filled = subarrays_of(node), 0, 0
        if subarrays is None or not all(map(self._is_zero, around)):
            raise _fills_every_row(node)
        self._found.zeros.update(x for x in around if isinstance(x, Var))
        for subarray in subarrays:
            inner, part_rank = Sums(), subarray.part_rank(rank)
            try:
                count += _Search(self._graph, inner, self._zeros).add(
                    subarray.part, part_rank, node
                )
                self._found.include(inner)
            except Unproved:
                filled += row_count(subarray.part, part_rank)
                if filled >= row_count(node.outputs[0], rank):
                    raise
        return count + filled

    def _add_bodies(self, node: Node, place: int, rank: int, carry: Var | None) -> int:
        first = len(node.inputs) - len(node.bodies[0].inputs)
        fixed, carried = scan_counts(node.eqn) if node.op == "scan" else (len(node.inputs), 0)

        def inside(body: Graph, rank: int, carry: Var | None = None) -> int:
            pairs = zip(body.inputs, node.inputs[first:fixed], strict=False)
            search = _Search(body, self._found, {var for var, x in pairs if self._is_zero(x)})
            return search.add(body.outputs[place], rank, node, carry)

        if node.op != "scan":
            return max(inside(body, rank) for body in node.bodies)
        (body,), length = node.bodies, int(node.params["length"])
        if place >= carried and rank > 0:
            return length * inside(body, rank - 1)
        if place < carried:
            count = length * inside(body, rank, total := body.inputs[fixed + place])
            if total in self._found.ranks:
                return count + self.add(node.inputs[fixed + place], rank, node, carry)
        raise _fills_every_row(node)


def _fills_every_row(node: Node | None) -> Unproved:
    if node is None:
        return Unproved("its gradient is not that of a lookup.")
    if node.op == CALL and not contraction_in(node):
        reason = (
            f"it is passed to a part that {node.params['callee'].maker!r} gave derivatives of its "
            "own, which may reach every row. Keep the table and its lookups out of that part."
        )
    elif any(x.primitive.name == "scatter-add" for x in nested_equations(node.eqn)) and (
        node.op != CALL
    ):
        reason = (
            f"its gradient is put together inside this {node.op}, where its rows cannot be "
            "followed. Look the rows up outside, and pass those in."
        )
    elif op := contraction_in(node):
        reason = (
            f"it is used whole in this {op}, as in a tied output layer, and every row gets a "
            "gradient there. Untie the weights, sample the softmax, or multiply after the lookup."
        )
    elif node.op == "transpose":
        reason = (
            "it is transposed before the lookup. Store the table with its ids on the first axis, "
            "and write table[ids]."
        )
    elif node._is_backward and (node.op in TAKES_SUBARRAYS or writes_rows(node.op)):
        reason = (
            "it is joined to other rows, or some of its own are replaced, before the lookup, as "
            "for a padding row. Look up in the table itself, and then choose with jnp.where."
        )
    else:
        op = "reduce_sum" if node.op == "broadcast_in_dim" and node._is_backward else node.op
        reason = (
            f"this {op} gives it a gradient as large as the table, as a penalty, a "
            "normalization or a custom derivative can. Apply that to the rows after the lookup."
        )
    return Unproved(reason, node)


def contraction_in(node: Node) -> str | None:
    """The matmul or convolution that the node is, or that it stands for, as a rounded one does."""
    eqns = equations(node.eqn) if node.op == CALL else [node.eqn]
    return next((x.primitive.name for x in eqns if x.primitive.name in CONTRACTIONS), None)
