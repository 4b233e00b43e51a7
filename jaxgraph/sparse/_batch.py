"""A batch as an argument of jit."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from jaxgraph._core.signature import Template, is_array_or_number

from ._dot import as_jit_argument, is_scipy


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Batch:
    """A batch as an argument of jit. Numbers are traced; bools, strings and the like are fixed."""

    arrays: list[Any]
    form: "Fixed" = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: dict[str, Any]) -> "Batch":
        batch = jax.tree.map(_as_arrays, (args, kwargs))
        layout, arrays = Template.split(batch, is_array_or_number)
        return cls(arrays, Fixed(layout.key(), layout))

    def bind(self, loss_fn: Callable[..., Any]) -> Callable[[Any], Any]:
        def loss(params: Any) -> Any:
            args, kwargs = self.form.layout.fill(self.arrays)
            return loss_fn(params, *args, **kwargs)

        return loss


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
