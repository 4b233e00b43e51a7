"""Running the engine with denormal numbers, which XLA switches off around a callback.

OpenVINO tests an integer mask with a float comparison, where 1 is a denormal and would count as 0.
Its threads also keep for good the setting of the first call that they serve.
"""

import contextlib
import ctypes
import ctypes.util
import sys
from collections.abc import Iterator

_C = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else ctypes.util.find_library("m"))
# Room for C's fenv_t on any platform.
_Environment = ctypes.c_uint64 * 16
_USUAL = _Environment()
_C.fegetenv(_USUAL)


@contextlib.contextmanager
def with_denormals() -> Iterator[None]:
    before = _Environment()
    _C.fegetenv(before)
    _C.fesetenv(_USUAL)
    try:
        yield
    finally:
        _C.fesetenv(before)
