"""From a pytree prefix or from patterns to one multiplier for each parameter."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import jax
import numpy as np
import optax

from jaxgraph._attrs import MULTIPLIER
from jaxgraph._errors import GraphError, did_you_mean
from jaxgraph._row_sparse import RowSparse


def resolve(params: Any, explicit: Any, defaults: Any, where: str) -> Any:
    """A pytree like `params`, of floats, or of arrays that broadcast against their parameter."""
    structure: Any
    # What optax masks out, or the trainer leaves out, still counts as a match for a pattern.
    found, structure = jax.tree.flatten_with_path(
        params, is_leaf=lambda x: _is_left_out(x) or isinstance(x, RowSparse)
    )
    if any(isinstance(leaf, RowSparse) for _, leaf in found):
        raise GraphError(f"{where} got a RowSparse. Wrap the whole chain in optim.lazy.")
    paths = [_names(path) for path, _ in found]
    positions = [None if leaf is None else n for n, (_, leaf) in enumerate(found)]
    values: list[Any] = [1.0] * len(paths)
    for setting in (defaults, explicit):
        if _is_patterns(setting):
            chosen = _by_pattern(setting, paths, where)
        else:
            chosen = _by_prefix(setting, structure.unflatten(positions), where)
        for position, value in chosen.items():
            if value is not None:
                values[position] = _checked(
                    value, found[position][1], "/".join(paths[position]), where
                )
    pairs = zip(found, values, strict=True)
    return structure.unflatten(x if _is_left_out(x) else v for (_, x), v in pairs)


def _is_left_out(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, optax.MaskedNode)


def _names(path: Any) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _is_patterns(setting: Any) -> bool:
    """A flat dict of names means the same whether it is read as patterns or as a prefix."""
    return (
        isinstance(setting, dict)
        and all(isinstance(key, str) for key in setting)
        and jax.tree_util.all_leaves([value for value in setting.values() if value is not None])
    )


def _by_pattern(
    patterns: Mapping[str, Any], paths: list[tuple[str, ...]], where: str
) -> dict[int, Any]:
    # A pattern that matches a branch of the tree covers all that is under it.
    names = [["/".join(path[:depth]) for depth in range(1, len(path) + 1)] for path in paths]
    chosen: dict[int, Any] = {}
    for pattern, value in patterns.items():
        matches = [
            position
            for position, branches in enumerate(names)
            if any(name == pattern or fnmatchcase(name, pattern) for name in branches)
        ]
        if not matches and value is not None:
            known = {name for branches in names for name in branches}
            examples = ", ".join(repr("/".join(path)) for path in paths[:3])
            raise GraphError(
                f"{where}: the pattern {pattern!r} matches no parameter."
                f"{did_you_mean(pattern, known)} Paths look like {examples}; * matches any text."
            )
        chosen |= dict.fromkeys(matches, value)
    return chosen


def _by_prefix(prefix: Any, positions: Any, where: str) -> dict[int, Any]:
    chosen: dict[int, Any] = {}

    def cover(value: Any, branch: Any) -> None:
        chosen.update(dict.fromkeys(jax.tree.leaves(branch), value))

    try:
        jax.tree.map(cover, prefix, positions, is_leaf=lambda x: x is None)
    except ValueError:
        return _by_path(prefix, positions, where)
    return chosen


def _by_path(prefix: Any, positions: Any, where: str) -> dict[int, Any]:
    """A prefix in other containers: a dict for a FrozenDict, or nnx's state for its bare arrays."""

    def by_names(tree: Any) -> dict[tuple[str, ...], Any]:
        box = (jax.tree_util.GetAttrKey("value"),)
        found = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is None)
        return {_names(path[:-1] if path[-1:] == box else path): leaf for path, leaf in found}

    def fault(text: str, path: tuple[str, ...]) -> GraphError:
        return GraphError(
            f"{where}: the multipliers are not a prefix of the parameters: {text} "
            f"{'/'.join(path)!r}. Give each key, with None to leave one unset, or use a flat dict "
            "of patterns."
        )

    given, chosen, used = by_names(prefix), {}, set()
    for path, position in by_names(positions).items():
        branch = next((path[:n] for n in range(len(path) + 1) if path[:n] in given), None)
        used.add(branch)
        if position is not None:
            if branch is None:
                raise fault("they have nothing for", path)
            chosen[position] = given[branch]
    for path, value in given.items():
        if path not in used and value is not None:
            raise fault("there is no parameter", path)
    return chosen


def _checked(value: Any, param: Any, name: str, where: str) -> Any:
    if (
        isinstance(value, np.ndarray | jax.Array)
        and value.ndim
        and not isinstance(value, jax.core.Tracer)
    ):
        return _checked_array(np.asarray(value), param, name, where)
    is_scalar = isinstance(value, np.generic | np.ndarray | jax.Array) and value.shape == ()
    number = value.item() if is_scalar and not isinstance(value, jax.core.Tracer) else value
    if not MULTIPLIER.accepts(number):
        raise GraphError(
            f"{where}: the multiplier of {name!r} is {value!r}. "
            f"It must be {MULTIPLIER.description}."
        )
    return float(number)


def _checked_array(value: Any, param: Any, name: str, where: str) -> Any:
    """One number for each layer of a stack, or any other array with the parameter's axes."""
    if _is_left_out(param):
        return 1.0
    shape = np.shape(param)
    # Counted from the end, as NumPy does, a vector of layers could silently meet the columns.
    if value.ndim == 1 and len(shape) > 1:
        value = value.reshape(-1, *[1] * (len(shape) - 1))
    if value.ndim != len(shape) or any(
        a not in (1, b) for a, b in zip(value.shape, shape, strict=True)
    ):
        raise GraphError(
            f"{where}: the multiplier of {name!r} has shape {value.shape}, and the parameter "
            f"{shape}. Give one number for each entry of its first axis, or an array with all its "
            "axes, each of size 1 or of the parameter's."
        )
    for number in np.unique(value).tolist():
        _checked(number, param, name, where)
    return value
