"""The names that JAX records for an equation: its function, its scopes and its callers."""

import functools
import os
from types import CodeType
from typing import NamedTuple

from jax.extend.core import JaxprEqn
from jax.extend.source_info_util import SourceInfo

from .source import is_library, is_machinery
from .subjaxprs import CALL


class Frame(NamedTuple):
    """A frame of the Python stack."""

    code: CodeType
    offset: int

    @property
    def source(self) -> str:
        """`file:line`; empty in a library."""
        file = self.code.co_filename
        line = next((n for start, end, n in self.code.co_lines() if start <= self.offset < end), 0)
        return f"{file}:{line}" if line and not is_library(file) else ""


def function_name(eqn: JaxprEqn) -> str:
    """The name of the function that an equation such as `custom_jvp_call` holds, or nothing."""
    if eqn.primitive.name == "jit":
        return str(eqn.params["name"])
    if eqn.primitive.name == CALL:
        return str(eqn.params["callee"].maker)
    body = eqn.params.get("call_jaxpr")
    info = getattr(getattr(body, "jaxpr", body), "debug_info", None)
    name = str(getattr(info, "func_name", None) or "")
    return "" if name.startswith("<") else name


def scopes_of(eqn: JaxprEqn) -> list[str]:
    """The named scopes around an equation, outermost first; "backward" leads in a backward pass."""
    stack = eqn.source_info.name_stack.stack
    # The classes for scopes and for transformations are not exported.
    names = [entry.name for entry in stack if type(entry).__name__ == "Scope"]
    return ["backward", *names] if is_backward(eqn) else names


def is_backward(eqn: JaxprEqn) -> bool:
    """Whether it is part of a backward pass."""
    return is_transposed(eqn.source_info)


def is_transposed(record: SourceInfo) -> bool:
    stack = record.name_stack.stack
    return any(entry.name == "transpose" and type(entry).__name__ != "Scope" for entry in stack)


def calls_of(eqn: JaxprEqn) -> list[Frame]:
    """The frames of the user's code and of a library's layers, outermost first."""
    if (traceback := eqn.source_info.traceback) is None:
        return []
    frames = zip(*traceback.raw_frames(), strict=True)
    return [Frame(c, offset) for c, offset in frames if _is_telling(c.co_filename, c.co_name)][::-1]


@functools.lru_cache(maxsize=4096)
def _is_telling(file: str, function: str) -> bool:
    is_layer = function == "__call__" and f"{os.sep}nn{os.sep}" in file
    return (is_layer or not is_library(file)) and not is_machinery(file)
