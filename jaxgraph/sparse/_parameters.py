"""Between a user's pytree of parameters and the flat list of arrays that are trained."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxgraph._core.signature import Template, is_array
from jaxgraph._core.trace import watch_modules
from jaxgraph._errors import GraphError
from jaxgraph._jax.meshes import typed_sharding
from jaxgraph._jax.source import current_line, short
from jaxgraph._row_sparse import RowSparse, is_row_sparse
from jaxgraph.optim._buffers import find_buffers


@dataclass(frozen=True)
class Skeleton:
    """All of a pytree but its arrays. Floating parameters are trained, and others are carried."""

    names: tuple[str, ...]
    """The path of each trained array."""
    is_trained: tuple[bool, ...]
    """One entry for each array."""
    is_buffer: tuple[bool, ...]
    """One entry for each carried array: whether it is floating, and yet no parameter."""
    key: Any
    layout: Template = field(compare=False)
    buffers: Mapping[str, jax.ShapeDtypeStruct] = field(default_factory=dict, compare=False)

    @classmethod
    def split(cls, tree: Any, prefix: Sequence[str] = ()) -> tuple[Skeleton, list[Any], list[Any]]:
        """The skeleton, the trained arrays and the carried ones.

        A RowSparse counts as one array, and is rebuilt with every row stored. If `prefix` is
        given, `tree` is a tuple, and `prefix` holds the names of its items.
        """
        found, _ = jax.tree.flatten_with_path(tree, is_leaf=is_row_sparse)
        # A Python float is a parameter to jax.grad, and a setting in a tree that it would refuse.
        floats_train = all(_is_floating(x) or isinstance(x, float) for _, x in found)

        def is_taken(leaf: Any) -> bool:
            return is_array(leaf) or (floats_train and isinstance(leaf, float))

        def stored_whole(x: Any) -> Any:
            if not is_row_sparse(x):
                return x
            return RowSparse.tree_unflatten(x.shape, (jax.ShapeDtypeStruct(x.shape, x.dtype), None))

        layout, _ = Template.split(
            jax.tree.map(stored_whole, tree, is_leaf=is_row_sparse), is_taken
        )
        trained, carried, buffers, is_trained, is_buffer = [], [], {}, [], []
        for (path, x), is_fixed in zip(found, find_buffers(tree, is_row_sparse), strict=True):
            if not (is_row_sparse(x) or is_taken(x)):
                continue
            is_floating = _is_floating(x) or isinstance(x, float)
            is_trained.append(is_floating and not is_fixed)
            if is_trained[-1]:
                trained.append((path, x))
                continue
            is_buffer.append(is_floating)
            carried.append(as_dense(x) if is_floating and not is_array(x) else x)
            if is_floating:
                buffers[_name(path, prefix)] = abstract(x)
        if buffers and not trained:
            raise GraphError(
                f"The model passed at {short(current_line())} has nothing to train: none of "
                f"{list(buffers)} is an nnx.Param. Wrap each array to be trained in one."
            )
        if not trained or any(map(is_row_sparse, carried)):
            raise GraphError(
                f"The parameters passed at {short(current_line())} need floating-point arrays to "
                f"train, and are {jax.tree.structure(tree)} with leaves of type "
                f"{sorted({str(getattr(x, 'dtype', type(x).__name__)) for _, x in found})}. "
                "Pass a pytree of floats, with the parameters first and the batch after them."
            )
        names = tuple(_name(path, prefix) for path, _ in trained)
        skeleton = cls(
            names,
            tuple(is_trained),
            tuple(is_buffer),
            (layout.key(), tuple(buffers.values())),
            layout,
            buffers,
        )
        return skeleton, [x for _, x in trained], carried

    def buffers_among(self, carried: Sequence[Any]) -> list[Any]:
        return list(itertools.compress(carried, self.is_buffer))

    def model(self, trained: Sequence[Any], carried: Sequence[Any]) -> Any:
        """The tree as the loss takes it."""
        supplies = {True: iter(trained), False: iter(carried)}
        return self.layout.fill([next(supplies[flag]) for flag in self.is_trained])

    def trainable(self, trained: Sequence[Any], buffers: Sequence[Any] = ()) -> Any:
        """The tree as optax takes it: these arrays, and None for all else."""
        arrays = [*trained, *buffers]
        marks = [_Position(index) for index in range(len(arrays))]
        rest = iter(marks[len(trained) :])
        marked = self.model(marks, [next(rest, None) if x else None for x in self.is_buffer])

        def fill(leaf: Any) -> Any:
            leaf = leaf.values if is_row_sparse(leaf) else leaf
            return arrays[leaf.index] if isinstance(leaf, _Position) else None

        return jax.tree.map(fill, marked, is_leaf=is_row_sparse)


def differentiated(
    loss: Callable[[Any], Any], has_aux: bool, skeleton: Skeleton
) -> Callable[[Sequence[Any], Sequence[Any]], tuple[Any, list[Any]]]:
    """From the trained and the carried arrays to what `loss(model)` returns, and its gradients."""

    def run(trained: Sequence[Any], carried: Sequence[Any]) -> tuple[Any, list[Any]]:
        layouts = []

        def flat(trained: list[Any]) -> tuple[Any, list[Any]]:
            model = skeleton.model(trained, carried)
            check_unchanged = watch_modules(((model,), {}))
            result = loss(model)
            check_unchanged()
            _check_result(result, has_aux)
            layout, arrays = Template.split(result, is_array)
            layouts.append(layout)
            return arrays[0], arrays

        grads, arrays = jax.grad(flat, has_aux=True)(list(trained))
        return layouts[-1].fill(arrays), grads

    return run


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


@dataclass(frozen=True)
class _Position:
    index: int


def as_dense(array: Any) -> jax.Array:
    return array.todense() if isinstance(array, RowSparse) else jnp.asarray(array)


def abstract(array: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype that `array` has in JAX."""
    if isinstance(array, float):
        return jax.ShapeDtypeStruct((), jnp.result_type(array))
    return jax.ShapeDtypeStruct(
        array.shape, jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    )


def typed_like(array: Any) -> jax.ShapeDtypeStruct:
    """`abstract(array)`, with the sharding that is part of its type."""
    sharding = typed_sharding(stored_array(array))
    return abstract(array) if sharding.mesh.empty else abstract(array).update(sharding=sharding)


def stored_array(array: Any) -> Any:
    """The array whose sharding a parameter has. A RowSparse with some rows has none."""
    return (array.values if array._is_full else None) if is_row_sparse(array) else array


def _is_floating(leaf: Any) -> bool:
    return (is_array(leaf) or is_row_sparse(leaf)) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _name(path: Sequence[Any], prefix: Sequence[str]) -> str:
    root, rest = (prefix[path[0].idx], path[1:]) if prefix else ("params", path)
    return root + jax.tree_util.keystr(tuple(rest))
