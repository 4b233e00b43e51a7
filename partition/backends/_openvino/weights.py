"""Frozen arrays, held once however many engines read them, and known by their contents."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np
from numpy.typing import DTypeLike, NDArray

# A smaller array is copied and hashed again whenever it is needed.
_MIN_SHARED_BYTES = 1024


class _Buffer:
    """Contiguous memory that nobody writes to. It passes for writeable, which OpenVINO demands."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self.finite: dict[np.dtype[Any], bool] = {}
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (array.nbytes,),
            "data": (array.ctypes.data, False),
        }

    @cached_property
    def digest(self) -> str:
        return _hash(self._array)


_by_place: WeakValueDictionary[tuple[int, int], _Buffer] = WeakValueDictionary()
_by_digest: WeakValueDictionary[str, _Buffer] = WeakValueDictionary()


def snapshot(array: Any, dtype: DTypeLike) -> NDArray[Any]:
    """A JAX array is read in place. The owner of a NumPy array may write to it, so it is copied."""
    host = np.asarray(array, dtype, order="C")
    is_in_place = isinstance(array, jax.Array) and not host.flags.owndata
    return in_place(host) if is_in_place or _is_shared(host) else interned(host)


def in_place(array: NDArray[Any]) -> NDArray[Any]:
    """A contiguous array that nobody will write to, in a form that OpenVINO can share."""
    if array.nbytes < _MIN_SHARED_BYTES:
        return array.copy()
    return _view(_by_place.setdefault(_place(array), _Buffer(array)), array)


def interned(array: NDArray[Any]) -> NDArray[Any]:
    """The one copy of these values."""
    array = np.asarray(array, order="C")
    if array.nbytes < _MIN_SHARED_BYTES or _place(array) in _by_place:
        return in_place(array)
    key = _hash(array)
    if (buffer := _by_digest.get(key)) is None:
        copy = array.copy()
        buffer = _by_digest[key] = _by_place[_place(copy)] = _Buffer(copy)
        buffer.digest = key
    return _view(buffer, array)


def digest(array: NDArray[Any]) -> str:
    """Of its bytes, in the order of its axes."""
    array = np.asarray(array, order="C")
    buffer = _by_place.get(_place(array)) if array.nbytes >= _MIN_SHARED_BYTES else None
    return buffer.digest if buffer else _hash(array)


def digests(arrays: Iterable[NDArray[Any]]) -> list[str]:
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(digest, arrays))


def is_finite(array: NDArray[Any]) -> bool:
    stored, _ = as_stored(array)
    buffer = _by_place.get(_place(stored)) if stored.flags.c_contiguous else None
    known = buffer.finite if buffer else {}
    if array.dtype not in known:
        known[array.dtype] = bool(np.isfinite(stored).all())
    return known[array.dtype]


def as_stored(array: NDArray[Any]) -> tuple[NDArray[Any], list[int]]:
    """The array with its axes in the order of memory, and the transpose that gives it back."""
    axes = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    if array.flags.c_contiguous or not array.transpose(axes).flags.c_contiguous:
        axes.sort()
    return array.transpose(axes), np.argsort(axes).tolist()


def _is_shared(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, _Buffer)


def _place(array: NDArray[Any]) -> tuple[int, int]:
    return array.ctypes.data, array.nbytes


def _view(buffer: _Buffer, like: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(buffer).view(like.dtype).reshape(like.shape)


def _hash(array: NDArray[Any]) -> str:
    return hashlib.sha256(array.reshape(-1).view(np.uint8).data).hexdigest()
