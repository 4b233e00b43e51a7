"""Finding the user's line in what JAX records about an equation."""

import functools
import os
import site
import sysconfig
from collections.abc import Iterable

import jax
from jax.extend import source_info_util
from jax.extend.source_info_util import SourceInfo

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_MACHINERY = (os.path.dirname(jax.__file__) + os.sep, _PACKAGE + os.sep)


def nested(outer: SourceInfo, inner: SourceInfo) -> SourceInfo:
    """The record of an equation in a body, once the body is inlined at the call `outer`."""
    if inner.traceback is None or outer.traceback is None:
        traceback = inner.traceback or outer.traceback
    else:
        traceback = inner.traceback + outer.traceback
    return SourceInfo(traceback, outer.name_stack + inner.name_stack)


def user_line(records: Iterable[SourceInfo]) -> str:
    """`file:line` of the innermost frame in the user's code, or else in a library on JAX."""
    in_library = ""
    for record in records:
        if (traceback := record.traceback) is None:
            continue
        for code, offset in zip(*traceback.raw_frames(), strict=True):
            file = code.co_filename
            if file.startswith(_MACHINERY):
                continue
            line = f"{file}:{traceback.code_addr2line(code, offset)}"
            if not file.startswith(_library_folders()):
                return line
            in_library = in_library or line
    return in_library


def current_line() -> str:
    """The user's line that is running now."""
    return user_line([source_info_util.current()])


def short(line: str) -> str:
    return os.path.basename(line) or "an unknown line"


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return ("<frozen ", *(folder + os.sep for folder in folders))
