"""One operation in a graph, and a remark about one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from jax.extend.core import JaxprEqn, Var
from jax.extend.source_info_util import SourceInfo

from jaxgraph._attrs import AttrValue, read_attrs
from jaxgraph._jax.source import short, user_line
from jaxgraph._jax.types import Value

if TYPE_CHECKING:
    from .graph import Graph
    from .region import Region


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Node:
    """A view of one equation. Nodes come from a `Graph`, and compare by identity."""

    eqn: JaxprEqn
    bodies: tuple[Graph, ...] = ()
    """The graphs inside a scan, while (condition, then body), cond or checkpoint."""
    region: Region | None = None
    """The region that this node calls, if it stands for one."""
    # The records of the loops and branches around it, innermost first.
    _enclosing: tuple[SourceInfo, ...] = ()
    # Shared with its edited copies, so that a note can follow a node from pass to pass.
    _lineage: object = field(default_factory=object)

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

    def __str__(self) -> str:
        return f"{self.region.name if self.region else self.op} at {short(self.source)}"

    def __repr__(self) -> str:
        return f"<Node {self}>"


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
