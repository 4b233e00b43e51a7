"""Attributes of nodes, carried as named scopes.

A scope survives grad, vmap and inlining, and changes nothing that XLA computes.
"""

import functools
import json
from collections.abc import Iterable, Mapping
from typing import TypeAlias
from urllib.parse import quote, unquote

from jax.extend.source_info_util import NameStack

from ._errors import GraphError

AttrValue: TypeAlias = str | bool | int | float | None

_PREFIX = "jaxgraph:"


def scope_name(attrs: Mapping[str, AttrValue]) -> str:
    for key, value in attrs.items():
        if not isinstance(key, str) or not isinstance(value, AttrValue):
            raise GraphError(
                f"The attribute {key!r} is {value!r}. "
                "Use a string key, and a string, number, bool or None as the value."
            )
    # Quoted, since XLA gives '@' and '/' a meaning in names.
    return _PREFIX + quote(json.dumps(dict(attrs), separators=(",", ":")), safe="")


def read_attrs(stacks: Iterable[NameStack]) -> dict[str, AttrValue]:
    """The attributes in these name stacks, outermost first. The innermost setting wins."""
    attrs: dict[str, AttrValue] = {}
    for stack in stacks:
        for scope in stack.stack:
            if scope.name.startswith(_PREFIX):
                attrs.update(_decode(scope.name))
    return attrs


@functools.lru_cache(maxsize=1024)
def _decode(name: str) -> Mapping[str, AttrValue]:
    return dict(json.loads(unquote(name.removeprefix(_PREFIX))))
