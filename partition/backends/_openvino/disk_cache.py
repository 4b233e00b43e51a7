"""Keeping engines and calibrations in the folder of JAX's persistent cache.

An entry is one file: a checksum, a JSON header, and raw arrays. The checksum covers the key too,
so a damaged or misplaced entry reads as absent. A file appears whole, by a rename.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import uuid
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy as np
from numpy.typing import NDArray

from . import processor
from .library import ov

_FOLDER = "jaxgraph-openvino"
_ALIGNMENT = 64
_CHECKSUM, _HEADER = slice(0, 32), slice(32, 40)
# A larger file is mapped, which takes less time and memory than reading it, but holds it open.
_MAPPED_BYTES = 2**23
_log = logging.getLogger("jaxgraph")


class DiskCache:
    """Values made of lists, dicts, numbers, strings and arrays. Tuples come back as lists."""

    def __init__(self, folder: Path, device: str, max_bytes: int) -> None:
        self._folder, self._device, self._max_bytes = folder, device, max_bytes

    @classmethod
    def of_jax(cls, core: Any) -> "DiskCache | None":
        """None unless JAX's cache is on, and is in a local folder."""
        settings = jax.config.values
        folder = str(settings["jax_compilation_cache_dir"] or "")
        max_bytes = settings["jax_compilation_cache_max_size"]
        if not (folder and settings["jax_enable_compilation_cache"] and max_bytes):
            return None
        if "://" in (folder := folder.removeprefix("file://")):
            _warn(folder, "it is not a local folder")
            return None
        device = core.get_property("CPU", "FULL_DEVICE_NAME")
        return cls(Path(folder).expanduser() / _FOLDER, device, max_bytes)

    def has(self, key: object) -> bool:
        return os.path.exists(self._path(key))

    def load(self, key: object) -> Any:
        """None if there is no sound entry."""
        path = self._path(key)
        try:
            is_large = path.stat().st_size > _MAPPED_BYTES
            data = np.memmap(path, np.uint8, "c") if is_large else np.fromfile(path, np.uint8)
        except (OSError, ValueError):
            return None
        if data[_CHECKSUM].tobytes() != _checksum(path, [data[_CHECKSUM.stop :].data]):
            _log.warning("%s is damaged or belongs to another key, so it is built again.", path)
            with contextlib.suppress(OSError):
                path.unlink()
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return _decode(np.asarray(data))

    def save(self, key: object, value: Any) -> None:
        path, parts = self._path(key), _encode(value)
        unfinished = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with unfinished.open("wb") as file:
                file.writelines([_checksum(path, parts), *parts])
            unfinished.replace(path)
            self._trim()
        except OSError as error:
            _warn(str(self._folder), error.strerror)
            with contextlib.suppress(OSError):
                unfinished.unlink()

    def _path(self, key: object) -> Path:
        text = repr((key, self._device, _installation()))
        return self._folder / hashlib.sha256(text.encode()).hexdigest()

    def _trim(self) -> None:
        """Delete what has gone unused for longest. Another process may be doing the same."""
        entries = []
        for path in self._folder.iterdir() if self._max_bytes > 0 else ():
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            if total + size > self._max_bytes:
                path.unlink(missing_ok=True)
            else:
                total += size


@functools.cache
def _installation() -> object:
    """All that an entry depends on besides its key. The source stands for jaxgraph's version."""
    source = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        source.update(path.read_bytes())
    versions = jax.__version__, jaxlib.version.__version__, np.__version__, ov.get_version()
    return source.hexdigest(), versions, sorted(processor.features())


@functools.cache
def _warn(folder: str, why: str | None) -> None:
    _log.warning("Engines cannot be kept in %s: %s. Each process compiles its own.", folder, why)


def _checksum(path: Path, parts: list[Any]) -> bytes:
    total = hashlib.sha256(path.name.encode())
    for part in parts:
        total.update(part)
    return total.digest()


def _encode(value: Any) -> list[Any]:
    """All that follows the checksum."""
    arrays: list[Any] = []
    end = 0

    def set_aside(array: NDArray[Any]) -> object:
        nonlocal end
        start, padding = end, bytes(-array.nbytes % _ALIGNMENT)
        arrays.extend([np.ravel(array).view(np.uint8).data, padding])
        end += array.nbytes + len(padding)
        return {"array": [array.dtype.str, array.shape, start, start + array.nbytes]}

    header = json.dumps(value, default=set_aside).encode()
    header += b" " * (-(_HEADER.stop + len(header)) % _ALIGNMENT)
    return [len(header).to_bytes(8, "little"), header, *arrays]


def _decode(data: NDArray[np.uint8]) -> Any:
    end = _HEADER.stop + int.from_bytes(data[_HEADER].tobytes(), "little")

    def with_arrays(fields: dict[str, Any]) -> Any:
        if fields.keys() != {"array"}:
            return fields
        dtype, shape, start, stop = fields["array"]
        return data[end:][start:stop].view(dtype).reshape(shape)

    return json.loads(data[_HEADER.stop : end].tobytes(), object_hook=with_arrays)
