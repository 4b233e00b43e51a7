"""The user's line, for errors that arise while JAX is tracing."""

import contextlib
from collections.abc import Iterator

from jaxgraph._errors import GraphError
from jaxgraph._jax.source import current_line, short


@contextlib.contextmanager
def errors_name_the_caller() -> Iterator[None]:
    """Inside a trace JAX hides the frames above it, so the line is filled in on the way out."""
    try:
        yield
    except GraphError as error:
        error.args = (error.args[0].replace(short(""), short(current_line()), 1),)
        raise
