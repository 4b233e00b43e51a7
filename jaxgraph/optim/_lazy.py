"""Updating only the rows that a RowSparse gradient lists."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgraph._errors import GraphError
from jaxgraph._jax.fence import fenced, prefetch
from jaxgraph._jax.source import current_line, short
from jaxgraph._row_sparse import RowSparse, is_row_sparse, put_rows, take_rows

from ._buffers import find_buffers
from ._held_back import HeldBack, find_held_back
from ._row_check import check_row_wise

_SUM_THEM = "add up the micro-batches' gradients with + and update once, with the sum"


def lazy(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Apply a row-wise optimizer to `RowSparse` gradients, leaving all other rows as they are.

    **This is not the dense result**: a row with no gradient gets no momentum and no weight decay,
    and its state does not decay. Step counts are global. `sparse.Trainer` gives the dense result.

    Dense gradients are treated as `tx` treats them. The state is that of `tx`, and
    `optax.apply_updates` accepts the updates. Jit the step and donate the parameters and state.

    If `tx` holds gradients back, as `optax.MultiSteps` does, they are all applied or it is refused.

    >>> tx, table = lazy(optax.sgd(1.0, momentum=0.5)), jnp.zeros(4)
    >>> state = tx.init(table)
    >>> for row in [0, 1, 0]:
    ...     updates, state = tx.update(RowSparse([1.0], [row], (4,)), state, table)
    ...     table = optax.apply_updates(table, updates)
    >>> table.tolist()
    [-2.5, -1.0, 0.0, 0.0]
    """
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise GraphError(
            f"optim.lazy at {short(current_line())} needs an optax transform, and got {tx!r}. "
            "Call the optimizer with its settings, as in optax.adam(1e-3)."
        )
    inner = optax.with_extra_args_support(tx)

    @functools.cache
    def warn_once() -> None:
        logging.getLogger("jaxgraph").warning(
            "The optimizer in optim.lazy at %s accumulates gradients, so each step visits every "
            "row of the table. To avoid that, %s.",
            short(current_line()),
            _SUM_THEM,
        )

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        structure: Any
        state_structure: Any
        grads, structure = jax.tree.flatten(updates, is_leaf=is_row_sparse)
        sparse = {i: x.sum_duplicates() for i, x in enumerate(grads) if isinstance(x, RowSparse)}
        if not sparse:
            return _sparing_buffers(inner, updates, state, params, extra)
        leaves, state_structure = jax.tree.flatten(state)
        tables = None if params is None else _parameters(params, structure, sparse)
        owners = _owners(inner, structure, grads, leaves)
        flags = {name: x for name, x in extra.items() if _is_flag(x)}

        def on_rows(grads: list[Any], leaves: list[Any], tables: Any, flags: Any) -> Any:
            arguments = structure.unflatten(grads), state_structure.unflatten(leaves)
            params = None if tables is None else structure.unflatten(tables)
            updates, state = _sparing_buffers(inner, *arguments, params, extra | flags)
            return structure.flatten_up_to(updates), state

        def arguments(pick: Callable[[Any, RowSparse], Any]) -> tuple[Any, ...]:
            """The gradients, state and parameters, with `pick` applied to each table's arrays."""

            def each(arrays: Sequence[Any], owners: Mapping[int, int]) -> list[Any]:
                return [
                    pick(x, sparse[owners[i]]) if i in owners else x for i, x in enumerate(arrays)
                ]

            own = {i: i for i in sparse}
            summed = [sparse.get(i, grad) for i, grad in enumerate(grads)]
            return each(summed, own), each(leaves, owners), tables and each(tables, own), flags

        jaxpr = check_row_wise(on_rows, arguments(_other_row_count), arguments(_every_row))
        held = find_held_back(jaxpr, len(grads), len(leaves), sparse, owners)
        if whole := _accumulating(held, owners):
            warn_once()
            grads = [x.todense() if i in whole else x for i, x in enumerate(grads)]
            return update(structure.unflatten(grads), state, params, **extra)
        steps, new_state = on_rows(*arguments(_touched_rows))
        new_leaves, state_structure = jax.tree.flatten(new_state)
        for i, owner in owners.items():
            new_leaves[i] = put_rows(leaves[i], sparse[owner].indices, new_leaves[i])
        for i, grad in sparse.items():
            steps[i] = grad._with_values(steps[i]).sum_duplicates()
        return structure.unflatten(steps), state_structure.unflatten(new_leaves)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _is_flag(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype == bool


def _parameters(params: Any, structure: Any, sparse: Mapping[int, RowSparse]) -> list[Any]:
    try:
        found = structure.flatten_up_to(params)
    except ValueError:
        found = None
    if found is None or any(getattr(found[i], "shape", None) != x.shape for i, x in sparse.items()):
        raise GraphError(
            f"The parameters passed to optim.lazy at {short(current_line())} do not have the "
            "structure and shapes of the gradients. Pass those that were differentiated. For an "
            "optimizer that takes others, as optax.lookahead does, use gradient.todense()."
        )
    return found


def _accumulating(held: HeldBack, owners: Mapping[int, int]) -> set[int]:
    """The tables whose only state is a sum of gradients, so that a dense update is a lazy one."""
    tables = {owners[leaf] for leaf in held.leaves}
    leaves = {leaf for leaf, table in owners.items() if table in tables}
    if len(leaves) > len(tables) or not leaves <= held.accumulators:
        raise GraphError(
            f"The optimizer in optim.lazy at {short(current_line())} holds gradients or updates "
            "back for a later step, as optax.MultiSteps does, and rows that are idle on that step "
            f"would lose them. Use sparse.Trainer, or {_SUM_THEM}."
        )
    return tables


def _sparing_buffers(
    tx: Any, grads: Any, state: Any, params: Any, extra: Mapping[str, Any]
) -> tuple[Any, Any]:
    """`tx.update`, but a buffer without a gradient is as idle as a row without one."""
    structure: Any
    leaves, structure = jax.tree.flatten(grads)
    buffers = find_buffers(grads, is_row_sparse)
    if not any(buffers) or (params is not None and jax.tree.structure(params) != structure):
        return tx.update(grads, state, params, **extra)

    def spared(tree: Any) -> Any:
        return structure.unflatten(
            jnp.where(jnp.any(grad != 0), x, jnp.zeros_like(x)) if is_buffer else x
            for x, grad, is_buffer in zip(
                structure.flatten_up_to(tree), leaves, buffers, strict=True
            )
        )

    updates, state = tx.update(grads, state, None if params is None else spared(params), **extra)
    return spared(updates), state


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
