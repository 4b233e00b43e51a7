"""Finding the user's line in what JAX records about an equation."""

import dataclasses
import functools
import itertools
import os
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from inspect import currentframe
from traceback import walk_stack
from types import CodeType

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr
from jax.extend.source_info_util import SourceInfo

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# Frames that are never worth showing.
_MACHINERY = (
    os.path.dirname(jax.__file__) + os.sep,
    *(os.path.join(_PACKAGE, name) for name in ("_core", "_jax", "_compose", "_transform")),
)
_ARRAY_LIBRARY = tuple(
    os.path.join(_MACHINERY[0], "_src", name) for name in ("numpy", "nn", "scipy", "random")
)


def nested(outer: SourceInfo, inner: SourceInfo) -> SourceInfo:
    """The record of an equation in a body, once the body is inlined at the call `outer`."""
    if inner.traceback is None or outer.traceback is None:
        traceback = inner.traceback or outer.traceback
    else:
        traceback = inner.traceback + outer.traceback
    return SourceInfo(traceback, outer.name_stack + inner.name_stack)


def is_from_jax(jaxpr: Jaxpr) -> bool:
    """Whether it is the body of one of JAX's array functions, such as `jnp.where`."""
    return (jaxpr.debug_info.func_src_info or "").partition(" at ")[2].startswith(_ARRAY_LIBRARY)


def without_first_caller(record: SourceInfo) -> SourceInfo:
    """JAX keeps such a body for all callers. If a pass or a derivative was the first, its
    equations carry the line that was being worked on, in some other function."""
    return SourceInfo(None, record.name_stack) if any(_frames(record)) else record


def is_copy_of(records: Iterable[SourceInfo]) -> Callable[[SourceInfo], bool]:
    """A test for an equation that runs one of these again, and so has its line and scopes."""
    stacks: dict[int, set[tuple[object, ...]]] = defaultdict(set)
    for record in records:
        if record.traceback is not None:
            stacks[id(record.traceback)].add(record.name_stack.stack)

    def test(record: SourceInfo) -> bool:
        stack = record.name_stack.stack
        return any(stack[len(stack) - len(x) :] == x for x in stacks.get(id(record.traceback), ()))

    return test


def user_line(records: Iterable[SourceInfo]) -> str:
    """`file:line` of the innermost frame in the user's code, or else in a library on JAX."""
    return _best_line(frame for record in records for frame in _frames(record))


def is_machinery(file: str) -> bool:
    return file.startswith(_MACHINERY)


def starts_trace(file: str, function: str) -> bool:
    """Whether it is the frame from which `jg.trace` calls the user's function."""
    return function == "flat" and file == os.path.join(_PACKAGE, "_core", "trace.py")


def is_library(file: str) -> bool:
    return file.startswith(_library_folders())


def current_line() -> str:
    """The user's line that is running now."""
    # Inside a trace JAX's record stops where the trace began, so Python's stack follows it.
    stack = ((_file_of(frame.f_code), line) for frame, line in walk_stack(currentframe()))
    return _best_line(itertools.chain(_frames(source_info_util.current()), stack))


def _frames(record: SourceInfo) -> Iterator[tuple[str, int]]:
    if (traceback := record.traceback) is not None:
        for code, offset in zip(*traceback.raw_frames(), strict=True):
            if not (file := _file_of(code)).startswith(_MACHINERY):
                yield file, traceback.code_addr2line(code, offset)


def _file_of(code: CodeType) -> str:
    """The `__init__` that dataclasses writes has no file, and is no line of the user's."""
    is_generated = code.co_filename == "<string>" and code.co_name == "__init__"
    return dataclasses.__file__ if is_generated else code.co_filename


def _best_line(frames: Iterable[tuple[str, int]]) -> str:
    in_library = ""
    for file, line in frames:
        if not file.startswith(_library_folders()):
            return f"{file}:{line}"
        in_library = in_library or f"{file}:{line}"
    return in_library


def short(line: str) -> str:
    """`file:line` without the folder. A notebook's cell is named as the notebook shows it."""
    file, _, number = line.rpartition(":")
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell and (cell := shell.compile.format_code_name(file)):
        return f"{cell[1]}:{number}"
    return os.path.basename(line) or "an unknown line"


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    # In a checkout, these two are links to folders beside the package.
    folders += [_PACKAGE, *(os.path.realpath(f"{_PACKAGE}/{n}") for n in ("ops", "partition"))]
    return ("<frozen ", *(folder + os.sep for folder in folders))
