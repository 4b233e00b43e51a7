"""Handing each of a backend's functions the caller's options that it names."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from jaxgraph._core import Graph
from jaxgraph._errors import GraphError, did_you_mean
from jaxgraph._jax.source import current_line, short

from ._backend import Backend
from ._select import GroupSelector

Step = Backend | Callable[..., Graph]


def with_options(steps: Sequence[Step], options: Mapping[str, Any]) -> list[Step]:
    """The steps with the options bound to their functions. Refuses an option that none takes."""
    names = " + ".join(repr(step.name) for step in steps if isinstance(step, Backend))
    binder = _Binder(options, f"Backend {names} at {short(current_line())}")
    bound = [binder.step(step) for step in steps]
    for name in sorted(options.keys() - binder.used - {"dedup_subgraph"}):
        known = sorted(binder.known)
        raise GraphError(
            f"{binder.where} has no option {name!r}.{did_you_mean(name, known)} "
            f"Its options are: {', '.join(known)}."
        )
    return bound


class _Binder:
    def __init__(self, options: Mapping[str, Any], where: str) -> None:
        self.where = where
        self.known = {"dedup_subgraph"}
        self.used: set[str] = set()
        self._options = options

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
        return partial(function, **taken) if taken else function

    def _checked(self, function: Callable[..., Any], name: str) -> Any:
        value = self._options[name]
        try:
            annotation = inspect.signature(function, eval_str=True).parameters[name].annotation
        except NameError:  # an annotation that only a type checker can resolve
            return value
        choices = typing.get_args(annotation)
        if typing.get_origin(annotation) is Literal and value not in choices:
            raise GraphError(
                f"{self.where} cannot use {name}={value!r}."
                f"{did_you_mean(str(value), map(str, choices))} "
                f"Choose from {', '.join(map(repr, choices))}."
            )
        return value
