"""Between a function's pytrees and a jaxpr's flat lists of arrays."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import Var
from jax.tree_util import PyTreeDef

from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.types import as_array, describe, same_shape_and_dtype

_ARRAY = object()  # stands where a layout has an array


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | Tracer | jax.Ref | jax.ShapeDtypeStruct)


def is_array_or_float(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, float | complex)


def is_array_or_number(leaf: Any) -> bool:
    return is_array_or_float(leaf) or type(leaf) is int


@dataclass(frozen=True, eq=False)
class Layout:
    """A pytree with its arrays taken out."""

    structure: PyTreeDef
    leaves: tuple[Any, ...]

    @classmethod
    def split(cls, tree: Any, is_traced: Callable[[Any], bool]) -> tuple[Self, list[Any]]:
        leaves, structure = jax.tree.flatten(tree)
        traced = list(map(is_traced, leaves))
        pairs = list(zip(leaves, traced, strict=True))
        layout = cls(structure, tuple(_ARRAY if taken else leaf for leaf, taken in pairs))
        return layout, [leaf for leaf, taken in pairs if taken]

    def fill(self, arrays: Iterable[Any]) -> Any:
        supply = iter(arrays)
        return self.structure.unflatten(next(supply) if x is _ARRAY else x for x in self.leaves)

    def key(self) -> Hashable:
        """Equal for two layouts only if no function can tell them apart."""
        return self.structure, tuple(x if x is _ARRAY else _snapshot(x, set()) for x in self.leaves)

    def arrays_of(self, arguments: Any) -> list[Any]:
        """The arrays in `arguments`, whose other leaves must be the ones of this layout."""
        found, structure = jax.tree.flatten_with_path(arguments)
        if structure != self.structure:
            raise _misfit(f"it takes (args, kwargs) as {self.structure} and got {structure}")
        arrays = []
        for (path, leaf), expected in zip(found, self.leaves, strict=True):
            if expected is _ARRAY:
                arrays.append(leaf)
            elif is_array(leaf) or _snapshot(leaf, set()) != _snapshot(expected, set()):
                raise _misfit(f"{argument_name(path)} was fixed at {expected!r} and is {leaf!r}")
        return arrays


def argument_name(path: Sequence[Any]) -> str:
    """The name of a place in the pair (args, kwargs)."""
    return ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(tuple(path[1:]))


def check_arrays(arrays: Sequence[Any], inputs: Sequence[Var], owner: str) -> list[Any]:
    """The arrays as JAX arrays, if they have the shapes and dtypes of `inputs`."""
    if len(arrays) != len(inputs):
        raise _misfit(f"it takes {len(inputs)} arrays and got {len(arrays)}", owner)
    for position, (array, var) in enumerate(zip(arrays, inputs, strict=True)):
        if not same_shape_and_dtype(given := jax.typeof(array), var.aval):
            wanted = describe(var.aval)
            raise _misfit(f"input {position} is {describe(given)}, not {wanted}", owner)
    return [as_array(array, var.aval) for array, var in zip(arrays, inputs, strict=True)]


def _misfit(fault: str, owner: str = "the graph") -> GraphError:
    return GraphError(
        f"The call at {short(current_line())} does not fit {owner}: {fault}. It serves only the "
        "arguments that it was traced for. Trace again, or use jg.transform, which plans for each."
    )


class _Identity:
    """Compares an object by identity, and keeps it alive so that its id stays its own."""

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.target is self.target


def _snapshot(leaf: Any, seen: set[int]) -> object:
    """A key for a non-array leaf as it is now, so that editing a settings object plans anew."""
    if isinstance(leaf, float | complex):
        return type(leaf), repr(leaf)  # tells 0.0 from -0.0, and makes NaN equal itself
    if isinstance(leaf, set):
        return set, frozenset(leaf)
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.shape, leaf.tobytes()
    kind: Any = type(leaf)
    if kind.__hash__ is not object.__hash__ and _hashes(leaf):
        return kind, leaf
    is_code = isinstance(leaf, type | ModuleType) or hasattr(leaf, "__qualname__")
    if is_code or is_array(leaf) or id(leaf) in seen:
        return _Identity(leaf)
    seen.add(id(leaf))
    names = [*getattr(leaf, "__dict__", ()), *getattr(leaf, "__slots__", ())]
    fields, structure = jax.tree.flatten([getattr(leaf, name, None) for name in names])
    compares_by_fields = bool(names) and kind.__eq__ is not object.__eq__
    owner = kind if compares_by_fields else _Identity(leaf)
    return owner, tuple(names), structure, tuple(_snapshot(field, seen) for field in fields)


def _hashes(leaf: object) -> bool:
    try:
        hash(leaf)
    except TypeError:  # also raised by a frozen dataclass that holds a list
        return False
    return True
