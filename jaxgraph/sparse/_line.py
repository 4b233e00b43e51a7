"""The user's line, for errors that arise while JAX is tracing."""

from collections.abc import Callable
from typing import Any, TypeVar

from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short

Result = TypeVar("Result")
# Stands for the line in a message until `naming_the_caller` fills it in.
CALLER = "the calling line"


def naming_the_caller(tracing: Callable[..., Result], *args: Any) -> Result:
    """Inside a trace JAX hides the frames above it, so the line is filled in on the way out."""
    try:
        return tracing(*args)
    except GraphError as error:
        error.args = (error.args[0].replace(CALLER, short(current_line()), 1),)
        raise
