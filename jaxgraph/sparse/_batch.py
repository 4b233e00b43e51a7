"""A batch as an argument of jit."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxgraph._core.signature import Template, is_array, is_array_or_number

from ._dot import as_jit_argument, is_scipy

_NUMBERS = (int, float)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Batch:
    """A batch as an argument of jit. Numbers are traced; bools, strings and the like are fixed."""

    arrays: Any
    form: "Fixed | None" = dataclasses.field(metadata={"static": True})
    """None if `arrays` is the pair (args, kwargs) itself."""
    has_fixed_numbers: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(
        cls, args: Sequence[Any], kwargs: dict[str, Any], fixes_numbers: bool = False
    ) -> "Batch":
        if not fixes_numbers and is_plain(args) and is_plain(kwargs):
            return cls((args, kwargs), None)
        batch = jax.tree.map(_as_arrays, (args, kwargs))
        layout, arrays = Template.split(batch, is_array if fixes_numbers else is_array_or_number)
        has_numbers = fixes_numbers and any(type(leaf) in _NUMBERS for leaf in layout.leaves)
        return cls(arrays, Fixed(layout.key(), layout), has_numbers)

    def bind(self, function: Callable[..., Any]) -> Callable[[Any], Any]:
        def bound(first: Any) -> Any:
            args, kwargs = self.form.layout.fill(self.arrays) if self.form else self.arrays
            return function(first, *args, **kwargs)

        return bound


def is_plain(part: Any) -> bool:
    """Whether jit can take it as it is. That spares a small step a tenth of its time."""
    kind = type(part)
    if kind in _NUMBERS or kind.__name__ == "ArrayImpl":
        return True
    if kind is tuple or kind is list:
        return all(map(is_plain, part))
    if kind is dict:
        return all(type(key) is str and is_plain(value) for key, value in part.items())
    return part.dtype.kind in "biufc" if kind is np.ndarray else isinstance(part, jax.Array)


def _as_arrays(leaf: Any) -> Any:
    # Ask the class, as an object's own __getattr__ may answer anything, or raise.
    return as_jit_argument(leaf) if is_scipy(type(leaf)) else leaf


@dataclasses.dataclass(frozen=True)
class Fixed:
    """A static argument of jit that need not be hashable itself."""

    key: Hashable
    layout: Template = dataclasses.field(compare=False)

    @classmethod
    def of(cls, value: Any) -> "Fixed":
        """For a function to trace. As under jit, what it closes over is read once."""
        layout, _ = Template.split(value, lambda _: False)
        return cls(layout.key(closures=False), layout)

    @property
    def value(self) -> Any:
        return self.layout.fill(())
