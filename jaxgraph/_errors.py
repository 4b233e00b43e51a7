"""Errors, and the wording that they share."""

import difflib
from collections.abc import Iterable


class GraphError(ValueError):
    """A function, region or backend that jaxgraph cannot accept. The message gives the cure."""


class GraphTypeError(GraphError, TypeError):
    """Bad input that callers may also catch as a `TypeError`."""


class MismatchError(AssertionError):
    """Two functions that should agree do not."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with the known names nearest to `name`, after a space; empty if none is near.

    >>> did_you_mean("Sine", ["sin", "add"])
    " Did you mean 'sin'?"
    """
    names = sorted(known)
    wanted = name.lower()
    near = difflib.get_close_matches(wanted, names) or [n for n in names if wanted in n][:3]
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
