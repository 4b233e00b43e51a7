"""The plans of a function that comes from `jax.jit`."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any, cast

import jax

from jaxgraph._core.signature import Template
from jaxgraph._core.trace import Recording, record_with
from jaxgraph._jax.jitted import JitOptions, Place, jit_context, static_places

from .plans import Pass, PlanCache, Planned


class JitPlanCache(PlanCache):
    """For a jitted function, the jit says what is static, and when two calls are alike."""

    def __init__(self, fn: Callable[..., Any], passes: tuple[Pass, ...]) -> None:
        super().__init__(fn, passes)
        self._static_places = functools.cache(functools.partial(static_places, fn))

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Planned, list[Any]]:
        static, dynamic = self._split(args, kwargs)
        arrays, structure = jax.tree.flatten(dynamic)
        fixed = tuple((place, type(x), x) for place, x in static.items())
        try:
            key: Any = (jit_context(), structure, fixed, self._types(arrays))
            hash(fixed)
        except TypeError:
            self.fn(*args, **kwargs)  # The jit's own error names the argument and the cure.
            raise
        with self._lock:
            if (planned := self._recall(key)) is None:
                recording = self._record(args, kwargs, static)
                planned = self._plan(
                    recording, arrays, self._inlined_options(recording, args, kwargs)
                )
                self._remember(key, planned)
            return planned, arrays

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `jax.jit`'s. Once compiled, it takes the arguments that are not static."""
        planned, _ = self.find(args, kwargs)
        _, dynamic = self._split(args, kwargs)

        def run(*args: Any, **kwargs: Any) -> Any:
            return planned.graph._run(jax.tree.leaves((args, kwargs)))

        takes, gives = jax.tree.structure(dynamic), planned.result.structure
        jitted = planned.options.apply(run, takes, gives) if planned.options else jax.jit(run)
        return jitted.trace(*dynamic[0], **dynamic[1])

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).out_info

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[Place, Any], Any]:
        """The static arguments, and (args, kwargs) without them."""
        if not (places := self._static_places(len(args), frozenset(kwargs))):
            return {}, (args, kwargs)
        static = {place: x for place, x in _by_place(args, kwargs) if place in places}
        others = tuple(x for place, x in enumerate(args) if place not in places)
        return static, (others, {name: x for name, x in kwargs.items() if name not in places})

    def _record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], static: dict[Place, Any]
    ) -> Recording:
        # The static arguments go in as they came, since a pytree's copy may differ from it.
        @functools.wraps(self.fn, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            args = tuple(static.get(place, x) for place, x in enumerate(args))
            return self.fn(*args, **{name: static.get(name, x) for name, x in kwargs.items()})

        leaves, structure = jax.tree.flatten((args, kwargs))
        traced = [
            place not in static for place, x in _by_place(args, kwargs) for _ in jax.tree.leaves(x)
        ]
        return record_with(call, *Template.of_leaves(structure, leaves, traced))

    def _inlined_options(
        self, recording: Recording, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> JitOptions:
        """The options of a jit that leaves no equation, as it has `inline=True` and no sharding."""
        jaxpr, fn = recording.jaxpr, cast(Any, self.fn)
        donated = [False] * len(jaxpr.in_avals)
        if not isinstance(fn, types.MethodType):
            with contextlib.suppress(AttributeError):  # A partial or an unpickled jit cannot tell.
                donated = [x.donated for x in jax.tree.leaves(fn.trace(*args, **kwargs).args_info)]
        name = getattr(fn, "__name__", "function")
        return JitOptions(name, donated, [None] * len(donated), [None] * len(jaxpr.out_avals))


def _by_place(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[Place, Any]]:
    """The arguments in the order of their leaves."""
    return [*enumerate(args), *((name, kwargs[name]) for name in sorted(kwargs))]
