"""Between a function's pytrees and a jaxpr's flat lists of arrays."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import Var
from jax.tree_util import PyTreeDef

from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short
from jaxgraph._jax.types import as_array, describe, same_shape_and_dtype

from .snapshot import Snapshot

_ARRAY = object()  # stands where a template has an array


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | Tracer | jax.Ref | jax.ShapeDtypeStruct)


def is_array_or_float(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, float | complex)


def is_array_or_number(leaf: Any) -> bool:
    return is_array_or_float(leaf) or type(leaf) is int


@dataclasses.dataclass(frozen=True, eq=False)
class Template:
    """A pytree with its arrays taken out."""

    structure: PyTreeDef
    leaves: tuple[Any, ...]
    accepted: tuple[dict[int | None, Snapshot], ...] = ()

    @classmethod
    def split(cls, tree: Any, is_traced: Callable[[Any], bool]) -> tuple[Self, list[Any]]:
        leaves, structure = jax.tree.flatten(tree)
        return cls.of_leaves(structure, leaves, map(is_traced, leaves))

    @classmethod
    def of_leaves(
        cls, structure: PyTreeDef, leaves: Sequence[Any], traced: Iterable[bool]
    ) -> tuple[Self, list[Any]]:
        pairs = list(zip(leaves, traced, strict=True))
        template = cls(structure, tuple(_ARRAY if taken else leaf for leaf, taken in pairs))
        return template, [leaf for leaf, taken in pairs if taken]

    def fill(self, arrays: Iterable[Any]) -> Any:
        supply = iter(arrays)
        return self.structure.unflatten(next(supply) if x is _ARRAY else x for x in self.leaves)

    def key(self, *, closures: bool = True) -> Hashable:
        """Equal for two templates only if no function can tell them apart."""
        return self.structure, Snapshot([self._static_data(), self.leaves], closures=closures)

    def accepting_present_state(self) -> Self:
        """A template whose `arrays_of` also accepts the fixed leaves as they are now."""
        return dataclasses.replace(self, accepted=(*self.accepted, self._snapshots()))

    def can_stand_for(self, other: Self) -> bool:
        """Whether its own leaves are still as good as those of a template that has its first key.

        A graph keeps using them: it may return one, and traces a derivative rule on first need.
        """
        is_same = all(map(operator.is_, self.leaves, other.leaves))
        return is_same or self._snapshots() in self.accepted

    def arrays_of(self, arguments: Any) -> list[Any]:
        """The arrays in `arguments`, whose other leaves must be in an accepted state."""
        found, structure = jax.tree.flatten_with_path(arguments)
        if structure != self.structure:
            raise _misfit(f"it takes (args, kwargs) as {self.structure} and got {structure}")
        pairs = list(zip((leaf for _, leaf in found), self.leaves, strict=True))
        given = Template(structure, tuple(_ARRAY if old is _ARRAY else new for new, old in pairs))
        for position, snapshot in given._snapshots().items():
            if any(snapshot == state[position] for state in self.accepted):
                continue
            if position is None:
                raise _misfit(f"a key or a static field in {structure} has another type or state")
            (path, leaf), expected = found[position], self.leaves[position]
            if leaf is expected:
                raise _misfit(f"{argument_name(path)} was fixed, and has been edited since")
            raise _misfit(f"{argument_name(path)} was fixed at {expected!r} and is {leaf!r}")
        return [new for new, old in pairs if old is _ARRAY]

    def _snapshots(self) -> dict[int | None, Snapshot]:
        """One for the position of each fixed leaf, and under None one for the structure."""
        parts = [(None, self._static_data()), *enumerate(self.leaves)]
        return {position: Snapshot([x]) for position, x in parts if x is not _ARRAY}

    def _static_data(self) -> list[Any]:
        """The keys and static fields, which the structure compares only with `==`."""
        found: list[Any] = []
        self.structure.walk(lambda _, data: found.append(data), id, self.leaves)
        return found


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
