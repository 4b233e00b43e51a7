"""A loss traced for one batch, and its gradient with respect to rows in place of tables."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr

from jaxgraph._core import trace
from jaxgraph._core.signature import Template, is_array, is_array_or_float
from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.types import dtype_of, shape_of
from jaxgraph._row_sparse import is_row_sparse

from .._parameters import Skeleton, abstract
from .._report import Unproved
from .collect import Collector, ReadRows, needed_for_ids
from .lookup import Reads
from .substitute import Substitution
from .uses import Uses, with_open_calls


class TracedLoss:
    """Tables are numbered by their position among the trained arrays."""

    def __init__(
        self,
        loss: Callable[[Any], Any],
        has_aux: bool,
        skeleton: Skeleton,
        trained: Sequence[Any],
        carried: Sequence[Any],
    ) -> None:
        def flat_loss(model: Any) -> list[Any]:
            result = loss(model)
            _check_result(result, has_aux)
            self._result_layout, arrays = Template.split(result, is_array)
            return arrays

        stand_ins = [abstract(x) if is_row_sparse(x) or not is_array(x) else x for x in trained]
        model = skeleton.model(stand_ins, carried)
        self._graph = graph = with_open_calls(trace(flat_loss, model))

        # Python floats that are settings of a module may have become inputs too.
        every = jax.tree.leaves(model)
        is_input = is_array if len(graph.inputs) == len(skeleton.is_trained) else is_array_or_float
        self._fixed_inputs = [leaf for leaf in every if is_input(leaf)]
        arrays = [place for place, leaf in enumerate(self._fixed_inputs) if is_array(leaf)]
        self._places = list(itertools.compress(arrays, skeleton.is_trained))
        others = [x for x, flag in zip(arrays, skeleton.is_trained, strict=True) if not flag]
        self._buffers = skeleton.buffers_among(others)
        self._numbers = {place: number for number, place in enumerate(self._places)}

        uses = Uses(graph, [place for place in self._places if shape_of(graph.inputs[place])])
        obstacles = dict(uses.obstacles)
        for place in {lookup.view.table for lookup in uses.lookups.values()} - set(obstacles):
            try:
                if graph.jaxpr.effects:
                    needed_for_ids(graph, Uses(graph, [place]), [place])
            except Unproved as obstacle:
                obstacles[place] = obstacle
        indexed = sorted(self._numbers[place] for place in uses.indexed)
        self.other_uses = {self._numbers[place]: why for place, why in obstacles.items()}
        """Why an array needs a dense gradient, for each that does."""
        self.tables = [number for number in indexed if number not in self.other_uses]
        """The arrays that are looked up by id, and used in no other way."""
        self.obstacles = {n: self.other_uses[n] for n in indexed if n in self.other_uses}
        """The `other_uses` of the arrays that are looked up too."""

    @property
    def loss_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((), dtype_of(self._graph.outputs[0]))

    @property
    def jaxpr(self) -> ClosedJaxpr:
        return self._graph.jaxpr

    def buffer_is_table(self) -> list[bool]:
        """For each buffer, whether it is looked up by id and used in no other way."""
        places = [place for place in self._buffers if shape_of(self._graph.inputs[place])]
        uses = Uses(self._graph, places) if places else None
        tables = set(uses.indexed).difference(uses.obstacles) if uses else ()
        return [place in tables for place in self._buffers]

    def dtype_of(self, table: int) -> Any:
        return dtype_of(self._graph.inputs[self._places[table]])

    def on_rows(
        self, tables: Collection[int], trained: Sequence[Any], read_rows: ReadRows
    ) -> "RowLoss":
        """The loss as a function of the rows of `tables` and of the other `trained` arrays."""
        return RowLoss(self, tables, trained, read_rows)

    def _inputs(self, dense: Mapping[int, Any]) -> list[Any]:
        return [
            dense.get(self._numbers[place]) if place in self._numbers else leaf
            for place, leaf in enumerate(self._fixed_inputs)
        ]


class RowLoss:
    def __init__(
        self, loss: TracedLoss, tables: Collection[int], trained: Sequence[Any], read: ReadRows
    ) -> None:
        self._loss = loss
        self._dense = {number: x for number, x in enumerate(trained) if number not in tables}
        graph, places = loss._graph, [loss._places[table] for table in tables]
        self._uses = Uses(graph, places)
        needed = needed_for_ids(graph, self._uses, places)
        collector = Collector(self._uses, needed, lambda p, ids: read(loss._numbers[p], ids))
        _, found = collector.run(graph, loss._inputs(self._dense))
        self._found: dict[int, dict[int, Reads]] = {table: {} for table in tables}
        for lookup in self._uses.lookups.values():
            self._found[loss._numbers[lookup.view.table]][lookup.number] = found[lookup.number]

    def reads(self, table: int) -> list[Reads]:
        """What each lookup reads of one table, as flat lists."""
        return [Reads(*map(jnp.ravel, reads)) for reads in self._found[table].values()]

    def value(self, rows: Mapping[int, Sequence[Array]]) -> Any:
        """The result of the loss, given each table's rows at the ids of each of its `reads`."""
        return self._loss._result_layout.fill(self._run(self._dense, rows)[1])

    def value_and_grad(self, rows: Mapping[int, Sequence[Array]]) -> tuple[Any, dict[int, Any]]:
        """`value`, and the gradients. A table's are shaped like its `rows`, in float32 or more."""
        wide = jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype.itemsize < 4 else x, rows)
        (dense, by_row), outputs = jax.grad(self._run, (0, 1), has_aux=True)(self._dense, wide)
        return self._loss._result_layout.fill(outputs), dense | by_row

    def _run(
        self, dense: Mapping[int, Array], rows: Mapping[int, Sequence[Array]]
    ) -> tuple[Array, list[Any]]:
        by_lookup = {
            number: part.reshape(*reads.ids.shape, *part.shape[1:])
            for table, found in self._found.items()
            for (number, reads), part in zip(found.items(), rows[table], strict=True)
        }
        inputs = self._loss._inputs(dense)
        outputs = Substitution(self._uses).run(self._loss._graph, inputs, by_lookup)
        return outputs[0], outputs


def _check_result(result: Any, has_aux: bool) -> None:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    loss = result[0] if has_aux and is_pair else result
    if has_aux and not is_pair:
        cure = "With has_aux=True it must return a pair (loss, aux)."
    elif is_array(loss) and loss.shape == () and jnp.issubdtype(loss.dtype, jnp.floating):
        return
    elif is_pair and not has_aux:
        cure = "Pass has_aux=True to return data beside the loss."
    else:
        cure = "The loss must be one floating-point number: take its mean or sum."
    types = jax.tree.map(lambda x: jax.typeof(x).str_short() if is_array(x) else x, result)
    raise GraphError(f"The loss used at {short(current_line())} returns {types}. {cure}")
