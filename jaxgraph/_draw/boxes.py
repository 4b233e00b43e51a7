"""What a picture is made of, before anything has a position."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from jaxgraph._core import Node
from jaxgraph._jax.names import Frame

Kind = Literal["op", "input", "output", "scope", "region", "loop"]


@dataclass(eq=False)
class Wire:
    """A value, within one body or region."""

    type: str
    name: str = ""
    """Set for a weight or a literal, which is written in its reader and has no edge."""
    is_literal: bool = False
    results: list[str] = field(default_factory=list)
    """The outputs of the graph that it is, if they are written in its writer."""
    last_read: float = -1
    """The `position` of its last reader; infinite if it leaves the body or region."""

    def __str__(self) -> str:
        return self.name if self.is_literal else f"{self.name} {self.type}".lstrip()


class Port(NamedTuple):
    """Where edges meet a box, for one or more of its `reads` or `writes`."""

    slots: list[int]
    is_wired: bool


@dataclass(eq=False)
class Box:
    """An operation or an end of the graph; or, with children, a group that opens and closes."""

    kind: Kind
    title: str
    reads: list[Wire]
    writes: list[Wire]
    node: Node | None = None
    source: str = ""
    notes: list[str] = field(default_factory=list)
    backend: str | None = None
    """That of the region which it is, or that the operation is in."""

    position: int = 0
    """Its place in the order of its body or region; for a scope, that of its last operation."""
    scopes: tuple[str, ...] = ()
    calls: tuple[Frame, ...] = ()
    own_scope: str = ""
    """The named scopes that hold nothing but this box."""

    amount: float = 0
    """In a picture of a profile: what it costs, with all that is inside it."""
    cost: str = ""
    """That in words."""
    share: float = 0

    children: list[Box] = field(default_factory=list)
    entries: list[list[Wire]] = field(default_factory=list)
    """For each of `reads`, the wires inside that it feeds."""
    exits: list[list[Wire]] = field(default_factory=list)
    """For each of `writes`, the wires inside that may supply it."""
    inlets: list[Port] = field(default_factory=list)
    outlets: list[Port] = field(default_factory=list)

    @property
    def is_group(self) -> bool:
        return self.kind in ("scope", "region", "loop")

    @property
    def has_slots(self) -> bool:
        """Whether its boundary is a call's operands and results, and not just a line on paper."""
        return self.kind in ("region", "loop")

    @cached_property
    def ops(self) -> Counter[tuple[str, str | None]]:
        """How many operations it holds, by title and backend."""
        if self.kind == "op":
            return Counter({(self.title, self.backend): 1})
        total: Counter[tuple[str, str | None]] = Counter()
        for child in self.children:
            total.update(child.ops)
        return total

    @cached_property
    def notes_inside(self) -> int:
        return sum(len(child.notes) + child.notes_inside for child in self.children)

    def walk(self) -> Iterator[Box]:
        """This box and all within it, from the outside in."""
        pending = [self]
        for box in pending:
            yield box
            pending += box.children
