"""The graph: an immutable, callable view of a jaxpr."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from jaxgraph._attrs import AttrValue
from jaxgraph._errors import GraphError
from jaxgraph._jax.bodies import close
from jaxgraph._jax.equations import assemble, evaluate
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.tracing import is_staging
from jaxgraph._jax.types import Value

from . import edit, listing, marks, order
from .inline import Inliner
from .limits import check_limits
from .node import Node, Note
from .region import Region, build_region
from .report import Report, write_report
from .signature import Layout, check_arrays


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Graph:
    """An immutable, callable view of a jaxpr. Make one with `trace` or `Graph.from_jaxpr`."""

    nodes: tuple[Node, ...]
    """The top-level nodes in the order that they run. `walk` also visits those in bodies."""
    inputs: tuple[Var, ...]
    outputs: tuple[Value, ...]
    notes: tuple[Note, ...] = ()
    _closed_over: Mapping[Var, Any]
    # Values that are known while planning: closed-over arrays, here or outside this body.
    _fixed: Mapping[Var, Any]
    _is_high: bool
    # The pytrees of (args, kwargs) and of the result; None for flat lists.
    _layouts: tuple[Layout, Layout] | None = None
    # Why it cannot run under jit, if it cannot.
    _not_traceable: str = ""

    @classmethod
    def from_jaxpr(cls, jaxpr: ClosedJaxpr | Jaxpr) -> Graph:
        """The graph of a jaxpr. Like the jaxpr, it takes flat arrays and returns a list.

        >>> Graph.from_jaxpr(jax.make_jaxpr(jnp.negative)(1))(2)
        [Array(-2, dtype=int32, weak_type=True)]
        """
        is_closed = isinstance(jaxpr, ClosedJaxpr)
        if not (is_closed or (isinstance(jaxpr, Jaxpr) and not jaxpr.constvars)):
            raise GraphError(
                f"Graph.from_jaxpr needs a jaxpr with its constants, and got a "
                f"{type(jaxpr).__name__}. Pass jax.make_jaxpr(fn)(*args), or use jg.trace."
            )
        closed = close(jaxpr)
        check_limits(closed.jaxpr)
        return Inliner(cls, {}).graph(closed, closed.jaxpr.invars)

    @cached_property
    def jaxpr(self) -> ClosedJaxpr:
        """The closed jaxpr that this graph runs, with one equation for each of `nodes`."""
        eqns = (node.eqn for node in self.nodes)
        return assemble(self._closed_over, self.inputs, eqns, self.outputs, is_high=self._is_high)

    @cached_property
    def regions(self) -> tuple[Region, ...]:
        """The regions that run as calls, those in bodies included, in order."""
        return tuple(node.region for node in self.walk() if node.region)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._layouts:
            arrays = self._layouts[0].arrays_of((args, kwargs))
        else:
            arrays = jax.tree.leaves((args, kwargs))
        return self._run(check_arrays(arrays, self.inputs, "the graph"))

    def walk(self) -> Iterator[Node]:
        """Every node, each followed by the nodes in its bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def region(
        self,
        nodes: Iterable[Node],
        *,
        name: str | None = None,
        backend: str | None = None,
        dedup_subgraph: bool = True,
    ) -> Region:
        """These nodes as a region, to hand to `replace`. They may all lie in one body.

        With `dedup_subgraph`, each distinct value on the boundary has one slot. Without it,
        each edge has one. `backend` is a label for reports and errors.
        """
        if dedup_subgraph not in (True, False):
            raise GraphError(
                f"dedup_subgraph is {dedup_subgraph!r} at {short(current_line())}. "
                "Give True or False."
            )
        places = {node: self._place_of(node) for node in nodes}
        levels = {level for level, _ in places.values()}
        if len(levels) != 1:
            raise GraphError(
                "A region needs at least one node, and all its nodes in the same body; got "
                f"{list(places)[:5]}. Make a region for each loop body or branch."
            )
        in_order = tuple(sorted(places, key=lambda node: places[node][1]))
        return build_region(levels.pop(), in_order, name, backend, dedup_subgraph)

    def replace(self, replacements: Mapping[Region, Callable[..., Any]]) -> Graph:
        """A graph in which each function does the work of its region.

        A function takes one array for each of `region.inputs` and returns one for each of
        `region.outputs`. A named region becomes one `jit` call and appears in `regions`; the
        function for an unnamed one is inlined. Types are checked, effects keep their order, and
        regions that would form a cycle are refused. Derivatives are those of the function.

        >>> graph = trace(lambda x: jnp.sin(x) + 1, 0.0)
        >>> print(graph.replace({graph.region(graph.nodes[:1]): jnp.cos})(0.0))
        2.0
        """
        return edit.replace(self, replacements)

    def with_attrs(self, attrs: Mapping[Node, Mapping[str, AttrValue]]) -> Graph:
        """A graph in which these nodes have these attributes besides their own."""
        return edit.set_attrs(self, attrs)

    def with_notes(self, *notes: Note) -> Graph:
        """A graph with these notes after its own."""
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def multipliers(self, key: str, argnum: int = 0) -> Any:
        """A pytree like one argument, with each array's `"lr_mult"` or `"wd_mult"`.

        An array gets the mark of the nodes that use it, or 1.0 if none of them is marked.

        >>> def loss(params):
        ...     with annotate(lr_mult=0.1):
        ...         hidden = jnp.sin(params["a"])
        ...     return hidden * params["b"]
        >>> trace(loss, {"a": 1.0, "b": 2.0}).multipliers("lr_mult")
        {'a': 0.1, 'b': 1.0}
        """
        return marks.multipliers(self, key, argnum)

    def report(self) -> Report:
        """Text that lists the regions, the bytes that cross them, and every note."""
        return write_report(self)

    def __repr__(self) -> str:
        return f"<Graph: {listing.summary(self)}>"

    def __str__(self) -> str:
        return listing.as_text(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self) if len(printer.stack) == 1 else repr(self))

    def _repr_html_(self) -> str:
        return listing.as_html(self)

    def _run(self, arrays: list[Any]) -> Any:
        if self._not_traceable and is_staging():
            line = short(current_line())
            raise GraphError(
                f"The function called at {line} cannot be traced: {self._not_traceable}"
            )
        outputs = evaluate(self.jaxpr, *arrays)
        return self._layouts[1].fill(outputs) if self._layouts else outputs

    def _place_of(self, node: Node) -> tuple[Graph, int]:
        """The graph or body that holds the node, and its position there."""
        if not isinstance(node, Node) or node not in self._places:
            raise GraphError(
                f"{node!r} is not a node of this graph. An edit returns a new graph: "
                "take nodes and regions from the graph that you are editing."
            )
        level, position = self._places[node]
        return level or self, position

    @cached_property
    def _places(self) -> dict[Node, tuple[Graph | None, int]]:
        # None stands for this graph, which would otherwise be in a reference cycle.
        places: dict[Node, tuple[Graph | None, int]] = {}
        for position, node in enumerate(self.nodes):
            places[node] = (None, position)
            for body in node.bodies:
                places |= {n: (level or body, i) for n, (level, i) in body._places.items()}
        return places

    @cached_property
    def _predecessors(self) -> list[list[int]]:
        return order.predecessors(self.nodes)

    @cached_property
    def _use_counts(self) -> Counter[Var]:
        reads = [*self.outputs, *(value for node in self.nodes for value in node.eqn.invars)]
        return Counter(value for value in reads if not isinstance(value, Literal))
