"""Colouring boxes by what their nodes cost."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, runtime_checkable

from jaxgraph._analysis.module_paths import ModulePath
from jaxgraph._analysis.tree import NestedNode, NodeTree


class Heat(NamedTuple):
    """One kind of cost."""

    amounts: Mapping[NestedNode, float]
    """Each node's own, without that of the nodes inside it."""
    total: float
    spell: Callable[[float], str]
    label: str

    def text(self, amount: float) -> str:
        return f"{self.spell(amount)}, {self.share(amount):.1%}"

    def share(self, amount: float) -> float:
        return amount / self.total if self.total else 0.0


@runtime_checkable
class Profiled(Protocol):
    """What `jg.profile` returns, as far as a picture needs it."""

    _tree: NodeTree
    _paths: Mapping[NestedNode, ModulePath]
    _heats: Mapping[str, Heat]
    """By the name that a user asks for. The first is the default."""
