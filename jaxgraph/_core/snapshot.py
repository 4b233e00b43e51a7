"""The state of Python objects at one moment, as a key.

An object's own `==` does not serve: it takes 1 for 1.0, may ignore fields, and always holds between
an object and its edited self. So this reads the state, and runs as little of its code as it can.
"""

import contextlib
import enum
import functools
import hashlib
import logging
import struct
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, MappingView
from pathlib import PurePath
from typing import Any

import jax
import numpy as np

from jaxgraph._jax.source import is_library

_ATOMS = frozenset({type(None), bool, int, str, bytes, object, type(...)})
# No value of one of these types equals a value of another.
_PLAIN = _ATOMS - {bool}
_IMMUTABLE = (enum.Enum, PurePath, np.dtype, np.ufunc, types.CodeType)
# Their fields are caches and bookkeeping, which change with use and mean nothing to a result.
_OPAQUE_PACKAGES = frozenset({"jax", "jaxlib", "jaxgraph"})
_LONG_LIST = 32
_POINTER_BYTES = struct.calcsize("P")


class Snapshot:
    """Equal to another only if no function can tell their values apart.

    Without `closures`, a function stands for itself, whatever it closes over.
    """

    _SEQUENCES: tuple[type, ...] = (tuple, list)

    def __init__(self, values: Iterable[Any], *, closures: bool = True) -> None:
        self.tracers: list[Any] = []
        """The tracers anywhere inside the values."""
        self._closures = closures
        tokens: list[object] = []
        # Each object with its number. Holding it keeps its id from passing to another.
        seen: dict[int, tuple[int, object]] = {}
        queue = list(values)  # not recursion, as a chain of layers may be thousands deep
        for value in queue:
            kind = type(value)
            if kind in _ATOMS:
                tokens += kind, value
            elif kind in (float, complex):
                tokens += kind, repr(value)  # tells 0.0 from -0.0, and makes NaN equal itself
            elif kind in self._SEQUENCES and _PLAIN.issuperset(map(type, value)):
                tokens += kind, tuple(value)  # quicker for the keys of a large pytree
            elif kind in (tuple, frozenset):
                tokens += kind, len(value)
                queue += value
            elif id(value) in seen:
                tokens += "again", seen[id(value)][0]
            else:
                seen[id(value)] = len(seen), value
                token, parts = self._read(value)
                tokens += kind, token, len(parts)
                queue += parts
        self._tokens = tuple(tokens)
        self._hash = hash(self._tokens)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, Snapshot) and self._hash == other._hash):
            return False
        return self._tokens == other._tokens

    def _read(self, value: Any) -> tuple[object, list[Any]]:
        """A key for the object itself, and the objects that it holds."""
        kind: Any = type(value)
        if kind in (list, set):
            return None, list(value)
        if kind is dict:
            return None, [*value, *value.values()]
        if kind is types.MethodType:
            return None, [value.__func__, value.__self__]
        if kind is types.FunctionType:
            return _Identity(value), _closed_over(value) if self._closures else []
        if kind is functools.partial:
            return None, [value.func, value.args, value.keywords, vars(value)]
        if kind is weakref.ref:
            return None, [value()]
        if issubclass(kind, type | types.ModuleType):
            fields = _settings_of(value)
            methods = {k: _Identity(v) for k, v in fields.items() if hasattr(type(v), "__get__")}
            data = [(k, v) for k, v in fields.items() if k not in methods]
            return (_Identity(value), *methods.items()), data
        if issubclass(kind, jax.core.Tracer):
            self.tracers.append(value)
        if issubclass(kind, jax.core.Tracer | jax.Array | jax.Ref | logging.Logger):
            return _Identity(value), []
        if issubclass(kind, np.ndarray | np.generic):
            items = [value.tolist()] if value.dtype.hasobject else []
            contents = None if items else _Contents(value)
            return (value.dtype, value.shape, contents), [*items, *_attributes(value)]
        if kind.__name__ == "FlaxId":  # a serial number, which would tell equal modules apart
            return None, []
        return _read_record(value) if _is_record(kind) else _read_object(value)


class _Frozen(Snapshot):
    """Of only what can never change in the values, so it may be kept. The rest is `mutable`."""

    _SEQUENCES = (tuple,)

    def __init__(self, values: Iterable[Any]) -> None:
        self.mutable: list[Any] = []
        super().__init__(values)

    def _read(self, value: Any) -> tuple[object, list[Any]]:
        kind: Any = type(value)
        if _is_record(kind):
            return None, _fields(value)
        if kind is jax.tree_util.PyTreeDef:
            return value, []
        self.mutable.append(value)
        return None, []


def _read_record(value: Any) -> tuple[object, list[Any]]:
    """A Flax graphdef has lists of thousands of records, too many to read on every call."""
    tokens, parts = [], []
    for field in _fields(value):
        is_long = type(field) is list and len(field) >= _LONG_LIST
        frozen = _frozen(_Identity(*field)) if is_long else None
        tokens.append(frozen)
        parts += frozen.mutable if frozen else [field]
    return tuple(tokens), parts


@functools.lru_cache(maxsize=16)
def _frozen(items: "_Identity") -> _Frozen:
    return _Frozen(items.targets)


@functools.lru_cache(maxsize=1024)
def _is_record(kind: Any) -> bool:
    """Whether it is one of Flax's values that always holds the same objects, all in `_fields`."""
    if kind.__eq__ is object.__eq__ or kind.__hash__ is None:
        return False
    if str(kind.__module__).partition(".")[0] != "flax":
        return False
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    return is_frozen or issubclass(kind, tuple) or kind.__name__ == "HashableMapping"


