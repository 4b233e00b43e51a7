"""The names that JAX records for an equation: its function, its scopes and its callers."""

import functools
import os
from types import CodeType
from typing import NamedTuple

from jax.extend.core import JaxprEqn
from jax.extend.source_info_util import SourceInfo

from .source import is_library, is_machinery, starts_trace
from .subjaxprs import CALL

REPEATED = "rematted_computation"
"""The scope of forward nodes that run again in a backward pass."""
# These only run other transformations.
_OPTAX_WRAPPERS = {
    "_accumulation.py",
    "_combining.py",
    "_conditionality.py",
    "_inject.py",
    "_masking.py",
    "base.py",
}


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

    @property
    def is_module(self) -> bool:
        """Whether it is the call of an object, such as a layer."""
        return self.code.co_name == "__call__"

    @property
    def title(self) -> str:
        """The name of the function, or of the module's class."""
        outer, _, name = self.code.co_qualname.rpartition(".<locals>.")
        # An Optax transformation is known by the function that made it.
        if outer and _is_in(self.code.co_filename, "optax"):
            return outer.partition(".")[0]
        return name.removesuffix(".__call__")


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
    """The named scopes around an equation, outermost first."""
    return [entry.name for entry in eqn.source_info.name_stack.stack if is_scope(entry)]


def is_scope(entry: object) -> bool:
    """Whether an entry of a name stack is a scope, or else a transformation such as `vmap`."""
    return type(entry).__name__ == "Scope"  # Neither class is exported.


def is_backward(eqn: JaxprEqn) -> bool:
    """Whether it is part of a backward pass."""
    return is_transposed(eqn.source_info)


def is_transposed(record: SourceInfo) -> bool:
    return _is_under(record, "transpose")


def is_differentiated(eqn: JaxprEqn) -> bool:
    """Whether it was traced under `jax.grad` or another derivative, in either direction."""
    return _is_under(eqn.source_info, "jvp")


def _is_under(record: SourceInfo, transformation: str) -> bool:
    return any(x.name == transformation and not is_scope(x) for x in record.name_stack.stack)


class Callers(NamedTuple):
    frames: tuple[Frame, ...] = ()
    """Those of the user's code, of a library's layers and of Optax, outermost first."""
    is_whole: bool = False
    """They begin at the traced function. In a loop's body they begin at the body."""
    has_module_scopes: bool = False
    """They pass through a library that opens a named scope for each of its modules."""


def callers_of(eqn: JaxprEqn) -> Callers:
    if (traceback := eqn.source_info.traceback) is None:
        return Callers()
    frames: list[Frame] = []
    has_module_scopes = False
    for code, offset in zip(*traceback.raw_frames(), strict=True):
        match _role(code.co_filename, code.co_name):
            # An equation that a pass has run again has that pass's frames beyond these.
            case "start":
                return Callers(tuple(frames[::-1]), True, has_module_scopes)
            case "scoping":
                has_module_scopes = True
            case "optax" if frames and _is_in(frames[-1].code.co_filename, "optax"):
                frames[-1] = Frame(code, offset)
            case "optax" | "telling":
                frames.append(Frame(code, offset))
    return Callers(tuple(frames[::-1]), False, has_module_scopes)


@functools.lru_cache(maxsize=4096)
def _role(file: str, function: str) -> str:
    if is_machinery(file):
        return "start" if starts_trace(file, function) else ""
    if not is_library(file):
        return "telling"
    if _is_in(file, f"flax{os.sep}linen", "haiku", "keras"):
        return "scoping"
    if _is_in(file, "optax"):
        return "" if os.path.basename(file) in _OPTAX_WRAPPERS else "optax"
    has_layers = _is_in(file, "nn") or file.endswith(os.path.join("nnx", "helpers.py"))
    return "telling" if has_layers and function == "__call__" else ""


def _is_in(file: str, *folders: str) -> bool:
    return any(f"{os.sep}{folder}{os.sep}" in file for folder in folders)
