"""Gradients that are as small as the rows looked up."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from jaxgraph._core import Graph, Node
from jaxgraph._core.signature import Template, is_array
from jaxgraph._core.trace import check_callable
from jaxgraph._errors import GraphError
from jaxgraph._jax.fence import fenced, prefetch
from jaxgraph._jax.meshes import typed_sharding
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.types import shape_of
from jaxgraph._row_sparse import RowSparse, distinct, sum_rows

from ._lookups import (
    Reads,
    RowIds,
    Runner,
    StepGraph,
    Sums,
    find_sums,
    follow_all,
    in_order,
    joined,
    node_tasks,
)
from ._lookups.by_row import WIDE_ROW
from ._mesh import automatic_values
from ._parameters import Skeleton, abstract, as_dense, differentiated
from ._report import TableReport, Unproved, buffer_remarks, write_report


def value_and_grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> "ValueAndGrad":
    """Like `jax.value_and_grad`, but a parameter that is only looked up gets a `RowSparse`.

    What Flax nnx does not count as a parameter, such as a batch statistic, gets zeros.
    The result has a method `report(*args)`, which says why any other table stays dense.

    >>> loss = lambda table, ids: table[ids].sum()
    >>> value, grad = value_and_grad(loss)(jnp.ones((1000, 2)), jnp.array([7, 3, 7]))
    >>> grad
    RowSparse(float32[1000, 2], capacity=3, rows=[3, 7])
    >>> grad[7].tolist()
    [2.0, 2.0]
    """
    check_callable(fun)
    return ValueAndGrad(fun, argnums, has_aux)


class ValueAndGrad:
    def __init__(self, fun: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool):
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._has_aux = fun, has_aux
        self._is_single = not isinstance(argnums, Iterable)
        try:
            given = argnums if isinstance(argnums, Iterable) else (argnums,)
            self._argnums = tuple(map(operator.index, given))
        except TypeError:
            raise GraphError(
                f"argnums={argnums!r} at {short(current_line())} is not a position. Pass an "
                "integer or a tuple of integers, as to jax.value_and_grad."
            ) from None

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        gradient = self._trace(args, kwargs)
        result, by_argument = gradient.run()
        return result, by_argument[0] if self._is_single else by_argument

    def report(self, *args: Any, **kwargs: Any) -> TableReport:
        """Which parameters get row-sparse gradients for these arguments, and why others do not."""
        return self._trace(args, kwargs).report()

    def _trace(self, args: Sequence[Any], kwargs: dict[str, Any]) -> "_Gradient":
        positions = [n % len(args) for n in self._argnums if -len(args) <= n < len(args)]
        if not positions or len(set(positions)) != len(self._argnums):
            raise GraphError(
                f"The call at {short(current_line())} has {len(args)} positional arguments, but "
                f"argnums is {self._argnums}. Pass each of those by position, and name it once."
            )

        def loss(chosen: Sequence[Any]) -> Any:
            given = dict(enumerate(args)) | dict(zip(positions, chosen, strict=True))
            return self._fun(*given.values(), **kwargs)

        names = ["params"] if self._is_single else [f"args[{n}]" for n in positions]
        parts = Skeleton.split(tuple(args[n] for n in positions), names)
        return _Gradient(loss, self._has_aux, *parts)


class _Gradient:
    """`jax.value_and_grad`, traced for one call. Its first results are the gradients."""

    def __init__(
        self,
        loss: Callable[[Any], Any],
        has_aux: bool,
        skeleton: Skeleton,
        trained: list[Any],
        carried: list[Any],
    ) -> None:
        self._skeleton, self._trained, self._carried = skeleton, trained, carried

        def flat(trained: list[Any], carried: list[Any]) -> list[Any]:
            result, grads = differentiated(loss, has_aux, skeleton)(trained, carried)
            self._layout, arrays = Template.split(result, is_array)
            return [*grads, *arrays]

        stand_ins = [x if is_array(x) else abstract(x) for x in trained]
        graph = Graph.from_jaxpr(jax.make_jaxpr(flat)(stand_ins, carried))
        self._step = step = StepGraph(graph, len(graph.inputs))
        self._reads, self._sums = Reads(), Sums()
        self._tables: list[int] = []
        self._obstacles: dict[int, Unproved] = {}
        for table in (n for n in step.candidates.positions if n < len(trained)):
            try:
                self._sums.include(self._terms(table))
                self._tables.append(table)
            except Unproved as obstacle:
                self._obstacles[table] = obstacle
        self._looked_up = set()
        for table in self._tables:
            if reads := follow_all(step.graph, step.before[table], 1):
                self._reads.include(reads)
                self._looked_up.add(table)

    def _terms(self, table: int) -> Sums:
        step, (rows, *row_shape) = self._step, self._trained[table].shape
        grad = step.graph.outputs[table]
        sums = find_sums(step.graph, grad, 1)
        if (
            isinstance(grad, Var)
            and (step.index.live_users(grad) or grad in step.rest[:table])
            and sums.ranks
        ):
            raise Unproved("another parameter's gradient is computed from all of its own.")
        for eqn in step.candidates.lookups[table]:
            sizes, shape = eqn.params["slice_sizes"], shape_of(eqn.invars[0])
            is_stack = math.prod(shape[1:]) > max(WIDE_ROW, WIDE_ROW * math.prod(sizes[1:]) // 16)
            if shape[0] == rows > 1 and (sizes[0] == rows or is_stack):
                raise Unproved(
                    f"this {eqn.primitive.name} does not pick whole rows along the first axis, and "
                    "a RowSparse holds no others. Store the table with its ids on the first axis, "
                    "or use sparse.Trainer.",
                    Node(eqn),
                )
        if sums.counts.get(grad, 0) > rows and math.prod(row_shape) > WIDE_ROW * rows:  # type: ignore[arg-type]
            raise Unproved(
                "it is a stack of tables, which a RowSparse cannot hold. Use sparse.Trainer."
            )
        return sums

    def report(self) -> TableReport:
        skeleton = self._skeleton
        return write_report(skeleton.names, self._tables, self._obstacles, buffer_remarks(skeleton))

    def run(self) -> tuple[Any, Any]:
        """What the loss returns, and the gradients in the shape of the arguments."""
        step, skeleton, trained = self._step, self._skeleton, self._trained
        for table in self._tables:
            if any(typed_sharding(trained[table]).spec[:1]):
                raise GraphError(
                    f"{skeleton.names[table]}, passed at {short(current_line())}, has its rows "
                    "split along an Explicit axis, which sparse.value_and_grad cannot follow. "
                    "Use sparse.Trainer, or a mesh with Auto axes."
                )
        read: dict[tuple[int, Hashable], Array] = {}

        def fetch(asked: Sequence[tuple[Var, RowIds]], is_nested: bool) -> list[Array]:
            found = []
            for var, (ids, key) in asked:
                array = trained[table := step.positions[var]]
                rows, ids = (array[ids], ids) if isinstance(array, RowSparse) else _read(array, ids)
                found.append(rows)
                if not is_nested:
                    read[table, key] = ids
            return found

        graph = step.graph if self._tables else step.original
        inputs = [None if n in self._looked_up else as_dense(x) for n, x in enumerate(trained)]
        values = automatic_values(graph, [*inputs, *self._carried])
        runner = Runner(graph, values, self._reads, self._sums, fetch, step.identify)
        with jax.numpy_dtype_promotion("standard"):
            for node in in_order(graph, node_tasks(graph, self._reads)):
                runner.run(node)
            results = values.arrays(graph.outputs)
            for table in self._tables:
                # Ids that depend on the read let the caller update the table in place.
                terms = [
                    x._replace(ids=x.ids._replace(array=read.get((table, x.ids.key), x.ids.array)))
                    for x in runner.terms(graph.outputs[table])
                ]
                results[table] = _summed(
                    *joined(terms, graph.outputs[table], 1, 1), trained[table].shape
                )
        # Zeros keep the structure of the model, which optax needs. One empty slot costs no table.
        places = skeleton.buffers_among(range(len(trained), len(graph.inputs)))
        zeros = [
            RowSparse.empty(x.shape, x.dtype, 1)
            if place in step.candidates.positions
            else jnp.zeros(x.shape, x.dtype)
            for x, place in zip(skeleton.buffers.values(), places, strict=True)
        ]
        grads = skeleton.trainable(results[: len(trained)], zeros)
        return self._layout.fill(results[len(trained) :]), grads


def _summed(ids: Array, rows: Array, counts: Array, shape: tuple[int, ...]) -> RowSparse:
    unique, slots = distinct(jnp.where(counts, ids, shape[0]), shape[0])
    return RowSparse(
        sum_rows(rows, jnp.where(counts, slots, len(unique)), len(unique)), unique, shape
    )


@jax.jit
def _read(table: Array, ids: Array) -> tuple[Array, Array]:
    """The rows, and ids that depend on the read, so that the caller can update in place."""
    ids += prefetch([table], ids) // 2  # Adds zero, and makes the read wait for the prefetch.
    # A count taken from the ids would make vmap give every example its own copy of the table.
    count = (table[(slice(1),) * table.ndim] == 0).sum()
    return fenced(lambda: (table.at[ids].get(mode="clip"), ids), count)
