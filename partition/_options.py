"""Handing each of a backend's functions the caller's options that it names."""

import dataclasses
import inspect
import math
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union

import jax
import numpy as np

from jaxgraph._core import Graph
from jaxgraph._errors import GraphError, did_you_mean
from jaxgraph._jax.source import current_line, short

from ._backend import Backend
from ._select import GroupSelector

Step = Backend | Callable[..., Graph]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Prepare = Callable[[dict[str, Any], Callable[..., Any] | None, str], dict[str, Any]]


class _OptionType(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


# What each annotation means on an option of a bundled backend.
_KINDS: dict[Any, _OptionType] = {
    bool: _OptionType("True or False", lambda x: type(x) is bool),
    int: _OptionType(
        "a whole number that is not negative", lambda x: _is_amount(x) and x == int(x)
    ),
    float: _OptionType("a finite number that is not negative", _is_amount),
    type(None): _OptionType("None", lambda x: x is None),
}


def prepared_by(prepare: _Prepare) -> Callable[[_Function], _Function]:
    """A decorator for a bundled pass whose options need more than their annotations say.

    `prepare(options, fn, where)` returns the options to use. It is called once, before any graph
    is planned. `fn` is the function that is being optimized, if that is known.
    """

    def decorate(function: _Function) -> _Function:
        vars(function)["_prepare"] = prepare
        return function

    return decorate


def with_options(
    steps: Sequence[Step], options: Mapping[str, Any], fn: Callable[..., Any] | None
) -> list[Step]:
    """The steps with the options bound to their functions. Refuses an option that none takes."""
    names = " + ".join(repr(step.name) for step in steps if isinstance(step, Backend))
    binder = _Binder(options, fn, f"Backend {names} at {short(current_line())}")
    bound = [binder.step(step) for step in steps]
    for name in sorted(options.keys() - binder.used - {"dedup_subgraph"}):
        known = sorted(binder.known)
        raise GraphError(
            f"{binder.where} has no option {name!r}.{did_you_mean(name, known)} "
            f"Its options are: {', '.join(known)}."
        )
    return bound


class _Binder:
    def __init__(
        self, options: Mapping[str, Any], fn: Callable[..., Any] | None, where: str
    ) -> None:
        self.where = where
        self.known = {"dedup_subgraph"}
        self.used: set[str] = set()
        self._options, self._fn = options, fn

    def step(self, step: Step) -> Step:
        if not isinstance(step, Backend):
            return self._function(step)
        changes: dict[str, Any] = {"passes": [self.step(inner) for inner in step.passes]}
        for field in ("select", "review", "lower", "annotate"):
            value = getattr(step, field)
            if isinstance(value, GroupSelector):
                changes[field] = GroupSelector(self._function(value.propose))
            elif callable(value):
                changes[field] = self._function(value)
        if step.lower_for_grad:
            changes["lower_for_grad"] = self._function(step.lower_for_grad, operands=2)
        return dataclasses.replace(step, **changes)

    def _function(self, function: Callable[..., Any], operands: int = 1) -> Callable[..., Any]:
        try:
            parameters = list(inspect.signature(function).parameters.values())[operands:]
        except ValueError:  # a built-in, such as bool
            return function
        taken: dict[str, Any] = {}
        for parameter in parameters:
            name = parameter.name
            if parameter.kind is parameter.VAR_KEYWORD:
                taken.update((k, v) for k, v in self._options.items() if k != "dedup_subgraph")
            elif parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                self.known.add(name)
                if name in self._options:
                    taken[name] = self._checked(function, name)
                elif parameter.default is parameter.empty:
                    raise GraphError(f"{self.where} needs an option. Pass {name}=... to it.")
        self.used.update(taken)
        if _is_bundled(function) and (prepare := getattr(function, "_prepare", None)):
            taken = prepare(taken, self._fn, self.where)
        return partial(function, **taken) if taken else function

    def _checked(self, function: Callable[..., Any], name: str) -> Any:
        value = self._options[name]
        try:
            annotation = inspect.signature(function, eval_str=True).parameters[name].annotation
        except Exception:  # an annotation that only a type checker can resolve
            return value
        fault = f"{self.where} cannot use {name}={value!r}."
        choices = typing.get_args(annotation)
        if typing.get_origin(annotation) is Literal:
            if getattr(value, "shape", ()) != () or value not in choices:
                raise GraphError(
                    f"{fault}{did_you_mean(str(value), map(str, choices))} "
                    f"Choose from {', '.join(map(repr, choices))}."
                )
            return value
        kinds = choices if typing.get_origin(annotation) in (Union, UnionType) else (annotation,)
        # Python does not enforce annotations, so a user's function may take more than it says.
        if not (_is_bundled(function) and all(kind in _KINDS for kind in kinds)):
            return value
        if isinstance(value, np.generic | np.ndarray | jax.Array) and value.shape == ():
            value = value.item()
        for kind in kinds:
            if _KINDS[kind].accepts(value):
                return value if value is None else kind(value)
        raise GraphError(f"{fault} Give {', or '.join(_KINDS[x].description for x in kinds)}.")


def _is_bundled(function: Callable[..., Any]) -> bool:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__module__", "")).startswith("jaxgraph.")
