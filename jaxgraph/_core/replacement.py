"""Tracing the function that is to stand in for a region, and checking its types."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jaxgraph._errors import GraphError
from jaxgraph._jax.interpreter import evaluate
from jaxgraph._jax.types import aval_of, conform, describe, same_shape_and_dtype, varying_axes

from .limits import check_limits
from .node import Region
from .signature import is_array_or_float


@dataclass(frozen=True)
class Pretraced:
    """A replacement from `trace_replacement`, which regions of the same types can share."""

    jaxpr: ClosedJaxpr

    def __call__(self, *inputs: Any) -> list[Any]:
        return evaluate(self.jaxpr, *inputs)


def trace_replacement(region: Region, function: Callable[..., Any]) -> ClosedJaxpr:
    """The jaxpr of `function`, with exactly the region's input and output types."""
    if function is region:
        return region.jaxpr
    if isinstance(function, Pretraced):
        types = [value.aval for value in (*region.inputs, *region.outputs)]
        if [*function.jaxpr.in_avals, *function.jaxpr.out_avals] == types:
            return function.jaxpr
    takes = _describe_all([value.aval for value in region.inputs])
    if not callable(function):
        raise GraphError(
            f"The replacement for {region} is {function!r}. Give a function that takes {takes}."
        )

    def replacement(*inputs: Any) -> list[Any]:
        try:
            result = function(*inputs)
        except Exception as error:
            error.add_note(f"This was raised by the replacement for {region}, given {takes}.")
            raise
        return _checked(region, list(result) if isinstance(result, tuple | list) else [result])

    closed = jax.make_jaxpr(replacement)(*(value.aval for value in region.inputs))
    if any(isinstance(value, jax.core.Tracer | jax.Ref) for value in closed.consts):
        raise GraphError(
            f"The replacement for {region} closes over a Ref or a traced value, which a cached "
            "plan cannot hold. Make that value an argument of the function that you transform."
        )
    check_limits(closed.jaxpr)
    return closed


def _checked(region: Region, outputs: list[Any]) -> list[Any]:
    wanted = [aval_of(value) for value in region.outputs]
    is_value = [is_array_or_float(x) or isinstance(x, int) for x in outputs]
    if all(is_value):
        given = [jax.typeof(x) for x in outputs]
        if len(given) == len(wanted) and all(
            same_shape_and_dtype(a, b) and varying_axes(a) <= varying_axes(b)
            for a, b in zip(given, wanted, strict=True)
        ):
            return [conform(x, aval) for x, aval in zip(outputs, wanted, strict=True)]
        returned = _describe_all(given)
    else:
        returned = f"a {type(outputs[is_value.index(False)]).__name__}"
    raise GraphError(
        f"The replacement for {region} returns {returned}, but the region's outputs are "
        f"{_describe_all(wanted)}. Return one array of that type for each of region.outputs."
    )


def _describe_all(avals: Sequence[Any]) -> str:
    return f"({', '.join(map(describe, avals))})"
