"""Updating only the rows that a RowSparse gradient lists."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxgraph._errors import GraphError
from jaxgraph._jax.fence import fenced, prefetch
from jaxgraph._jax.source import current_line, short
from jaxgraph._row_sparse import RowSparse, put_rows, take_rows

from ._row_check import check_row_wise


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Apply a row-wise optimizer to `RowSparse` gradients, leaving all other rows as they are.

    **This is not the dense result**: a row with no gradient gets no momentum and no weight decay,
    and its state does not decay. Step counts are global. `sparse.Trainer` gives the dense result.

    Dense gradients are treated as `tx` treats them. The state is that of `tx`, and
    `optax.apply_updates` accepts the updates. Jit the step and donate the parameters and state.

    >>> tx, table = lazy(optax.sgd(1.0, momentum=0.5)), jnp.zeros(4)
    >>> state = tx.init(table)
    >>> for row in [0, 1, 0]:
    ...     updates, state = tx.update(RowSparse([1.0], [row], (4,)), state, table)
    ...     table = optax.apply_updates(table, updates)
    >>> table.tolist()
    [-2.5, -1.0, 0.0, 0.0]
    """
    inner = optax.with_extra_args_support(tx)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        structure: Any
        state_structure: Any
        grads, structure = jax.tree.flatten(updates, is_leaf=lambda x: isinstance(x, RowSparse))
        sparse = {i: x.sum_duplicates() for i, x in enumerate(grads) if isinstance(x, RowSparse)}
        if not sparse:
            return inner.update(updates, state, params, **extra)
        leaves, state_structure = jax.tree.flatten(state)
        tables = None if params is None else structure.flatten_up_to(params)
        owners = _owners(inner, structure, grads, leaves)

        def on_rows(grads: list[Any], leaves: list[Any], tables: Any) -> tuple[list[Any], Any]:
            arguments = structure.unflatten(grads), state_structure.unflatten(leaves)
            params = None if tables is None else structure.unflatten(tables)
            updates, state = inner.update(*arguments, params, **extra)
            return structure.flatten_up_to(updates), state

        def arguments(pick: Callable[[Any, RowSparse], Any]) -> tuple[Any, ...]:
            """The gradients, state and parameters, with `pick` applied to each table's arrays."""

            def each(arrays: Sequence[Any], owners: Mapping[int, int]) -> list[Any]:
                return [
                    pick(x, sparse[owners[i]]) if i in owners else x for i, x in enumerate(arrays)
                ]

            own = {i: i for i in sparse}
            summed = [sparse.get(i, grad) for i, grad in enumerate(grads)]
            return each(summed, own), each(leaves, owners), tables and each(tables, own)

        check_row_wise(on_rows, arguments(_other_row_count), arguments(_every_row))
        steps, new_state = on_rows(*arguments(_touched_rows))
        new_leaves, state_structure = jax.tree.flatten(new_state)
        for i, owner in owners.items():
            new_leaves[i] = put_rows(leaves[i], sparse[owner].indices, new_leaves[i])
        for i, grad in sparse.items():
            steps[i] = grad._with_values(steps[i]).sum_duplicates()
        return structure.unflatten(steps), state_structure.unflatten(new_leaves)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _touched_rows(array: Any, grad: RowSparse) -> Any:
    return grad.values if array is grad else _read(array, grad.indices)


@jax.jit
def _read(table: jax.Array, ids: jax.Array) -> jax.Array:
    return fenced(lambda: take_rows(table, ids), ids.min(initial=0) + prefetch([table], ids))


def _every_row(array: Any, _: RowSparse) -> Any:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _other_row_count(array: Any, grad: RowSparse) -> Any:
    rows = grad.capacity + (grad.capacity == grad.shape[0])
    return jax.ShapeDtypeStruct((rows, *array.shape[1:]), array.dtype)


def _owners(tx: Any, structure: Any, grads: Sequence[Any], state: Sequence[Any]) -> dict[int, int]:
    """For each leaf of the state that has a table's rows, the position of that table.

    They are found by giving each table a row count of its own, and seeing where that turns up.
    """
    sparse = [i for i, x in enumerate(grads) if isinstance(x, RowSparse)]
    most = max(grads[i].shape[0] for i in sparse)
    by_count = {most + 1 + i: i for i in sparse}
    marked = list(grads)
    for count, i in by_count.items():
        marked[i] = jax.ShapeDtypeStruct((count, *grads[i].shape[1:]), grads[i].dtype)
    found = jax.tree.leaves(jax.eval_shape(tx.init, structure.unflatten(marked)))
    shapes = [jnp.shape(leaf) for leaf in state]
    owners = {
        i: by_count[leaf.shape[0]]
        for i, (leaf, shape) in enumerate(zip(found, shapes, strict=False))
        if leaf.shape != shape and leaf.shape[:1] and leaf.shape[0] in by_count
    }
    expected = [
        (grads[owners[i]].shape[0], *leaf.shape[1:]) if i in owners else leaf.shape
        for i, leaf in enumerate(found)
    ]
    if expected != shapes:
        raise GraphError(
            f"The state passed to optim.lazy at {short(current_line())} does not hold one entry "
            f"for each row of the tables {[grads[i].shape for i in sparse]}. Pass the state from "
            "this optimizer's init, and use an optimizer that works row by row."
        )
    return owners
