"""The graph: an immutable, callable view of a jaxpr."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxgraph._attrs import AttrValue
from jaxgraph._errors import GraphError
from jaxgraph._jax.interpreter import evaluate
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.subjaxprs import close
from jaxgraph._jax.tracing import is_staging

from . import edit, listing, marks
from .inline import Inliner
from .limits import check_limits
from .node import Node, Note, Region
from .report import Report, write_report
from .signature import check_arrays
from .view import GraphView


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Graph(GraphView):
    """An immutable, callable view of a jaxpr. Make one with `trace` or `Graph.from_jaxpr`."""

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

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._templates:
            arrays = self._templates[0].arrays_of((args, kwargs))
        else:
            arrays = jax.tree.leaves((args, kwargs))
        return self._run(check_arrays(arrays, self.inputs, "the graph"))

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
        return self._templates[1].fill(outputs) if self._templates else outputs