def _fields(record: Any) -> list[Any]:
    if isinstance(record, Mapping):
        return list(record.items())
    return list(record) if isinstance(record, tuple) else _attributes(record)


def _read_object(value: Any) -> tuple[object, list[Any]]:
    kind: Any = type(value)
    is_node = jax.tree_util.is_tree_node(kind)
    is_opaque = str(kind.__module__).partition(".")[0] in _OPAQUE_PACKAGES and not is_node
    if (is_opaque or issubclass(kind, _IMMUTABLE)) and _hash(value) is not None:
        return value, []
    has_identity = kind.__eq__ is object.__eq__ and not is_node
    token: object = _Identity(value) if has_identity else None
    if kind.__hash__ is not object.__hash__:
        token = token, _hash(value)
    parts = [kind, *_attributes(value)]
    if (native := _native_base(kind)) is None:
        return token, parts
    if issubclass(kind, dict):
        factory = value.default_factory if native is defaultdict else None
        return token, [*parts, factory, *native.items(value)]
    if issubclass(kind, list | tuple | set | frozenset):
        return token, [*parts, *native.__iter__(value)]
    with contextlib.suppress(Exception):
        return (token, _Contents(value)), parts
    with contextlib.suppress(Exception):
        return token, [*parts, *_pickled_state(value)]
    if issubclass(kind, Mapping | MappingView):
        return token, [*parts, *(value.items() if issubclass(kind, Mapping) else value)]
    if _hash(value) is None or kind is types.GeneratorType:
        return object(), []  # Nothing shows its state, so it equals nothing.
    return value, parts  # a handle, such as a lock or a file


def _attributes(value: Any) -> list[Any]:
    """The names and values in `__dict__` and in slots, past any `__getattr__`."""
    found: dict[object, Any] = {}
    with contextlib.suppress(AttributeError):
        found.update(dict.items(object.__getattribute__(value, "__dict__")))
    kind: Any = type(value)
    for slot in _slots(kind):
        with contextlib.suppress(AttributeError):  # not set
            found[slot.__qualname__] = slot.__get__(value)
    return [*found, *found.values()]


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[Any]:
    fields = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).values())
    return [field for field in fields if type(field) is types.MemberDescriptorType]


@functools.lru_cache(maxsize=1024)
def _native_base(kind: type) -> Any:
    """The nearest base that keeps state outside its attributes, as `dict` and `deque` do."""
    for base in kind.__mro__[:-1]:
        parent: Any = base.__base__
        pointers = sum(type(x) is types.MemberDescriptorType for x in vars(base).values())
        pointers *= "__slots__" in vars(base)
        pointers += (base.__weakrefoffset__ > 0) - (parent.__weakrefoffset__ > 0)
        pointers += (base.__dictoffset__ > 0) - (parent.__dictoffset__ > 0)
        grown = base.__basicsize__ - parent.__basicsize__ > pointers * _POINTER_BYTES
        if grown or base.__itemsize__ != parent.__itemsize__:
            return base
    return None


def _pickled_state(value: Any) -> list[Any]:
    recipe = value.__reduce_ex__(4)
    if isinstance(recipe, str):  # the name of a global
        return [recipe]
    # The first is the function that rebuilds it, and the fourth and fifth are iterators of items.
    return [*recipe[1:3], *(list(items or ()) for items in recipe[3:5])]


def _closed_over(function: types.FunctionType) -> list[Any]:
    if is_library(function.__code__.co_filename):  # Its closure is machinery, such as a cache.
        return [vars(function).get("__wrapped__")]
    found = [function.__defaults__, function.__kwdefaults__, vars(function)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            found.append(cell.cell_contents)
    return found


def _settings_of(namespace: Any) -> dict[str, Any]:
    """The public names in a class or module of the user's, which may serve as settings."""
    is_class = isinstance(namespace, type)
    module = sys.modules.get(namespace.__module__) if is_class else namespace
    name = str(vars(module).get("__name__")) if module else ""
    if name in sys.builtin_module_names or is_library(getattr(module, "__file__", None) or ""):
        return {}
    fields = {key: value for key, value in vars(namespace).items() if not key.startswith("_")}
    return fields | {"__bases__": namespace.__bases__} if is_class else fields


def _hash(value: object) -> int | None:
    try:
        return hash(value)
    except Exception:  # also raised by a frozen dataclass that holds a list
        return None


class _Identity:
    """Compares objects by identity, and keeps them alive so that their ids stay their own."""

    def __init__(self, *targets: object) -> None:
        self.targets, self._ids = targets, tuple(map(id, targets))

    def __hash__(self) -> int:
        return hash(self._ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._ids == self._ids


class _Contents:
    """Compares a NumPy array or another buffer by its bytes."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer
        self._digest = self._read()

    def _read(self) -> object:
        if isinstance(self._buffer, np.ndarray | np.generic):
            return hashlib.sha256(np.asarray(self._buffer).tobytes()).digest()
        with memoryview(self._buffer) as view:
            return view.format, view.shape, hashlib.sha256(view.tobytes()).digest()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, _Contents) and other._digest == self._digest):
            return False
        # A plan may share memory with the buffer that it was made for, which may since be edited.
        return self._buffer is other._buffer or self._read() == other._read()
