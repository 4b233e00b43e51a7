"""What a backend is."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from jaxgraph._attrs import AttrValue
from jaxgraph._core import Graph, Node
from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short

from ._select import GroupSelector


@dataclass(frozen=True)
class Decline:
    """A "no" with a reason for the report. `select`, `review` and `lower` may return one."""

    reason: str

    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True)
class Backend:
    """Which nodes to take, and what to do with the regions that they form.

    Each function below also receives those of the caller's options that it names as keyword
    parameters. An option annotated with `typing.Literal` is checked against it.

    >>> backend = Backend("mine", select=by_op("exp", "add"))
    >>> split(backend)(trace(lambda x: jnp.cos(jnp.exp(x) + x), 1.0)).regions
    (<Region mine_0: 2 nodes, 1 inputs, 1 outputs>,)
    """

    name: str
    select: Callable[..., object] | GroupSelector | None = None
    """A predicate on a `Node`, or `by_groups(...)`."""
    _: KW_ONLY
    lower: Callable[..., Callable[..., Any] | Decline] | None = None
    """`lower(region)` returns the function to run in its place. By default it runs as it is."""
    review: Callable[..., bool | Decline | Iterable[Node]] | None = None
    """`review(region)` returns True, False or the nodes to keep, which are reviewed again."""
    min_size: int = 1
    """The fewest nodes that a region may have."""
    connected: bool = False
    """Keep nodes in separate regions unless edges between selected nodes join them."""
    annotate: Mapping[str, AttrValue] | Callable[..., Mapping[str, AttrValue]] | None = None
    """Attributes, or a function from a region to them, to set instead of making regions."""
    passes: Sequence[Backend | Callable[..., Graph]] = ()
    """Backends and passes to run first, in order. With these, `select` is optional."""
    platforms: Sequence[str] | None = None
    """The platforms that it serves, such as `["cpu"]`. On others it leaves the graph alone."""
    differentiable: bool = False
    """Differentiate and batch the lowering itself, not the original region."""
    lower_for_grad: Callable[..., Callable[..., Any]] | None = None
    """`lower_for_grad(region, varying)` returns the function to differentiate in place of the
    original region. `varying` tells which inputs have a tangent. It is called on first need."""
    quiet: bool = False
    """Give no note on a node that `select` or `review` leaves out without a `Decline`."""

    def __post_init__(self) -> None:
        if fault := self._fault():
            raise GraphError(f"Backend {self.name!r} at {short(current_line())}: {fault}")
        object.__setattr__(self, "passes", tuple(self.passes))
        if self.platforms is not None:
            object.__setattr__(self, "platforms", tuple(self.platforms))

    def _fault(self) -> str | None:
        if not isinstance(self.name, str) or not self.name:
            return "the first argument must be its name, as a string."
        if not isinstance(self.passes, list | tuple) or not all(
            isinstance(step, Backend) or callable(step) for step in self.passes
        ):
            return f"passes is {self.passes!r}. Give a list of backends and passes."
        if self.select is None:
            if not self.passes or self.lower or self.review or self.annotate:
                return "it selects nothing. Give select=partition.by_op(...) or a predicate."
        elif not (callable(self.select) or isinstance(self.select, GroupSelector)):
            return f"select is {self.select!r}. Give partition.by_op(...) or a predicate."
        for field in ("lower", "review", "lower_for_grad"):
            if (value := getattr(self, field)) is not None and not callable(value):
                return f"{field} is {value!r}. Give a function that takes a region."
        if self.lower_for_grad and (self.differentiable or not self.lower):
            return "lower_for_grad stands in for a lower that is not differentiable. Give one."
        if self.annotate is not None:
            if not (callable(self.annotate) or isinstance(self.annotate, Mapping)):
                return f"annotate is {self.annotate!r}. Give a dict of attributes."
            if self.lower:
                return "annotate makes no region to lower. Use two backends in passes=[...]."
        if not isinstance(self.min_size, int) or self.min_size is True or self.min_size < 1:
            return f"min_size is {self.min_size!r}. Give a number of nodes, 1 or more."
        if isinstance(self.platforms, str):
            return f"platforms is a string. Write platforms=[{self.platforms!r}]."
        if self.platforms is not None and not (
            isinstance(self.platforms, Collection)
            and all(isinstance(x, str) for x in self.platforms)
        ):
            return f"platforms is {self.platforms!r}. Give a list of names, such as ['cpu']."
        for field in ("connected", "differentiable", "quiet"):
            if (value := getattr(self, field)) not in (True, False, None):
                return f"{field} is {value!r}. Give True or False."
        return None
