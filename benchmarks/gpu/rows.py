"""What a part hands to the worker."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Values = Mapping[str, np.ndarray]
MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Setting:
    platform: str
    is_full: bool


@dataclasses.dataclass(frozen=True)
class Program:
    fn: Callable[..., Any]
    shapes: tuple[Any, ...]
    donated: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Trial:
    """A row that has run once, and is ready to be timed."""

    values: Values
    run: Callable[[], object]
    repeats: int = 1  # how many steps or calls `run` makes
    warmup: int = 2
    expected: Values | None = None  # None: those of the first row of its kind
    temporary_bytes: Callable[[], int | None] = lambda: None  # for a row with no program


@dataclasses.dataclass(frozen=True)
class Row:
    """One contender. Its speed is given over that of the first row of its group to pass."""

    group: str
    name: str
    start: Callable[[Any], Trial]  # takes the compiled program, if there is one
    program: Callable[[], Program] | None = None
    kind: str = ""  # tells apart the rows of a group that are not meant to agree
    tolerance: float = 0.0  # of each value's error, relative to its norm
    needs_cudnn: bool = False  # Without the kernel, right values would prove nothing of it.

    @property
    def label(self) -> str:
        return f"{self.group}: {self.name}"


class Unavailable(Exception):
    """The part cannot run here, which is no failure."""


class WrongValues(Exception):
    pass


def check(found: Values, expected: Values, tolerance: float) -> float:
    """The largest relative error. Norms suit bfloat16, where single elements stray far."""
    errors = {}
    for name, values in found.items():
        if name not in expected or np.shape(values) != np.shape(expected[name]):
            raise WrongValues(f"{name} has no counterpart of its shape")
        got, wanted = (np.asarray(x, np.float64).ravel() for x in (values, expected[name]))
        errors[name] = np.linalg.norm(got - wanted) / (np.linalg.norm(wanted) or 1)
        if not errors[name] <= tolerance:
            raise WrongValues(f"{name} is off by {errors[name]:.2g}, and {tolerance:g} is allowed")
    return max(errors.values())


def sample(array: Any) -> Any:
    """Some 65,536 elements from all over an array of JAX or torch, few enough to keep on disk."""
    flat = array.reshape(-1)
    return flat[:: len(flat) // 2**16 | 1]
