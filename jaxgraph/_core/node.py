"""The parts of a graph: an operation, a set of operations, and a remark about one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.extend.source_info_util import SourceInfo

from jaxgraph._attrs import AttrValue, read_attrs
from jaxgraph._jax.equations import assemble, rewire
from jaxgraph._jax.interpreter import Hook, Values, evaluate
from jaxgraph._jax.names import is_transposed
from jaxgraph._jax.source import short, user_line
from jaxgraph._jax.types import Value, is_ref

from .signature import check_arrays


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Node:
    """A view of one equation. Nodes come from a `Graph`, and compare by identity."""

    eqn: JaxprEqn
    bodies: tuple[Any, ...] = ()
    """The `Graph`s inside a scan, while (condition, then body), cond, checkpoint, or a jit that has
    shardings or donates."""
    region: Region | None = None
    """The region that this node calls, if it stands for one."""
    # The records of the loops and branches around it, innermost first.
    _enclosing: tuple[SourceInfo, ...] = ()
    # Shared with its edited copies, so that a note can follow a node from pass to pass.
    _lineage: object = field(default_factory=object)
    # For a region: the bundled pass that made it, and its graph if a later one has edited that.
    _maker: str = ""
    _inside: Any = None

    @property
    def op(self) -> str:
        """The name of the primitive."""
        return self.eqn.primitive.name

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The operands: jaxpr variables and literals, each with its type in `.aval`."""
        return tuple(self.eqn.invars)

    @property
    def outputs(self) -> tuple[Var, ...]:
        return tuple(self.eqn.outvars)

    @property
    def params(self) -> Mapping[str, Any]:
        """The static parameters of the primitive."""
        return MappingProxyType(self.eqn.params)

    @property
    def attrs(self) -> Mapping[str, AttrValue]:
        """The attributes set on this node, or on a loop or branch around it."""
        records = (*reversed(self._enclosing), self.eqn.source_info)
        return MappingProxyType(read_attrs(record.name_stack for record in records))

    @property
    def source(self) -> str:
        """`file:line` of the user's code that made this node; empty if JAX recorded none."""
        return user_line((self.eqn.source_info, *self._enclosing))

    @property
    def _is_backward(self) -> bool:
        """Whether it is in a backward pass, or in a body that is."""
        return any(map(is_transposed, (self.eqn.source_info, *self._enclosing)))

    def __str__(self) -> str:
        return f"{self.region.name if self.region else self.op} at {short(self.source)}"

    def __repr__(self) -> str:
        return f"<Node {self}>"


@dataclass(frozen=True, eq=False, repr=False)
class Region:
    """Nodes that can run as one call. Made by `Graph.region` or `partition.split`.

    Calling a region runs its original nodes: one argument for each of `inputs`, and a tuple
    with one result for each of `outputs`.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[Var, ...]
    """The input slots, in order of first use. Literals stay inside and take no slot."""
    outputs: tuple[Var, ...]
    """The output slots, in order of definition."""
    constants: Mapping[Var, Any]
    """The value of each input that is a closed-over array."""
    name: str | None
    backend: str | None
    _is_high: bool
    # What it runs since a later pass edited its inside. Calling it must not undo that.
    _edited: ClosedJaxpr | None = None
    # Those of its nodes that it computes again. They also stay where they are, if anything else
    # needs them, and may be in other regions too.
    _borrowed: frozenset[Node] = frozenset()

    @cached_property
    def jaxpr(self) -> ClosedJaxpr:
        """The original nodes as a jaxpr, with one input and one output for each slot."""
        if self._edited is not None:
            return self._edited
        eqns = [node.eqn for node in self.nodes]
        inputs = self.inputs
        if len(set(inputs)) < len(inputs):
            inputs = tuple(value if is_ref(value) else Var(value.aval) for value in inputs)
            outside, slots = set(self.inputs), (slot for slot in inputs if not is_ref(slot))

            def slot_for(value: Value) -> Value:
                crosses = not isinstance(value, Literal) and value in outside
                return next(slots) if crosses and not is_ref(value) else value

            eqns = [rewire(eqn, [slot_for(value) for value in eqn.invars]) for eqn in eqns]
        return assemble({}, inputs, eqns, self.outputs, is_high=self._is_high)

    def __call__(self, *inputs: Any) -> tuple[jax.Array, ...]:
        return tuple(evaluate(self.jaxpr, *check_arrays(inputs, self.inputs, str(self))))

    def _run(self, inputs: Sequence[Any], hook: Hook) -> list[Any]:
        """Like a call, with each node given to the hook."""
        return (
            Values(zip(self.inputs, inputs, strict=True)).run(self.nodes, hook).read(self.outputs)
        )

    def __str__(self) -> str:
        name = f"region {self.name!r}" if self.name else "the region"
        backend = f" of backend {self.backend!r}" if self.backend else ""
        return f"{name}{backend} at {short(self.nodes[0].source)}"

    def __repr__(self) -> str:
        slots = f"{len(self.inputs)} inputs, {len(self.outputs)} outputs"
        return f"<Region {self.name or '(unnamed)'}: {len(self.nodes)} nodes, {slots}>"


@dataclass(frozen=True, slots=True, repr=False)
class Note:
    """Why a pass left something alone, and what would change that.

    A note about a node is dropped when a later pass replaces that node.
    """

    message: str
    node: Node | None = None

    @property
    def source(self) -> str:
        """The `source` of the node; empty for a note about the whole graph."""
        return self.node.source if self.node else ""

    def __str__(self) -> str:
        return f"{self.node}: {self.message}" if self.node else self.message

    def __repr__(self) -> str:
        return f"<Note {self}>"
