"""Attributes of nodes, carried as named scopes.

A scope survives grad, vmap and inlining, and changes nothing that XLA computes.
"""

import contextlib
import functools
import inspect
import json
import math
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar
from urllib.parse import quote, unquote

import jax
import numpy as np
from jax.extend.source_info_util import NameStack

from ._errors import GraphError, did_you_mean
from ._jax.source import current_line, short

AttrValue: TypeAlias = str | bool | int | float | None
_Function = TypeVar("_Function", bound=Callable[..., Any])

_PREFIX = "jaxgraph:"


class _Kind(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


MULTIPLIER = _Kind(
    "a finite number, 0 or more", lambda x: type(x) in (int, float) and 0 <= x < math.inf
)
_OWN = _Kind(
    "a string, number, bool or None", lambda x: x is None or type(x) in (str, bool, int, float)
)
_KNOWN = {
    "lr_mult": MULTIPLIER,
    "wd_mult": MULTIPLIER,
    "ctx_group": _Kind("a name, as a string", lambda x: type(x) is str and bool(x)),
    "force_mirroring": _Kind("True or False", lambda x: type(x) is bool),
    "mirror_stage": _Kind("True, False or a label", lambda x: type(x) in (bool, int, str)),
    "precision": _Kind('"f32" or "highest"', lambda x: x in ("f32", "highest")),
}
_SPELLINGS = {spelling: key for key in _KNOWN for spelling in (key, f"__{key}__")}
del _SPELLINGS["__precision__"]  # Programs may use that for an attribute of their own.


class annotate(contextlib.ContextDecorator):
    """Mark the operations in a `with` block or a decorated function. The inner scope wins.

    The known keys are `lr_mult`, `wd_mult`, `ctx_group`, `force_mirroring`, `mirror_stage` and
    `precision`. Write your own as `__name__`. The scope must open inside the traced function.

    >>> @annotate(lr_mult=0.1, __part__="head")
    ... def head(x):
    ...     return -x
    >>> dict(trace(head, 1.0).nodes[0].attrs)
    {'lr_mult': 0.1, 'part': 'head'}
    """

    def __init__(self, /, **attrs: AttrValue) -> None:
        self._name = scope_name(attrs)

    def __call__(self, fn: _Function) -> _Function:
        # Both do their work after the call has returned, and the scope has closed.
        if inspect.isclass(fn) or inspect.isgeneratorfunction(fn):
            raise GraphError(
                f"At {short(current_line())}, annotate would mark nothing in {fn.__name__}, which "
                "is a class or a generator. Decorate the method that computes, such as __call__, "
                "or use a with block."
            )
        return super().__call__(fn)

    def __enter__(self) -> None:
        scope = jax.named_scope(self._name)
        scope.__enter__()
        _open.scopes.append(scope)

    def __exit__(self, *exception: Any) -> None:
        _open.scopes.pop().__exit__(*exception)


class _OpenScopes(threading.local):
    """Kept apart from `annotate`, so that one of those can be open in many threads and calls."""

    def __init__(self) -> None:
        self.scopes: list[Any] = []


_open = _OpenScopes()


def is_own_spelling(key: str) -> bool:
    return len(key) > 4 and key.startswith("__") and key.endswith("__")


def is_attr_scope(name: str) -> bool:
    return name.startswith(_PREFIX)


def plain_key(key: str) -> str:
    """The key as `node.attrs` has it."""
    return key[2:-2] if is_own_spelling(key) else key


def scope_name(attrs: Mapping[str, AttrValue]) -> str:
    """Check the attributes as a user wrote them, and encode them."""
    checked: dict[str, AttrValue] = {}
    for spelling, given in attrs.items():
        key = _SPELLINGS.get(spelling) or _own_key(spelling)
        value: Any = given.item() if isinstance(given, np.generic) else given
        kind = _KNOWN[key] if spelling in _SPELLINGS else _OWN
        if not kind.accepts(value):
            raise _bad_attribute(f"{spelling} is {value!r}. It must be {kind.description}.")
        if key in checked:
            raise _bad_attribute(f"{key} is given in both spellings. Keep one.")
        checked[key] = value
    return _encode(json.dumps(checked))


def _own_key(spelling: object) -> str:
    if not (isinstance(spelling, str) and is_own_spelling(spelling)):
        raise _bad_attribute(
            f"{spelling!r} is not known.{did_you_mean(str(spelling), _KNOWN)} The known ones are "
            f"{', '.join(_KNOWN)}. Write one of your own as __{spelling}__."
        )
    return plain_key(spelling)


def _bad_attribute(fault: str) -> GraphError:
    return GraphError(f"At {short(current_line())}, the attribute {fault}")


def read_attrs(stacks: Iterable[NameStack]) -> dict[str, AttrValue]:
    """The attributes in these name stacks, outermost first. The innermost setting wins."""
    attrs: dict[str, AttrValue] = {}
    for stack in stacks:
        for scope in stack.stack:
            if scope.name.startswith(_PREFIX):
                attrs.update(_decode(scope.name))
    return attrs


def read_settings(stacks: Iterable[NameStack], key: str) -> tuple[AttrValue, ...]:
    """Each value that a scope in these name stacks gives to `key`, outermost first."""
    scopes = (_decode(s.name) for stack in stacks for s in stack.stack if is_attr_scope(s.name))
    return tuple(attrs[key] for attrs in scopes if key in attrs)


@functools.lru_cache(maxsize=1024)
def _encode(text: str) -> str:
    return _PREFIX + quote(text, safe="")  # XLA gives '@' and '/' a meaning in names


@functools.lru_cache(maxsize=1024)
def _decode(name: str) -> Mapping[str, AttrValue]:
    return dict(json.loads(unquote(name.removeprefix(_PREFIX))))
